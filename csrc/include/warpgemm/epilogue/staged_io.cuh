// Epilogue accesses on Hopper: pieces pass through shared memory, and TMA moves them while the warp goes on.
#pragma once

#include <utility>

#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/epilogue/group_vector.cuh"
#include "warpgemm/epilogue/staging.cuh"

namespace warpgemm::epilogue {

// The tensor maps of a Gemm's matrices of the same names. The `addend` is whichever of c and the residual is present.
struct StagedMatrices {
  CUtensorMap output, addend, preactivation, up_preactivation, up_output, hidden;

  template <class Team>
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
          arch::encode_tensor_map(map, matrix, gemm.output_extent(), {Team::kBoxRows, Team::kBoxColumns});
      if (error != cudaSuccess) return error;
    }
    return cudaSuccess;
  }
};

// For 16-bit results. A derivative loads and stores at once, with half of the warp's `Buffers` for each. The other
// epilogues do so in separate passes, and each pass has them all. Inputs that do not fit the buffers are prefetched
// only where the tensor cores wait for the epilogue: behind another tile's products, the prefetches cost more than the
// wait.
template <class Element, class Walk, class Team, Fusion Kind, int Buffers, bool Prefetches, class Pacing>
class StagedIo {
  using Piece = typename Walk::Piece;
  static constexpr int kInputs = Kind == Fusion::GatedDerivative ? 2 : 1;
  static constexpr int kLoadBuffers = kIsDerivative<Kind> ? Buffers / 2 : Buffers;
  static constexpr int kFirstStoreBuffer = kIsDerivative<Kind> ? kLoadBuffers : 0;
  using Loads = LoadRing<ResultOf<Element>, Team, kLoadBuffers, kInputs * Walk::kIterations, Pacing>;
  using Stores = StoreRing<ResultOf<Element>, Team, Buffers - kFirstStoreBuffer, Pacing>;
  using Bias = GroupVector<Walk, Team::kTransposes>;
  using RowScale = GroupVector<Walk, true>;
  using ColumnScale = GroupVector<Walk, false>;

  // The vectors lie in this order.
  static constexpr int kRowScalesOffset = kIsDerivative<Kind> ? 0 : kSumsPerOutput<Kind> * Bias::kLength;
  static constexpr int kColumnScalesOffset = kRowScalesOffset + (kScalesRows<Element> ? RowScale::kLength : 0);

 public:
  using Result = ResultOf<Element>;
  static constexpr bool kScales = kScalesRows<Element>;
  static constexpr int kWarpBytes = Buffers * StagingBuffer<Team>::kBytes / Team::kWarps, kWarpBarriers = kLoadBuffers;
  static constexpr int kVectorsBytes =
      (kColumnScalesOffset + (kIsScaled<Element> ? ColumnScale::kLength : 0)) * sizeof(float);

  // This team's part of shared memory.
  struct Storage {
    arch::SharedAddress buffers;  // kWarpBytes for each warp, aligned to the swizzle's period
    arch::Mbarrier loaded;        // kWarpBarriers, each for one arrival
    float* vectors;               // kVectorsBytes, shared by the warpgroup
    int group_barrier;            // a named barrier of the warpgroup's own
  };

  WARPGEMM_DEVICE StagedIo(const Gemm& gemm, const StagedMatrices& staged, Storage storage)
      : gemm_(gemm),
        staged_(staged),
        loads_(Team(storage.group_barrier), storage.buffers, storage.loaded),
        stores_(Team(storage.group_barrier), storage.buffers + kFirstStoreBuffer * StagingBuffer<Team>::kBytes),
        vectors_(storage.vectors),
        group_barrier_(storage.group_barrier) {}

  // By the whole warpgroup: fetches the tile's vectors. A warp that `finishes` the tile also starts on its inputs, so
  // that they arrive while the products run.
  WARPGEMM_DEVICE void begin_tile(Position warp_origin, bool finishes) {
    origin_ = warp_origin;
    if constexpr (kIsDerivative<Kind>) {
      if (finishes) loads_.start(inputs(), Prefetches);
    } else {
      if (kScales || gemm_.bias || (Kind == Fusion::Gated && gemm_.up_bias)) fetch_vectors();
      if (Kind == Fusion::Linear && finishes && (gemm_.c || (gemm_.residual && !gemm_.preactivation))) start_addend();
    }
  }

  WARPGEMM_DEVICE void scale(Piece& piece, int index) const {
    const auto times = [](float sum, float scale) { return __fmul_rn(sum, scale); };
    RowScale(vectors_ + kRowScalesOffset).apply(piece, index, times);
    if (kIsScaled<Element>) ColumnScale(vectors_ + kColumnScalesOffset).apply(piece, index, times);
  }

  WARPGEMM_DEVICE void scale_and_add_bias(Piece& piece, int index) const {
    const float alpha = gemm_.alpha.as<float>();
    Bias(vectors_).apply(piece, index, [&](float sum, float bias) { return fmaf(alpha, sum, bias); });
  }

  WARPGEMM_DEVICE void add_up_bias(Piece& piece, int index) const {
    Bias(vectors_ + Bias::kLength).apply(piece, index, [](float sum, float bias) { return sum + bias; });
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
      return Box{kIsDerivative<Kind> ? saved : staged_.addend, Team::box(Walk::position(origin_, i / kInputs))};
    };
  }

  WARPGEMM_DEVICE void start_addend() const {
    drain();
    loads_.start(inputs(), Prefetches);
  }

  WARPGEMM_DEVICE void add_addend(Piece& piece, int index, float scale) {
    loads_.read(index, inputs(), [&](int i, float value) { piece.values[i] = fmaf(scale, value, piece.values[i]); });
  }

  WARPGEMM_DEVICE void fetch_vectors() const {
    arch::sync_threads<arch::kWarpgroupSize>(group_barrier_);  // the other warps have finished with the last tile's
    if (kScales) RowScale(vectors_ + kRowScalesOffset).template fetch<float>(gemm_.a_scale, gemm_, origin_);
    if (kIsScaled<Element>)
      ColumnScale(vectors_ + kColumnScalesOffset).template fetch<float>(gemm_.b_scale, gemm_, origin_);
    if (gemm_.bias) Bias(vectors_).template fetch<Result>(gemm_.bias, gemm_, origin_);
    if (Kind == Fusion::Gated && gemm_.up_bias)
      Bias(vectors_ + Bias::kLength).template fetch<Result>(gemm_.up_bias, gemm_, origin_);
    arch::sync_threads<arch::kWarpgroupSize>(group_barrier_);
  }

  const Gemm& gemm_;
  const StagedMatrices& staged_;
  Loads loads_;
  Stores stores_;
  float* vectors_;
  int group_barrier_;
  Position origin_{};
};

}  // namespace warpgemm::epilogue
