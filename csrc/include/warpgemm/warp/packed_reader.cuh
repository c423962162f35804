// How a warp reads a packed B from shared memory into the registers that an instruction takes as its A. mma.sync and
// wgmma agree on them.
//
// A reader is made for the warp's first row. It loads 16 rows, `rows` further down, in two steps: `load`
// only reads, and so can run ahead, and `unpack` computes.
#pragma once

#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/arch/unpack.cuh"
#include "warpgemm/core/layout.h"

namespace warpgemm::warp {

// One register of sparse metadata describes 64 k: two instructions, with selectors 0 and 1.
//
//                                k 0-15   16-31   32-47   48-63
//   rows 0 and 8, low and high   lane 0     1       2       3
//   rows 1 and 9                      4     5       6       7
//   ...
template <class Layout>
class SparseMetadataReader {
 public:
  WARPGEMM_HOST_DEVICE SparseMetadataReader(int row, int lane)
      : offset_(Layout::word_offset(row + lane / 4, 0) + lane % 4 * 2) {}

  WARPGEMM_DEVICE std::uint32_t load(arch::SharedAddress tile, int rows, int k) const {
    const int group = k / packed::kSparseGroup, step = Layout::word_offset(rows, group) - Layout::word_offset(0, 0);
    const arch::SharedAddress upper = tile + offset_ + step + k % packed::kSparseGroup / 8;
    return arch::load_shared<16>(upper) | arch::load_shared<16>(upper + 8 * Layout::kWordBytes) << 16;
  }

  static WARPGEMM_DEVICE std::uint32_t unpack(std::uint32_t loaded) { return packed::made_valid(loaded); }

 private:
  int offset_;
};

// 32 k of integers, as two instructions take them. Register 2 j + h has row 8 h + lane / 4, at k = 8 j + 2 (lane % 4)
// and the next.
using Unpacked = std::uint32_t[8];

// The scales and zero points of the lane's two rows.
template <class Layout>
class GroupReader {
 public:
  struct Group {
    std::uint32_t metadata[2];
  };

  WARPGEMM_HOST_DEVICE GroupReader(int row, int lane) : offset_(Layout::word_offset(row + lane / 4, 0)) {}

  // From a line of the tile's metadata. Without any, the scales wait for the epilogue.
  WARPGEMM_DEVICE Group load_group(arch::SharedAddress tile, int rows, int line) const {
    if constexpr (Layout::kWordBytes == 0) return {};
    const arch::SharedAddress upper = tile + offset_ + Layout::word_offset(rows, line) - Layout::word_offset(0, 0);
    return {{arch::load_shared<32>(upper), arch::load_shared<32>(upper + 8 * Layout::kWordBytes)}};
  }

 private:
  int offset_;
};

// For bytes, with or without groups.
template <class Half, class Layout, Packing How = Layout::kPacking>
class IntegerReader : public GroupReader<Layout> {
  using Values = typename Layout::Values;

 public:
  struct Loaded {
    std::uint32_t words[8];  // each shared with the next lane
  };
  using typename GroupReader<Layout>::Group;

  WARPGEMM_HOST_DEVICE IntegerReader(int row, int lane)
      : GroupReader<Layout>(row, lane),
        offset_(Values::offset(row + lane / 4, lane % 4 / 2 * 4)),
        own_bytes_(lane % 2 == 0 ? 0x1100 : 0x3322) {}

  WARPGEMM_DEVICE Loaded load(arch::SharedAddress tile, int rows, int k) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int vector = Values::advance(offset_, rows + i % 2 * 8, k + i / 4 * 16);
      loaded.words[i] = arch::load_shared<32>(tile + vector + i / 2 % 2 * 8);
    }
    return loaded;
  }

  WARPGEMM_DEVICE void unpack(Unpacked& to, const Loaded& from, Group group) const {
    const arch::Unpack<Half> rows[2] = {{group.metadata[0], How}, {group.metadata[1], How}};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t own = arch::pick_bytes(from.words[i], 0, own_bytes_);
      to[i] = How == Packing::Int8 ? arch::Unpack<Half>::bytes(own) : rows[i % 2].int8_pair(own);
    }
  }

 private:
  int offset_, own_bytes_;
};

template <class Half, class Layout>
class IntegerReader<Half, Layout, Packing::Int4> : public GroupReader<Layout> {
  using Values = typename Layout::Values;

 public:
  struct Loaded {
    std::uint32_t words[2];  // of the lane's two rows
  };
  using typename GroupReader<Layout>::Group;

  WARPGEMM_HOST_DEVICE IntegerReader(int row, int lane)
      : GroupReader<Layout>(row, lane), offset_(Values::offset(row + lane % 16, 0)) {}

  WARPGEMM_DEVICE Loaded load(arch::SharedAddress tile, int rows, int k) const {
    Loaded loaded;
    arch::load_matrices(loaded.words, tile + Values::advance(offset_, rows, k / 2));
    return loaded;
  }

  WARPGEMM_DEVICE void unpack(Unpacked& to, const Loaded& from, Group group) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const arch::Unpack<Half> row(group.metadata[h], Packing::Int4);
#pragma unroll
      for (int j = 0; j < 4; ++j) to[2 * j + h] = row.int4_pair(from.words[h], j);
    }
  }

 private:
  int offset_;
};

}  // namespace warpgemm::warp
