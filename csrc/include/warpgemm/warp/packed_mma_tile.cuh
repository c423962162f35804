// A warp's tile of a product with a packed B, whose rows are the 16 of mma.sp or mma.sync.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/arch/mma_sync.cuh"
#include "warpgemm/warp/accumulator.h"
#include "warpgemm/warp/packed_reader.cuh"

namespace warpgemm::warp {

// 16 rows and 32 k of B: `load` reads it, and `multiply` takes it through each of A's blocks of eight rows.
template <class Half, class Layout>
class SparseFragment {
  using Values = typename Layout::Values;

 public:
  using Instruction = arch::MmaSync<Shape<16, 8, 32>, Packed<Packing::Sparse, Half>>;

  struct Loaded {
    std::uint32_t values[4], indices;
  };

  // Only the first two of each four lanes supply metadata.
  WARPGEMM_DEVICE SparseFragment(int row, int lane)
      : offset_(Values::offset(row + lane % 16, lane / 16 * 8)), reader_(row, lane & ~2) {}

  WARPGEMM_DEVICE Loaded load(arch::SharedAddress tile, int rows, int k) const {
    Loaded loaded;
    arch::load_matrices<false>(loaded.values, tile + Values::advance(offset_, rows, k / 2));
    loaded.indices = reader_.load(tile, rows, k);
    return loaded;
  }

  template <int Blocks>
  WARPGEMM_DEVICE void multiply(float* acc, const Loaded& b, const std::uint32_t (&a)[Blocks][4]) const {
#pragma unroll
    for (int i = 0; i < Blocks; ++i) Instruction::issue(acc + i * 4, b.values, reader_.unpack(b.indices), a[i]);
  }

 private:
  int offset_;
  SparseMetadataReader<Layout> reader_;
};

template <class Half, class Layout>
class IntegerFragment {
  using Reader = IntegerReader<Half, Layout>;

 public:
  using Instruction = arch::MmaSync<Shape<16, 8, 16>, Half>;

  struct Loaded {
    typename Reader::Loaded integers;
    typename Reader::Group group;
  };

  WARPGEMM_DEVICE IntegerFragment(int row, int lane) : reader_(row, lane) {}

  WARPGEMM_DEVICE Loaded load(arch::SharedAddress tile, int rows, int k) const {
    return {reader_.load(tile, rows, k), reader_.load_group(tile, rows, k / packed::kSmallestGroup)};
  }

  template <int Blocks>
  WARPGEMM_DEVICE void multiply(float* acc, const Loaded& b, const std::uint32_t (&a)[Blocks][4]) const {
    Unpacked values;
    reader_.unpack(values, b.integers, b.group);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < Blocks; ++i) Instruction::issue(acc + i * 4, &values[half * 4], &a[i][half * 2]);
    }
  }

 private:
  Reader reader_;
};

// WarpShape is the warp's M x N, and its accumulator is N x M.
template <class WarpShape, class LayoutA, class FragmentOfB>
class PackedMmaTile {
  static constexpr int kBlocksA = WarpShape::kM / 8, kFragments = WarpShape::kN / 16, kBlockK = 32;
  static_assert(LayoutA::kMajor == Major::K);

 public:
  using Accumulator = warp::Accumulator<float, kFragments, WarpShape::kM, 16>;
  static constexpr int kKBlocks = LayoutA::kTileK / kBlockK;

  struct OperandFragments {
    std::uint32_t a[kBlocksA][4];
    typename FragmentOfB::Loaded b[kFragments];
  };

  static WARPGEMM_HOST_DEVICE constexpr Position origin(int along_m, int along_n) {
    return {0, along_m * WarpShape::kM, along_n * WarpShape::kN};
  }

  // The four 8x8 matrices of A's block follow each other along K.
  WARPGEMM_DEVICE PackedMmaTile(int row, int column, int lane)
      : offset_a_(LayoutA::offset(row + lane % 8, lane / 8 * 8)), fragment_b_(column, lane) {}

  WARPGEMM_DEVICE void load(OperandFragments& to, const char* a, const char* b, int k_block) const {
#pragma unroll
    for (int i = 0; i < kBlocksA; ++i)
      arch::load_matrices<false>(to.a[i],
                                 arch::shared_address(a) + LayoutA::advance(offset_a_, i * 8, k_block * kBlockK));
#pragma unroll
    for (int j = 0; j < kFragments; ++j) to.b[j] = fragment_b_.load(arch::shared_address(b), j * 16, k_block * kBlockK);
  }

  WARPGEMM_DEVICE void multiply(Accumulator& acc, const OperandFragments& from) const {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) fragment_b_.multiply(acc.fragments[j].values, from.b[j], from.a);
  }

 private:
  int offset_a_;
  FragmentOfB fragment_b_;
};

template <Packing How, class Half>
struct PackedMmaPolicy {
  template <class Layout>
  using Fragment =
      std::conditional_t<How == Packing::Sparse, SparseFragment<Half, Layout>, IntegerFragment<Half, Layout>>;

  using Element = Packed<How, Half>;
  using Instruction = typename Fragment<PackedLayout<16, 64, How>>::Instruction;
  using Distance = Shape<1, 1>;
  static constexpr OpClass kOpClass = How == Packing::Sparse ? OpClass::SparseTensorOp : OpClass::TensorOp;

  template <int Rows, Major MajorDimension>
  using Layout = OperandLayout<Rows, MajorDimension>;
  template <class WarpShape, class LayoutA, class LayoutB>
  using Tile = PackedMmaTile<WarpShape, LayoutA, Fragment<LayoutB>>;
};

}  // namespace warpgemm::warp
