// Public: the multistage kernel with the linear epilogue, for any warp policy and tile. docs/cpp.md describes it.
#pragma once

#include "warpgemm/epilogue/linear.h"
#include "warpgemm/kernel/multistage_kernel.cuh"
#include "warpgemm/warp/mma_sync_tile.cuh"
#include "warpgemm/warp/simt_tile.cuh"
#include "warpgemm/warp/wmma_tile.cuh"

namespace warpgemm {

// For each matrix of a batch: output = activation(alpha * a b^T + beta * c + bias) + residual.
// Results have the operands' type, except that int8 gives int32 and has no activation.
struct Gemm {
  int batch = 1, m = 0, n = 0, k = 0;
  Matrix a, b;           // m x k and n x k, of one type
  Matrix c, residual;    // optional; m x n results, or fp32 beside 16-bit operands
  Matrix bias;           // optional; one row of results
  Matrix output;         // m x n results, or fp32 beside 16-bit operands
  Matrix preactivation;  // optional; m x n results: receives the activation's argument
  Scale alpha, beta;
  Activation activation = Activation::None;
};

namespace kernel {

// `Activations` is epilogue::BuiltIn, or epilogue::Always with a functor of the user's own.
template <class Config, class Policy, Major MajorA, Major MajorB, class Activations = epilogue::BuiltIn>
struct MultistageGemm {
  static cudaError_t launch(const Gemm& gemm, const Queue& queue, Activations activations = {}) {
    return SingleTileMultistageKernel<Config, Policy, MajorA, MajorB, epilogue::Linear<Activations>>::launch(
        {.batch = gemm.batch, .m = gemm.m, .n = gemm.n, .k = gemm.k, .a = gemm.a, .b = gemm.b},
        {.bias = gemm.bias,
         .c = gemm.c,
         .preactivation = gemm.preactivation,
         .residual = gemm.residual,
         .output = gemm.output,
         .alpha = gemm.alpha,
         .beta = gemm.beta,
         .activation = gemm.activation,
         .activations = activations},
        queue);
  }
};

}  // namespace kernel
}  // namespace warpgemm
