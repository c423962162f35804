// What the planner knows of a compiled kernel.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "warpgemm/core/enums.h"

namespace warpgemm::plan {

enum class MainLoop : std::uint8_t {
  Multistage,  // mma.sync: runs on its architecture and every later one
  Hopper,      // wgmma: runs only as sm_90a machine code
};

struct Kernel {
  MainLoop loop;
  OpClass op_class;
  Arch arch;
  std::string_view instruction;
  DataType type;
  Major major_a, major_b;
  bool gathers = false;  // reads operands of any strides, whatever the majors say
  int tile_m, tile_n, tile_k;
  int cluster_m = 1, cluster_n = 1;
  Schedule schedule = Schedule::SharedTile;
  int stages;
  int shared_bytes = 0;

  // Such as wgmma_bf16_kk_128x256_2x1_shared.
  [[nodiscard]] std::string name() const {
    const auto letter = [](Major major, char other) { return major == Major::K ? 'k' : other; };
    std::string text(instruction);
    text.append("_").append(name_of(type)).append("_");
    text += gathers ? "any" : std::string{letter(major_a, 'm'), letter(major_b, 'n')};
    text += "_" + std::to_string(tile_m) + "x" + std::to_string(tile_n);
    if (loop == MainLoop::Multistage) return text;
    text += "_" + std::to_string(cluster_m) + "x" + std::to_string(cluster_n);
    return text + (schedule == Schedule::TakeTurns ? "_turns" : "_shared");
  }
};

}  // namespace warpgemm::plan
