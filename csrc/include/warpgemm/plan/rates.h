// The constants of the cost model, fitted to an H100. `python -m benchmarks.sweep` and `python -m benchmarks.fit` find
// them for another GPU.
#pragma once

#include <array>
#include <string_view>
#include <utility>

namespace warpgemm::plan {

struct Rates {
  // Cycles.
  double launch = 2810;                   // from the end of one kernel to useful work in the next
  double cluster = 2100;                  // more for a cluster that multicasts
  double single_consumer_cluster = 1430;  // the same, for blocks with one consumer
  double without_pdl = 65;                // more for a kernel that is launched without PDL
  double idle_launch = 500;           // less where half of the SMs stay idle, so that the next launch can start there
  double runtime_tile = 900;          // more for a kernel whose tile is chosen at launch
  double shortest_k_tile = 270;       // however small the tile
  double shortest_deep_k_tile = 320;  // for twice the K
  double load_latency = 1830;         // of a stage, which the other stages must cover
  double reading_a = 13.9;            // for each warpgroup's reading of A, and 128 bytes of K
  double reading_mn_major = 18.9;     // more there, if it is MN-major
  double sparse_metadata = 50.1;      // more there, for its metadata
  double unpacking_int8 = 111;        // or to unpack its integers
  double unpacking_int4 = 69.3;
  double fp8_promotion = 0.248;          // or for each column of fp8's partial results
  double zero_line = 5.45;               // for TMA to fill in a line past the edge
  double tile = 527;                     // for each tile's epilogue
  double stored = 0.0993;                // for each accumulator element of a tile
  double transposed_tile = 2210;         // the same two, with the tokens along wgmma's N
  double transposed_stored = 0.055;      //
  double activated = 0.106;              // for each output
  double moved = 0.158;                  // for each output, and each further matrix that the epilogue reads or writes
  double cluster_split = 347;            // for each block of a cluster split-K
  double cluster_split_element = 0.533;  // for each element that goes to another block
  double workspace_split = 5100;         // for the kernel that adds up a split-K workspace
  double workspace_split_element = 0.000179;  // for each element of that workspace

  // Bytes a cycle for each SM, with all of them reading.
  double l2_a = 136;
  double l2_b = 53;
  double l2_distinct = 73.5;  // for the lines that no neighbouring block requests too
  double l2_alone = 54.7;     // where no requests merge
  double memory = 16.4;

  // Factors.
  double in_order = 1.3;                 // L2's gain where blocks take their SMs in order, and share the larger operand
  double neighbours = 11;                // the number of consecutive blocks whose requests can merge
  double misaligned_panel = 1.49;        // on the bytes of an MN-major tile that starts within a cache line
  double drift = 0.0162;                 // L2's loss each time that the waves double, as neighbours fall out of step
  double cluster_waiting = 0.0619;       // a k-tile's loss each time that a cluster doubles
  double row_sum_pass = 4;               // on the passes that sum rows for a kernel that cannot
  double single_consumer = 1.74;         // on work in registers, for a block's only warpgroup
  double half_idle = 0.299;              // memory's loss where only half of the SMs read
  double overlap = 0.0982;               // of the shorter of computing and streaming, what the longer does not hide
  double cluster_split_memory = 0.0474;  // memory's loss for each further block of a cluster split-K
  double spare_power = 0.122;            // of a last wave's idle share, what the power limit gives back
  double unhidden = 0.00737;             // the part of a ping-pong epilogue that is not hidden
};

using RateName = std::pair<std::string_view, double Rates::*>;

inline constexpr std::array kRateNames = {
    RateName{"launch", &Rates::launch},
    RateName{"cluster", &Rates::cluster},
    RateName{"single_consumer_cluster", &Rates::single_consumer_cluster},
    RateName{"without_pdl", &Rates::without_pdl},
    RateName{"idle_launch", &Rates::idle_launch},
    RateName{"runtime_tile", &Rates::runtime_tile},
    RateName{"shortest_k_tile", &Rates::shortest_k_tile},
    RateName{"shortest_deep_k_tile", &Rates::shortest_deep_k_tile},
    RateName{"load_latency", &Rates::load_latency},
    RateName{"reading_a", &Rates::reading_a},
    RateName{"reading_mn_major", &Rates::reading_mn_major},
    RateName{"sparse_metadata", &Rates::sparse_metadata},
    RateName{"unpacking_int8", &Rates::unpacking_int8},
    RateName{"unpacking_int4", &Rates::unpacking_int4},
    RateName{"fp8_promotion", &Rates::fp8_promotion},
    RateName{"zero_line", &Rates::zero_line},
    RateName{"tile", &Rates::tile},
    RateName{"stored", &Rates::stored},
    RateName{"transposed_tile", &Rates::transposed_tile},
    RateName{"transposed_stored", &Rates::transposed_stored},
    RateName{"activated", &Rates::activated},
    RateName{"moved", &Rates::moved},
    RateName{"cluster_split", &Rates::cluster_split},
    RateName{"cluster_split_element", &Rates::cluster_split_element},
    RateName{"workspace_split", &Rates::workspace_split},
    RateName{"workspace_split_element", &Rates::workspace_split_element},
    RateName{"l2_a", &Rates::l2_a},
    RateName{"l2_b", &Rates::l2_b},
    RateName{"l2_distinct", &Rates::l2_distinct},
    RateName{"l2_alone", &Rates::l2_alone},
    RateName{"memory", &Rates::memory},
    RateName{"in_order", &Rates::in_order},
    RateName{"neighbours", &Rates::neighbours},
    RateName{"misaligned_panel", &Rates::misaligned_panel},
    RateName{"drift", &Rates::drift},
    RateName{"cluster_waiting", &Rates::cluster_waiting},
    RateName{"row_sum_pass", &Rates::row_sum_pass},
    RateName{"single_consumer", &Rates::single_consumer},
    RateName{"half_idle", &Rates::half_idle},
    RateName{"overlap", &Rates::overlap},
    RateName{"cluster_split_memory", &Rates::cluster_split_memory},
    RateName{"spare_power", &Rates::spare_power},
    RateName{"unhidden", &Rates::unhidden},
};

}  // namespace warpgemm::plan
