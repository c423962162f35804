// The constants of the cost model, fitted to an H100. `python -m benchmarks.sweep` and `python -m benchmarks.fit` find
// them for another GPU.
#pragma once

#include <array>
#include <string_view>
#include <utility>

namespace warpgemm::plan {

struct Rates {
  // Cycles.
  double launch = 2520;               // from the end of one kernel to useful work in the next
  double cluster = 525;               // more for a cluster that multicasts
  double idle_launch = 504;           // less where half of the SMs stay idle, so that the next launch can start there
  double runtime_tile = 197;          // more for a kernel whose tile is chosen at launch
  double shortest_k_tile = 200;       // however small the tile
  double shortest_deep_k_tile = 320;  // for twice the K
  double runtime_k_tile = 10;         // more for each k-tile of a kernel whose tile is chosen at launch
  double cluster_k_tile = 37.4;       // or of a cluster
  double load_latency = 1180;         // of a stage, which the other stages must cover
  double multicast_latency = 500;     // more in a cluster, whose blocks wait for each other
  double reading_a = 19.2;            // for each warpgroup's reading of A, and 128 bytes of K
  double reading_mn_major = 13.2;     // more there, if it is MN-major
  double sparse_metadata = 85;        // more there, for its metadata
  double unpacking_int8 = 166;        // or to unpack its integers
  double unpacking_int4 = 99.4;
  double fp8_promotion = 0.0265;  // or for each column of fp8's partial results
  double zero_line = 5.69;        // for TMA to fill in a line past the edge
  double partial_sector = 8.84;   // or to read an MN-major line that is shorter than a sector
  double tile = 807;              // for each tile's epilogue
  double stored = 0.0911;         // for each accumulator element of a tile
  double activated = 0.0926;      // for each output
  double moved = 0.122;           // for each output, and each further matrix that the epilogue reads or writes
  double transposed_tile = 1200;  // `tile`, `stored` and `moved` with the tokens along wgmma's N
  double transposed_stored = 0.0474;
  double transposed_moved = 0.203;
  double cluster_split = 337;                // for each block of a cluster split-K
  double cluster_split_element = 0.409;      // for each element that goes to another block
  double workspace_split = 4350;             // for the kernel that adds up a split-K workspace
  double workspace_split_element = 0.00319;  // for each element of that workspace

  // Bytes a cycle for each SM, with all of them reading.
  double l2_a = 238;
  double l2_b = 85.7;
  double l2_distinct = 64.2;  // for the lines that no neighbouring block requests too
  double l2_alone = 48.3;     // where no requests merge
  double memory = 16.7;

  // Factors.
  double neighbours = 9.27;              // the number of consecutive blocks whose requests can merge
  double half_lines = 1.2;               // on the bytes of an MN-major tile whose lines have 64 bytes
  double drift = 0.0694;                 // L2's loss each time that the waves double, as neighbours fall out of step
  double sparse_drift = 0.103;           // the same for a sparse product
  double edge_waves = 3.24;              // on the share of a block's tiles that lie at an edge
  double row_sum_pass = 5;               // on the passes that sum rows for a kernel that cannot
  double single_consumer = 1.47;         // on work in registers, for a block's only warpgroup
  double half_idle = 0.329;              // memory's loss where only half of the SMs read
  double overlap = 0.229;                // of the shorter of computing and streaming, what the longer does not hide
  double cluster_split_memory = 0.0656;  // memory's loss for each further block of a cluster split-K
  double spare_power = 0.113;            // of a last wave's idle share, what the power limit gives back
  double unhidden = 0.263;               // the part of a ping-pong epilogue that is not hidden
};

using RateName = std::pair<std::string_view, double Rates::*>;

inline constexpr std::array kRateNames = {
    RateName{"launch", &Rates::launch},
    RateName{"cluster", &Rates::cluster},
    RateName{"idle_launch", &Rates::idle_launch},
    RateName{"runtime_tile", &Rates::runtime_tile},
    RateName{"shortest_k_tile", &Rates::shortest_k_tile},
    RateName{"shortest_deep_k_tile", &Rates::shortest_deep_k_tile},
    RateName{"runtime_k_tile", &Rates::runtime_k_tile},
    RateName{"cluster_k_tile", &Rates::cluster_k_tile},
    RateName{"load_latency", &Rates::load_latency},
    RateName{"multicast_latency", &Rates::multicast_latency},
    RateName{"reading_a", &Rates::reading_a},
    RateName{"reading_mn_major", &Rates::reading_mn_major},
    RateName{"sparse_metadata", &Rates::sparse_metadata},
    RateName{"unpacking_int8", &Rates::unpacking_int8},
    RateName{"unpacking_int4", &Rates::unpacking_int4},
    RateName{"fp8_promotion", &Rates::fp8_promotion},
    RateName{"zero_line", &Rates::zero_line},
    RateName{"partial_sector", &Rates::partial_sector},
    RateName{"tile", &Rates::tile},
    RateName{"stored", &Rates::stored},
    RateName{"transposed_tile", &Rates::transposed_tile},
    RateName{"transposed_stored", &Rates::transposed_stored},
    RateName{"activated", &Rates::activated},
    RateName{"moved", &Rates::moved},
    RateName{"transposed_moved", &Rates::transposed_moved},
    RateName{"cluster_split", &Rates::cluster_split},
    RateName{"cluster_split_element", &Rates::cluster_split_element},
    RateName{"workspace_split", &Rates::workspace_split},
    RateName{"workspace_split_element", &Rates::workspace_split_element},
    RateName{"l2_a", &Rates::l2_a},
    RateName{"l2_b", &Rates::l2_b},
    RateName{"l2_distinct", &Rates::l2_distinct},
    RateName{"l2_alone", &Rates::l2_alone},
    RateName{"memory", &Rates::memory},
    RateName{"neighbours", &Rates::neighbours},
    RateName{"half_lines", &Rates::half_lines},
    RateName{"drift", &Rates::drift},
    RateName{"sparse_drift", &Rates::sparse_drift},
    RateName{"edge_waves", &Rates::edge_waves},
    RateName{"row_sum_pass", &Rates::row_sum_pass},
    RateName{"single_consumer", &Rates::single_consumer},
    RateName{"half_idle", &Rates::half_idle},
    RateName{"overlap", &Rates::overlap},
    RateName{"cluster_split_memory", &Rates::cluster_split_memory},
    RateName{"spare_power", &Rates::spare_power},
    RateName{"unhidden", &Rates::unhidden},
};
static_assert(sizeof(Rates) == kRateNames.size() * sizeof(double), "every rate has its name");

}  // namespace warpgemm::plan
