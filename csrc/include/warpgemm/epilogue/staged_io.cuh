// Epilogue accesses on Hopper: pieces pass through shared memory, and TMA moves them while the warp goes on. Each warp
// has buffers of its own, so it waits for no other.
#pragma once

#include <utility>

#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/epilogue/staging.cuh"

namespace warpgemm::epilogue {

// The tensor maps of a Gemm's matrices of the same names. The `addend` is whichever of c and the residual is present.
struct StagedMatrices {
  CUtensorMap output, addend, preactivation, up_preactivation, up_output, hidden;

  template <class Piece>
  cudaError_t encode(const Gemm& gemm) {
    const std::pair<CUtensorMap&, const Matrix&> all[] = {{output, gemm.output},
                                                          {addend, gemm.c ? gemm.c : gemm.residual},
                                                          {preactivation, gemm.preactivation},
                                                          {up_preactivation, gemm.up_preactivation},
                                                          {up_output, gemm.up_output},
                                                          {hidden, gemm.hidden}};
    for (const auto& [map, matrix] : all) {
      if (!matrix) continue;
      const cudaError_t error =
          arch::encode_tensor_map(map, matrix, gemm.output_extent(), Piece::kRows, Piece::kColumns);
      if (error != cudaSuccess) return error;
    }
    return cudaSuccess;
  }
};

// For 16-bit elements. A derivative loads and stores at once, with half of the warp's `Buffers` for each. The other
// epilogues do so in separate passes, and each pass has them all. Inputs that do not fit the buffers are prefetched
// only where the tensor cores wait for the epilogue: behind another tile's products, the prefetches cost more than the
// wait.
template <class Element, class Walk, Fusion Kind, int Buffers, bool Prefetches, class Pacing>
class StagedIo {
  using Piece = typename Walk::Piece;
  static constexpr int kInputs = Kind == Fusion::GatedDerivative ? 2 : 1;
  static constexpr int kLoadBuffers = kIsDerivative<Kind> ? Buffers / 2 : Buffers;
  static constexpr int kFirstStoreBuffer = kIsDerivative<Kind> ? kLoadBuffers : 0;
  using Loads = LoadRing<Element, Piece, kLoadBuffers, kInputs * Walk::kIterations, Pacing>;
  using Stores = StoreRing<Element, Piece, Buffers - kFirstStoreBuffer, Pacing>;
  static constexpr int kOutputColumns = Walk::Accumulator::kColumns / kSumsPerOutput<Kind>;

 public:
  using Result = Element;
  static constexpr int kWarpBytes = Buffers * StagingBuffer<Piece>::kBytes, kWarpBarriers = kLoadBuffers;
  static constexpr int kBiasBytes = kIsDerivative<Kind> ? 0 : Walk::Accumulator::kColumns * sizeof(float);

  // This warp's part of shared memory.
  struct Storage {
    arch::SharedAddress buffers;  // kWarpBytes, aligned to the swizzle's period
    arch::Mbarrier loaded;        // kWarpBarriers, each for one arrival
    float* bias;                  // kBiasBytes, shared by the warpgroup
    int group_barrier;            // a named barrier of the warpgroup's own
  };

  WARPGEMM_DEVICE StagedIo(const Gemm& gemm, const StagedMatrices& staged, Storage storage)
      : gemm_(gemm),
        staged_(staged),
        loads_(storage.buffers, storage.loaded),
        stores_(storage.buffers + kFirstStoreBuffer * StagingBuffer<Piece>::kBytes),
        bias_(storage.bias),
        group_barrier_(storage.group_barrier) {}

  // By the whole warpgroup: fetches the tile's bias. A warp that `finishes` the tile also starts on its inputs, so that
  // they arrive while the products run.
  WARPGEMM_DEVICE void begin_tile(Position warp_origin, bool finishes) {
    origin_ = warp_origin;
    if constexpr (kIsDerivative<Kind>) {
      if (finishes) loads_.start(inputs(), Prefetches);
    } else {
      if (gemm_.bias) fetch_bias(gemm_.bias, bias_);
      if constexpr (Kind == Fusion::Gated) {
        if (gemm_.up_bias) fetch_bias(gemm_.up_bias, bias_ + kOutputColumns);
      } else if (finishes && (gemm_.c || (gemm_.residual && !gemm_.preactivation))) {
        start_addend();
      }
    }
  }

