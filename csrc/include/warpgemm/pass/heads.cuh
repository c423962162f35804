// The heads' norms and the rotary embedding as a pass of their own, forward and backward, and the cache's update.
#pragma once

#include <cassert>

#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/heads_arguments.h"
#include "warpgemm/pass/row_group.cuh"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

template <class Element>
WARPGEMM_DEVICE Element* address_in(const Heads& heads, Position at, int head) {
  return heads.first.at<Element>({at.batch, at.row, 0}) + head * heads.head_stride + at.column;
}

// A few adjacent lanes share a head, with a vector each. They take several heads of one token at a time, which share
// their angles.
template <class Element, bool IsBackward>
struct RotateHeadsKernel {
  static constexpr int kThreads = 256, kMinBlocks = 2, kHeadsAtOnce = 4;
  static constexpr int kSharedBytes = IsBackward ? kThreads * kVectorElements * sizeof(float) : 0;

  struct Params {
    RotateHeads args;
    int lanes;  // for each head
  };

  static cudaError_t launch(const RotateHeads& args, const kernel::Queue& queue) {
    return kernel::launch<RotateHeadsKernel>({args, row_group_size(args.head_dim / kVectorElements)},
                                             {.blocks = args.parts[0].blocks + args.parts[1].blocks}, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* shared) {
    const RotateHeads& args = params.args;
    const bool is_second = blockIdx.x >= args.parts[0].blocks;
    const RotateHeads::Part& part = args.parts[is_second ? 1 : 0];
    const int block = static_cast<int>(blockIdx.x) - (is_second ? args.parts[0].blocks : 0);
    const int groups = kThreads / params.lanes, column = threadIdx.x % params.lanes * kVectorElements;
    const unsigned runs = ceil_div(part.heads, kHeadsAtOnce), items = args.sequences * args.tokens * runs;
    arch::pdl_wait();

    Values factors, of_weight = {};
    load_as_floats<Element>(factors, part.norm_weight && column < args.head_dim, part.norm_weight, column);
#pragma unroll
    for (float& factor : factors) factor += args.weight_offset;

    const auto run_at = [&](unsigned first) {
      const unsigned item = first + threadIdx.x / params.lanes, token = item / runs, sequence = token / args.tokens;
      const int first_head = static_cast<int>(item - token * runs) * kHeadsAtOnce;
      return Run{.at = {static_cast<int>(sequence), static_cast<int>(token - sequence * args.tokens), column},
                 .first_head = first_head,
                 .heads = item < items && column < args.head_dim ? part.heads - first_head : 0};
    };
    // Every lane takes every turn of this loop, since the shuffles need whole warps.
    Run next = run_at(block * groups);
#pragma unroll 1
    for (unsigned first = block * groups; first < items; first += part.blocks * groups) {
      const Run own = next;
      next = run_at(first + part.blocks * groups);
      transform(params, part, own, next, factors, of_weight);
    }
    if (IsBackward && args.partial_gradients)
      add_up_groups(params, of_weight, is_second, reinterpret_cast<float*>(shared));
  }

 private:
  using Values = float[kVectorElements];

  // A lane's share of one turn. It has no heads past the end, or outside a head's columns.
  struct Run {
    Position at;
    int first_head, heads;
  };

  // A lane's columns of one token's rotation: a value becomes itself times `cos`, plus its partner times `sin`.
  struct Angles {
    Values cos, sin;
    bool is_rotated, is_interleaved;
    int partner;  // the lane with the other half's columns

    // The whole warp must call it. The first of a pair has a negative sine, and the transpose has the partner's.
    WARPGEMM_DEVICE Angles(const RotateHeads& args, Position at, bool is_inside)
        : is_rotated(is_inside && at.column < args.rotated_columns), is_interleaved(args.is_interleaved) {
      const bool is_first_half = 2 * at.column < args.rotated_columns;
      partner = arch::lane_id() + (is_first_half ? 1 : -1) * args.rotated_columns / (2 * kVectorElements);
      Values own;
      load_as_floats<Element>(cos, is_rotated, args.cos, args.cos.offset_of(at));
      load_as_floats<Element>(own, is_rotated, args.sin, args.sin.offset_of(at));
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i)
        sin[i] = own[i] = (is_interleaved ? i % 2 == 0 : is_first_half) ? -own[i] : own[i];
      if (IsBackward) take_partners(sin, own);
    }

    WARPGEMM_DEVICE void take_partners(Values& taken, const Values& given) const {
      if (is_interleaved) {
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) taken[i] = given[i ^ 1];
      } else {
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) taken[i] = __shfl_sync(~0U, given[i], partner);
      }
    }

    WARPGEMM_DEVICE void rotate(Values& values) const {
      Values taken;
      take_partners(taken, values);
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        if (is_rotated) values[i] = values[i] * cos[i] + taken[i] * sin[i];
      }
    }
  };

  // Transforms the heads of `own`, and prefetches those of `next` into L2 to keep memory busy.
  static WARPGEMM_DEVICE void transform(const Params& params, const RotateHeads::Part& part, Run own, Run next,
                                        const Values& factors, Values& of_weight) {
    const RotateHeads& args = params.args;
    const Position at = own.at;
    const int first_head = own.first_head, heads = own.heads;
    Vector<Element> inputs[kHeadsAtOnce], gradients[kHeadsAtOnce];
#pragma unroll
    for (int h = 0; h < kHeadsAtOnce; ++h) {
      inputs[h] =
          Vector<Element>::load_if(h < heads && part.input.first, address_in<Element>(part.input, at, first_head + h));
      if (IsBackward)
        gradients[h] = Vector<Element>::load_if(h < heads, address_in<Element>(part.grad_output, at, first_head + h));
    }
#pragma unroll
    for (int h = 0; h < kHeadsAtOnce; ++h) {
      if (h < next.heads && part.input.first)
        arch::prefetch_to_l2(address_in<Element>(part.input, next.at, next.first_head + h));
      if (h < next.heads && IsBackward)
        arch::prefetch_to_l2(address_in<Element>(part.grad_output, next.at, next.first_head + h));
    }
    const Angles angles(args, at, heads > 0);
    const auto mean_product = [&](const Values& first, const Values& second) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) sum += first[i] * second[i];
      return sum_over_lanes(sum, params.lanes) * __frcp_rn(static_cast<float>(args.head_dim));
    };

