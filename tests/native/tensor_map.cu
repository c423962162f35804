// Loads fp32 values, such as scales, by TMA: they must keep every bit, unless rounding to tf32 is asked for.
#include <vector>

#include "require.h"
#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/arch/tma.cuh"

using namespace warpgemm;

constexpr int kCount = 64;

__global__ void copy_through_shared_memory(const __grid_constant__ CUtensorMap map, float* to) {
  __shared__ __align__(128) float values[kCount];
  __shared__ std::uint64_t barrier_storage;
  const arch::Mbarrier barrier{arch::shared_address(&barrier_storage)};
  barrier.init(1);
  arch::fence_for_tma();
  barrier.arrive_expecting(sizeof(values));
  arch::tma_load(arch::shared_address(values), map, {0, 0, 0}, barrier);
  barrier.wait(0);
  for (int i = 0; i < kCount; ++i) to[i] = values[i];
}

int main() {
  std::vector<float> values(kCount), loaded(kCount);
  for (int i = 0; i < kCount; ++i) values[i] = 1 + static_cast<float>(2 * i + 1) / (1 << 23);
  float* data = nullptr;
  require(cudaMalloc(&data, 2 * kCount * sizeof(float)));
  require(cudaMemcpy(data, values.data(), kCount * sizeof(float), cudaMemcpyHostToDevice));
  for (const bool rounds : {false, true}) {
    CUtensorMap map;
    require(arch::encode_tensor_map(map, {.data = data, .column_stride = 1}, {1, 1, kCount},
                                    {.rows = 1, .columns = kCount, .is_swizzled = false, .rounds_to_tf32 = rounds}));
    copy_through_shared_memory<<<1, 1>>>(map, data + kCount);
    require(cudaMemcpy(loaded.data(), data + kCount, kCount * sizeof(float), cudaMemcpyDeviceToHost));
    int changed = 0;
    for (int i = 0; i < kCount; ++i) changed += loaded[i] != values[i] ? 1 : 0;
    std::printf("%s: %d changed. ", rounds ? "rounded" : "exact", changed);
  }
}
