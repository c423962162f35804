// An epilogue of a user's own, with an input and a row reduction, on both main loops and with no PyTorch:
//
//   nvcc -std=c++20 -gencode=arch=compute_80,code=[sm_80,compute_80] -gencode=arch=compute_90a,code=sm_90a
//        -I"$(python -c 'import warpgemm; print(warpgemm.include_dir())')" own_epilogue.cu
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include <cstdio>
#include <cstdlib>

#include "warpgemm/kernel/gemm.cuh"

using namespace warpgemm;

// Adds a residual, and sums the squares of each row of the result, so that an RMSNorm need not read it for that.
struct AddAndSumSquares : epilogue::Defaults {
  epilogue::TileInput<"residual"> residual;
  epilogue::RowReduction<"squares", epilogue::Sum> squares;
  epilogue::TileOutput<"output"> output;

  using Operands =
      epilogue::OperandList<&AddAndSumSquares::residual, &AddAndSumSquares::squares, &AddAndSumSquares::output>;

  __device__ void apply(auto& tile) const {
    tile.combine(residual, [](float acc, float value) { return acc + value; });
    tile.reduce_rows(squares, [](float value) { return value * value; });
    tile.store(output);
  }
};

// Small integers, so that every result is exact.
thrust::host_vector<Float16> random_values(int count) {
  thrust::host_vector<Float16> values(count);
  for (Float16& value : values) assign(value, static_cast<float>(std::rand() % 5 - 2));
  return values;
}

template <class Element>
Matrix rows_of(thrust::device_vector<Element>& values, int columns) {
  return {
      .data = values.data().get(), .type = ElementTraits<Element>::kType, .row_stride = columns, .column_stride = 1};
}

// Returns whether every result is right.
template <class Kernel>
bool run(const char* name, int m, int n, const kernel::Queue& queue) {
  const int k = 136, runs = (n + epilogue::kReducedColumns - 1) / epilogue::kReducedColumns;
  const thrust::host_vector<Float16> a = random_values(m * k), b = random_values(n * k),
                                     residual = random_values(m * n);
  thrust::device_vector<Float16> gpu_a = a, gpu_b = b, gpu_residual = residual, gpu_output(m * n);
  thrust::device_vector<float> gpu_squares(m * runs);

  const cudaError_t error = Kernel::launch(
      {.m = m, .n = n, .k = k, .a = rows_of(gpu_a, k), .b = rows_of(gpu_b, k)},
      {.residual = rows_of(gpu_residual, n), .squares = rows_of(gpu_squares, runs), .output = rows_of(gpu_output, n)},
      queue);

  const thrust::host_vector<Float16> output = gpu_output;
  const thrust::host_vector<float> squares = gpu_squares;
  int wrong = 0;
  for (int row = 0; row < m; ++row) {
    float difference = 0;  // between the row's sum of squares and the total of its partial sums
    for (int column = 0; column < n; ++column) {
      float value = widen(residual[row * n + column]);
      for (int i = 0; i < k; ++i) value += widen(a[row * k + i]) * widen(b[column * k + i]);
      wrong += widen(output[row * n + column]) != value;
      difference += value * value;
    }
    for (int i = 0; i < runs; ++i) difference -= squares[row * runs + i];
    wrong += difference != 0;
  }
  std::printf("%s, %d x %d: %s, %d wrong\n", name, m, n, cudaGetErrorString(error), wrong);
  return error == cudaSuccess && wrong == 0;
}

int main() {
  cudaDeviceProp gpu;
  if (cudaGetDeviceProperties(&gpu, 0) != cudaSuccess) return std::puts("no GPU was found"), 1;
  const kernel::Queue queue{.device = 0, .sm_count = gpu.multiProcessorCount, .stream = nullptr};
  bool is_right = true;
  for (const int n : {328, 203}) {  // rows that TMA can move, and rows that it cannot
    is_right &= run<kernel::Sm80Gemm<Float16, AddAndSumSquares>>("mma.sync", 300, n, queue);
    if (gpu.major == 9) is_right &= run<kernel::Sm90Gemm<Float16, AddAndSumSquares>>("wgmma", 300, n, queue);
  }
  return is_right ? 0 : 1;
}