#pragma unroll
    for (int h = 0; h < kHeadsAtOnce; ++h) {
      Values x, values;
      inputs[h].widen_to(x);
      (IsBackward ? gradients[h] : inputs[h]).widen_to(values);
      if (IsBackward && args.cos) angles.rotate(values);
      if (part.norm_weight) {
        const float mean_square = mean_product(x, x), scale = h < heads ? rsqrtf(mean_square + args.eps) : 0;
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) {
          x[i] *= scale;
          if (IsBackward) of_weight[i] += values[i] * x[i];
          values[i] = (IsBackward ? values[i] : x[i]) * factors[i];
        }
        if (IsBackward) {
          const float projection = mean_product(values, x);
#pragma unroll
          for (int i = 0; i < kVectorElements; ++i) values[i] = (values[i] - x[i] * projection) * scale;
        }
      }
      if (!IsBackward && args.cos) angles.rotate(values);
      if (h < heads) Vector<Element>::rounded(values).store_whole(address_in<Element>(part.output, at, first_head + h));
    }
  }

  // The block's row has zeros for the other part, so that one pass can add up all the rows.
  static WARPGEMM_DEVICE void add_up_groups(const Params& params, const Values& sums, bool is_second, float* table) {
    Vector<float>::rounded(sums).store_whole(table + threadIdx.x * kVectorElements);
    __syncthreads();
    const int column = static_cast<int>(threadIdx.x), head_dim = params.args.head_dim;
    if (column >= head_dim) return;
    float total = 0;
    for (int i = column; i < kThreads * kVectorElements; i += params.lanes * kVectorElements) total += table[i];
    float* partial = params.args.partial_gradients.template row_start<float>(blockIdx.x);
    partial[column] = is_second ? 0 : total;
    partial[head_dim + column] = is_second ? total : 0;
  }
};

// One block, so that the length can be advanced once every thread has read it.
struct AppendToCacheKernel {
  using Params = AppendToCache;
  static constexpr int kThreads = 1024, kMinBlocks = 1, kSharedBytes = 0;

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    using Bits = std::uint16_t;
    arch::pdl_wait();
    const std::int64_t length = *args.length;
    const bool fits = length >= 0 && length + args.tokens <= args.capacity;
    assert(fits && "warpgemm: the static cache is full");  // as index_copy_ would
    const int vectors = args.head_dim / kVectorElements;
    for (int item = threadIdx.x; fits && item < args.sequences * args.tokens * args.heads * vectors; item += kThreads) {
      const int head = item / vectors % args.heads, token = item / vectors / args.heads;
      const Position from{token / args.tokens, token % args.tokens, item % vectors * kVectorElements};
      const Position to = from.moved(static_cast<int>(length), 0);
      const auto key = Vector<Bits>::load_if(true, address_in<Bits>(args.entries[0], from, head));
      const auto value = Vector<Bits>::load_if(true, address_in<Bits>(args.entries[1], from, head));
      key.store_whole(address_in<Bits>(args.caches[0], to, head));
      value.store_whole(address_in<Bits>(args.caches[1], to, head));
    }
    __syncthreads();
    if (threadIdx.x == 0) *args.length = length + args.tokens;
  }
};

}  // namespace warpgemm::pass
