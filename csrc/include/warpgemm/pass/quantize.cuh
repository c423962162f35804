// Quantizes each row to 8 bits with a scale of its own: finds its largest magnitude, then divides and rounds.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>
#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/arguments.h"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// A row has `RowThreads`: a warp, or else the whole block.
template <class Element, int RowThreads>
struct QuantizeKernel {
  using Params = RowQuantization;
  static constexpr int kThreads = RowThreads == kWarpSize ? 256 : RowThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kMinBlocks = 2, kSharedBytes = kWarps * sizeof(unsigned);

  static constexpr int kHeld = 4, kHeldColumns = kHeld * RowThreads * kVectorElements;

  static cudaError_t launch(const RowQuantization& args, const kernel::Queue& queue) {
    return kernel::launch<QuantizeKernel>(args, {ceil_div(args.rows, kThreads / RowThreads)}, queue);
  }

  static WARPGEMM_DEVICE void run(const RowQuantization& args, char* shared) {
    arch::pdl_wait();
    const auto row = static_cast<int>(blockIdx.x * (kThreads / RowThreads) + threadIdx.x / RowThreads);
    if (row >= args.rows) return;

    // The first vectors of an aligned row are loaded all at once, and stay in registers. The rest are read twice.
    const auto place = [&](unsigned i) {
      return Position{0, row, static_cast<int>((i * RowThreads + threadIdx.x % RowThreads) * kVectorElements)};
    };
    const bool holds = Values::is_whole(args.values, {0, row, 0}, args.columns) && args.columns % kVectorElements == 0;
    const auto is_held = [&](int i) { return holds && place(i).column < args.columns; };
    Values held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (is_held(i)) held[i] = Values::load_whole(args.values, place(i));
    }
    const auto each_vector = [&](auto use) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (is_held(i)) use(place(i), held[i]);
      }
#pragma unroll 1
      for (unsigned i = holds ? kHeld : 0; static_cast<unsigned>(place(i).column) < args.columns; ++i)
        use(place(i), Values::load(args.values, place(i), args.columns));
    };

    // Magnitudes are compared by their bits, in which NaN is the largest. So it reaches the scale.
    unsigned largest = 0;
    each_vector([&](Position /*at*/, const Values& values) {
      for (const Element& value : values.elements) largest = max(largest, __float_as_uint(widen(value)) & 0x7fffffff);
    });
    const DataType type = args.quantized.type;
    const float exact =
        __uint_as_float(largest_of_row(largest, reinterpret_cast<unsigned*>(shared))) / largest_value(type);
    const float scale = exact < FLT_MIN ? FLT_MIN : exact;
    if (threadIdx.x % RowThreads == 0) *args.scales.at<float>({0, row, 0}) = scale;

    const float reciprocal = 1 / scale;
    each_vector([&](Position at, const Values& values) {
      float scaled[kVectorElements];
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) scaled[i] = quotient(widen(values.elements[i]), scale, reciprocal);
      rounded(scaled, type).store(args.quantized, at, args.columns);
    });
  }

 private:
  using Values = Vector<Element>;

  // A division's own steps, with one reciprocal for the row, and without the branch for results near fp32's limits.
  static WARPGEMM_DEVICE float quotient(float value, float scale, float reciprocal) {
    const float estimate = value * reciprocal;
    return copysignf(fmaf(fmaf(-estimate, scale, value), reciprocal, estimate), value);
  }

  static WARPGEMM_DEVICE unsigned largest_of_row(unsigned own, unsigned* of_warps) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) own = max(own, __shfl_xor_sync(~0U, own, distance));
    if constexpr (RowThreads > kWarpSize) {
      if (arch::lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = own;
      __syncthreads();
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) own = max(own, of_warps[warp]);
    }
    return own;
  }

  static WARPGEMM_DEVICE Vector<std::int8_t> rounded(const float (&values)[kVectorElements], DataType type) {
    Vector<std::int8_t> bytes;
    const auto to_float8 = [&](__nv_fp8_interpretation_t format) {
#pragma unroll
      for (int i = 0; i < kVectorElements; i += 2) {
        const auto pair = __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, format);
        bytes.elements[i] = static_cast<std::int8_t>(pair);
        bytes.elements[i + 1] = static_cast<std::int8_t>(pair >> 8);
      }
    };
    if (type == DataType::Int8) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) bytes.elements[i] = static_cast<std::int8_t>(__float2int_rn(values[i]));
    } else {
      type == DataType::Float8E4M3 ? to_float8(__NV_E4M3) : to_float8(__NV_E5M2);
    }
    return bytes;
  }
};

}  // namespace warpgemm::pass