  WARPGEMM_DEVICE void scale_and_add_bias(Piece& piece, int index) const {
    add_row(piece, gemm_.alpha.as<float>(), bias_ + Walk::column(index));
  }

  WARPGEMM_DEVICE void add_up_bias(Piece& piece, int index) const {
    add_row(piece, 1, bias_ + kOutputColumns + Walk::column(index));
  }

  WARPGEMM_DEVICE void add_c(Piece& piece, int index) { add_addend(piece, index, gemm_.beta.as<float>()); }

  WARPGEMM_DEVICE void add_residual(Piece& piece, int index) {
    if (index == 0 && gemm_.preactivation) start_addend();  // which had the buffers until now
    add_addend(piece, index, 1);
  }

  // Input 0 is the pre-activation, and 1 the up projection's. They must be loaded in order.
  WARPGEMM_DEVICE void load_saved(Piece& piece, int index, int input) {
    loads_.read(index * kInputs + input, inputs(), [&](int i, float value) { piece.values[i] = value; });
  }

  // `to` is a member of matrices().
  WARPGEMM_DEVICE const StagedMatrices& matrices() const { return staged_; }
  WARPGEMM_DEVICE void store(const Piece& piece, int index, const CUtensorMap& to) {
    stores_.store(piece, to, Walk::position(origin_, index));
  }
  WARPGEMM_DEVICE void store_output(const Piece& piece, int index) { store(piece, index, staged_.output); }

  // Before the block exits.
  static WARPGEMM_DEVICE void drain() { Stores::drain(); }

 private:
  // The boxes that the tile reads, in order.
  WARPGEMM_DEVICE auto inputs() const {
    return [this](unsigned i) {
      const CUtensorMap& saved = i % kInputs == 0 ? staged_.preactivation : staged_.up_preactivation;
      return Box{kIsDerivative<Kind> ? saved : staged_.addend, Walk::position(origin_, i / kInputs)};
    };
  }

  WARPGEMM_DEVICE void start_addend() const {
    drain();
    loads_.start(inputs(), Prefetches);
  }

  WARPGEMM_DEVICE void add_addend(Piece& piece, int index, float scale) {
    loads_.read(index, inputs(), [&](int i, float value) { piece.values[i] = fmaf(scale, value, piece.values[i]); });
  }

  static WARPGEMM_DEVICE void add_row(Piece& piece, float scale, const float* row) {
    row += Piece::column(arch::lane_id(), 0);
#pragma unroll
    for (int i = 0; i < Piece::kValues; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(row + Piece::column(0, i));
      piece.values[i] = fmaf(scale, piece.values[i], pair.x);
      piece.values[i + 1] = fmaf(scale, piece.values[i + 1], pair.y);
    }
  }

  WARPGEMM_DEVICE void fetch_bias(const Matrix& bias, float* to) const {
    arch::sync_threads<arch::kWarpgroupSize>(
        group_barrier_);  // the other warps have finished with the last tile's bias
    constexpr int kEach = ceil_div(kOutputColumns, arch::kWarpgroupSize);
    const auto column = [](int i) {
      return i * arch::kWarpgroupSize + static_cast<int>(threadIdx.x % arch::kWarpgroupSize);
    };
    Element values[kEach];  // columns past the edge repeat the last one, and are never stored
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = *bias.at<Element>({0, 0, min(origin_.column + column(i), gemm_.n - 1)});
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (column(i) < kOutputColumns) to[column(i)] = widen(values[i]);
    }
    arch::sync_threads<arch::kWarpgroupSize>(group_barrier_);
  }

  const Gemm& gemm_;
  const StagedMatrices& staged_;
  Loads loads_;
  Stores stores_;
  float* bias_;
  int group_barrier_;
  Position origin_{};
};

}  // namespace warpgemm::epilogue
