// The constants of the cost model, fitted to an H100. `python -m benchmarks.sweep` and `python -m benchmarks.fit` find
// them for another GPU.
#pragma once

#include <array>
#include <string_view>
#include <utility>

namespace warpgemm::plan {

struct Rates {
  // Cycles.
  double launch = 1870;                   // from the end of one kernel to useful work in the next
  double cluster = 2730;                  // more for a cluster that multicasts
  double single_consumer_cluster = 2150;  // the same, for blocks with one consumer
  double without_pdl = 583;               // more for a kernel that is launched without PDL
  double shortest_k_tile = 245;           // however small the tile
  double shortest_deep_k_tile = 296;      // for twice the K
  double reading_a = 44.7;                // for each warpgroup's reading of A, and 128 bytes of K
  double sparse_metadata = 50.1;          // more there, for its metadata
  double unpacking_int8 = 111;            // or to unpack its integers
  double unpacking_int4 = 69.3;
  double fp8_promotion = 0.248;        // or for each column of fp8's partial results
  double zero_line = 5.45;             // for TMA to fill in a line past the edge
  double tile = 1030;                  // for each tile's epilogue
  double stored = 0.069;               // for each accumulator element of a tile
  double activated = 0.171;            // for each output
  double moved = 0.134;                // for each output, and each further matrix that the epilogue reads or writes
  double cluster_split = 598;          // for each block of a cluster split-K
  double cluster_split_element = 0.2;  // for each element that goes to another block
  double workspace_split = 7180;       // for the kernel that adds up a split-K workspace
  double workspace_split_element = 0.00585;  // for each element of that workspace

  // Bytes a cycle for each SM, with all of them reading.
  double l2_a = 75.4;
  double l2_b = 51.4;
  double l2_alone = 44.2;  // where no requests merge
  double memory = 14.4;

  // Factors.
  double in_order = 3.32;               // L2's gain where blocks take their SMs in order, and share the larger operand
  double drift = 0.0645;                // L2's loss each time that the waves double, as neighbours fall out of step
  double row_sum_pass = 2.5;            // on the passes that sum rows for a kernel that cannot
  double single_consumer = 1.74;        // on work in registers, for a block's only warpgroup
  double half_idle = 0.316;             // memory's loss where only half of the SMs read
  double cluster_split_memory = 0.083;  // memory's loss for each further block of a cluster split-K
  double spare_power = 0.0722;          // of a last wave's idle share, what the power limit gives back
  double unhidden = 0.0968;             // the part of a ping-pong epilogue that is not hidden
};

using RateName = std::pair<std::string_view, double Rates::*>;

inline constexpr std::array kRateNames = {
    RateName{"launch", &Rates::launch},
    RateName{"cluster", &Rates::cluster},
    RateName{"single_consumer_cluster", &Rates::single_consumer_cluster},
    RateName{"without_pdl", &Rates::without_pdl},
    RateName{"shortest_k_tile", &Rates::shortest_k_tile},
    RateName{"shortest_deep_k_tile", &Rates::shortest_deep_k_tile},
    RateName{"reading_a", &Rates::reading_a},
    RateName{"sparse_metadata", &Rates::sparse_metadata},
    RateName{"unpacking_int8", &Rates::unpacking_int8},
    RateName{"unpacking_int4", &Rates::unpacking_int4},
    RateName{"fp8_promotion", &Rates::fp8_promotion},
    RateName{"zero_line", &Rates::zero_line},
    RateName{"tile", &Rates::tile},
    RateName{"stored", &Rates::stored},
    RateName{"activated", &Rates::activated},
    RateName{"moved", &Rates::moved},
    RateName{"cluster_split", &Rates::cluster_split},
    RateName{"cluster_split_element", &Rates::cluster_split_element},
    RateName{"workspace_split", &Rates::workspace_split},
    RateName{"workspace_split_element", &Rates::workspace_split_element},
    RateName{"l2_a", &Rates::l2_a},
    RateName{"l2_b", &Rates::l2_b},
    RateName{"l2_alone", &Rates::l2_alone},
    RateName{"memory", &Rates::memory},
    RateName{"in_order", &Rates::in_order},
    RateName{"drift", &Rates::drift},
    RateName{"row_sum_pass", &Rates::row_sum_pass},
    RateName{"single_consumer", &Rates::single_consumer},
    RateName{"half_idle", &Rates::half_idle},
    RateName{"cluster_split_memory", &Rates::cluster_split_memory},
    RateName{"spare_power", &Rates::spare_power},
    RateName{"unhidden", &Rates::unhidden},
};

}  // namespace warpgemm::plan
