// The constants of the cost model, fitted to an H100. `python -m warpgemm tune` fits them to the GPU at hand.
#pragma once

#include <array>
#include <string_view>
#include <utility>

namespace warpgemm::plan {

struct Rates {
  // Cycles.
  double launch = 1520;               // from the end of one kernel to useful work in the next
  double cluster = 540;               // more for a cluster that multicasts
  double runtime_tile = 170;          // more for a kernel whose tile is chosen at launch
  double shortest_k_tile = 194;       // however small the tile
  double shortest_deep_k_tile = 280;  // for twice the K
  double runtime_k_tile = 27;         // more for each k-tile of a kernel whose tile is chosen at launch
  double load_latency = 1100;         // of a stage, which the other stages must cover
  double multicast_latency = 2630;    // more in a cluster, whose blocks wait for each other, over its size
  double sparse_metadata = 79.3;      // for each warpgroup and 128 bytes of K, to read its metadata
  double unpacking_int8 = 164;        // or to unpack its integers
  double unpacking_int4 = 102;
  double fp8_promotion = 0.0179;  // or for each column of fp8's partial results
  double zero_line = 4.3;         // for TMA to fill in a line past the edge
  double partial_sector = 11.0;   // or to read an MN-major line that is shorter than a sector
  double tile = 1120;             // for each tile's epilogue
  double stored = 0.0966;         // for each accumulator element of a tile
  double activated = 0.143;       // for each output
  double moved = 0.0782;          // for each output, and each further matrix that the epilogue reads or writes
  double transposed_tile = 1220;  // `tile`, `stored` and `moved` with the tokens along wgmma's N
  double transposed_stored = 0.116;
  double transposed_moved = 0.137;
  double cluster_split = 482;               // for each block of a cluster split-K
  double cluster_split_element = 0.37;      // for each element that goes to another block
  double workspace_split = 4870;            // for the kernel that adds up a split-K workspace
  double workspace_split_element = 0.0043;  // for each element of that workspace

  // Bytes a cycle for each SM, with all of them reading.
  double tma = 125;  // that one block can request, however few others do
  double l2_a = 170;
  double l2_b = 79.2;
  double l2_distinct = 70.2;  // for the lines that no neighbouring block requests too
  double l2_alone = 53;       // where no requests merge
  double memory = 16.7;

  // Factors.
  double neighbours = 16.1;               // the number of consecutive blocks whose requests can merge
  double half_lines = 1.74;               // on the bytes of an MN-major tile whose lines have 64 bytes
  double half_lines_memory = 1.23;        // on memory's time, if a tile reads only 64 bytes of each row
  double drift = 0.0274;                  // L2's loss each time that the waves double, as neighbours fall out of step
  double sparse_drift = 0.0855;           // the same for a sparse product
  double edge_waves = 0.271;              // on the share of a block's tiles that lie at an edge
  double row_sum_pass = 2.33;             // on the passes that sum rows for a kernel that cannot
  double single_consumer = 1.57;          // on work in registers, for a block's only warpgroup
  double half_idle = 0.175;               // memory's loss where only half of the SMs read
  double overlap = 0.151;                 // of the shorter of computing and streaming, what the longer does not hide
  double one_wave_overlap = 0.24;         // the same in a single wave
  double cluster_split_memory = 0.0562;   // memory's loss for each further block of a cluster split-K
  double spare_power = 0.0619;            // of a last wave's idle share, what the power limit gives back
  double power_without_multicast = 0.02;  // a long product's loss of clock speed
  double unhidden = 0.991;                // the part of a ping-pong epilogue that is not hidden

  // Of the multistage loop.
  double multistage_launch = 4000;  // cycles
  double multistage_wait = 400;     // cycles for each k-tile, with four stages or fewer
  double multistage_l2_a = 75;      // bytes a cycle for each SM
  double multistage_l2_b = 51;
  double multistage_products = 1;  // a factor on the time that the kernel's own rate gives
};

using RateName = std::pair<std::string_view, double Rates::*>;

inline constexpr std::array kRateNames = {
    RateName{"launch", &Rates::launch},
    RateName{"cluster", &Rates::cluster},
    RateName{"runtime_tile", &Rates::runtime_tile},
    RateName{"shortest_k_tile", &Rates::shortest_k_tile},
    RateName{"shortest_deep_k_tile", &Rates::shortest_deep_k_tile},
    RateName{"runtime_k_tile", &Rates::runtime_k_tile},
    RateName{"load_latency", &Rates::load_latency},
    RateName{"multicast_latency", &Rates::multicast_latency},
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
    RateName{"tma", &Rates::tma},
    RateName{"l2_a", &Rates::l2_a},
    RateName{"l2_b", &Rates::l2_b},
    RateName{"l2_distinct", &Rates::l2_distinct},
    RateName{"l2_alone", &Rates::l2_alone},
    RateName{"memory", &Rates::memory},
    RateName{"neighbours", &Rates::neighbours},
    RateName{"half_lines", &Rates::half_lines},
    RateName{"half_lines_memory", &Rates::half_lines_memory},
    RateName{"drift", &Rates::drift},
    RateName{"sparse_drift", &Rates::sparse_drift},
    RateName{"edge_waves", &Rates::edge_waves},
    RateName{"row_sum_pass", &Rates::row_sum_pass},
    RateName{"single_consumer", &Rates::single_consumer},
    RateName{"half_idle", &Rates::half_idle},
    RateName{"overlap", &Rates::overlap},
    RateName{"one_wave_overlap", &Rates::one_wave_overlap},
    RateName{"cluster_split_memory", &Rates::cluster_split_memory},
    RateName{"spare_power", &Rates::spare_power},
    RateName{"power_without_multicast", &Rates::power_without_multicast},
    RateName{"unhidden", &Rates::unhidden},
    RateName{"multistage_launch", &Rates::multistage_launch},
    RateName{"multistage_wait", &Rates::multistage_wait},
    RateName{"multistage_l2_a", &Rates::multistage_l2_a},
    RateName{"multistage_l2_b", &Rates::multistage_l2_b},
    RateName{"multistage_products", &Rates::multistage_products},
};
static_assert(sizeof(Rates) == kRateNames.size() * sizeof(double), "every rate has its name");

}  // namespace warpgemm::plan
