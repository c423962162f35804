// The constants of the cost model, fitted to an H100. `python -m benchmarks.sweep` and `python -m benchmarks.fit` find
// them for another GPU.
#pragma once

#include <array>
#include <string_view>
#include <utility>

namespace warpgemm::plan {

struct Rates {
  // Cycles.
  double launch = 1870;             // from the end of one kernel to useful work in the next
  double cluster = 2730;            // more for a cluster that multicasts
  double lone_cluster = 2150;       // the same, of blocks with one warpgroup
  double late = 583;                // more for a kernel that does not start early
  double shortest_step = 245;       // however small the tile
  double shortest_deep_step = 296;  // of twice the depth
  double warpgroup_step = 44.7;     // for each warpgroup's reading of A, and 128 bytes of K
  double sparse_step = 50.1;        // more there, for its metadata
  double int8_step = 111;           // or to unpack its integers
  double int4_step = 69.3;
  double promoted = 0.248;     // or for each column of fp8's partial sums
  double zero_line = 5.45;     // for TMA to fill in a line past the edge
  double tile = 1030;          // for each tile's epilogue
  double stored = 0.069;       // for each sum of a tile
  double activated = 0.171;    // for each output
  double moved = 0.134;        // for each output, and each further matrix that the epilogue reads or writes
  double split = 598;          // for each block of a split
  double split_sum = 0.2;      // for each sum that goes to another block
  double slices = 7180;        // for the kernel that adds slices up
  double slice_sum = 0.00585;  // for each sum of each slice

  // Bytes a cycle for each SM, with all of them reading.
  double l2_a = 75.4;
  double l2_b = 51.4;
  double l2_alone = 44.2;  // where no requests merge
  double memory = 14.4;

  // Factors.
  double in_order = 3.32;       // L2's gain where blocks take their SMs in order, and share the larger operand
  double drift = 0.0645;        // L2's loss each time that the waves double, as neighbours fall out of step
  double summing = 2.5;         // on the passes that sum rows for a kernel that cannot
  double lone = 1.74;           // on work in registers, for a block's only warpgroup
  double thin = 0.316;          // memory's loss where only half of the SMs read
  double split_memory = 0.083;  // memory's loss for each further block of a split
  double spare_power = 0.0722;  // of a last wave's idle share, what the power limit gives back
  double unhidden = 0.0968;     // of an epilogue that takes turns, what still shows
};

using RateName = std::pair<std::string_view, double Rates::*>;

inline constexpr std::array kRateNames = {
    RateName{"launch", &Rates::launch},
    RateName{"cluster", &Rates::cluster},
    RateName{"lone_cluster", &Rates::lone_cluster},
    RateName{"late", &Rates::late},
    RateName{"shortest_step", &Rates::shortest_step},
    RateName{"shortest_deep_step", &Rates::shortest_deep_step},
    RateName{"warpgroup_step", &Rates::warpgroup_step},
    RateName{"sparse_step", &Rates::sparse_step},
    RateName{"int8_step", &Rates::int8_step},
    RateName{"int4_step", &Rates::int4_step},
    RateName{"promoted", &Rates::promoted},
    RateName{"zero_line", &Rates::zero_line},
    RateName{"tile", &Rates::tile},
    RateName{"stored", &Rates::stored},
    RateName{"activated", &Rates::activated},
    RateName{"moved", &Rates::moved},
    RateName{"split", &Rates::split},
    RateName{"split_sum", &Rates::split_sum},
    RateName{"slices", &Rates::slices},
    RateName{"slice_sum", &Rates::slice_sum},
    RateName{"l2_a", &Rates::l2_a},
    RateName{"l2_b", &Rates::l2_b},
    RateName{"l2_alone", &Rates::l2_alone},
    RateName{"memory", &Rates::memory},
    RateName{"in_order", &Rates::in_order},
    RateName{"drift", &Rates::drift},
    RateName{"summing", &Rates::summing},
    RateName{"lone", &Rates::lone},
    RateName{"thin", &Rates::thin},
    RateName{"split_memory", &Rates::split_memory},
    RateName{"spare_power", &Rates::spare_power},
    RateName{"unhidden", &Rates::unhidden},
};

}  // namespace warpgemm::plan
