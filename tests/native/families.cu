// Runs the multistage kernels that the compiled architecture has against a reference on the host. Built as PTX for an
// old architecture, it runs that architecture's own code on a new GPU. With -DONE_OF_EACH it holds one kernel a family.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels/linear.cuh"
#include "require.h"
#include "warpgemm/plan/explain.h"

using namespace warpgemm;

namespace {

constexpr int kCapability = std::min({__CUDA_ARCH_LIST__}) / 10;
constexpr int kM = 300, kN = 203, kK = 405, kPitch = 416;  // ragged, with whole tiles and k-tiles too

template <class Use>
void with_type(DataType type, Use use) {
  switch (type) {
    case DataType::Float16: return use(Float16{});
    case DataType::BFloat16: return use(BFloat16{});
    case DataType::Float32: return use(float{});
    case DataType::Float64: return use(double{});
    case DataType::Int8: return use(std::int8_t{});
    default: return use(int{});
  }
}

// Small integers, which every type holds exactly, on the host and on the device.
struct Values {
  std::vector<int> host;
  Matrix device;

  Values(int rows, DataType type)
      : host(rows * kPitch), device{.type = type, .row_stride = kPitch, .column_stride = 1} {
    std::ranges::generate(host, [] { return std::rand() % 3 - 1; });
    with_type(type, [&]<class Stored>(Stored) {
      const std::vector<Stored> stored(host.begin(), host.end());
      require(cudaMalloc(&device.data, stored.size() * sizeof(Stored)));
      require(cudaMemcpy(device.data, stored.data(), stored.size() * sizeof(Stored), cudaMemcpyHostToDevice));
    });
  }

  ~Values() { cudaFree(device.data); }

  void download() {
    with_type(device.type, [&]<class Stored>(Stored) {
      std::vector<Stored> stored(host.size());
      require(cudaMemcpy(stored.data(), device.data, stored.size() * sizeof(Stored), cudaMemcpyDeviceToHost));
      std::ranges::transform(stored, host.begin(), [](Stored value) { return static_cast<int>(value); });
    });
  }
};

struct Checker {
  int runs = 0, failures = 0;

  template <class Kernel>
  void add(const plan::Kernel& kernel) {
    if (static_cast<int>(kernel.arch) > kCapability ||
        Kernel::kSharedBytes > arch::features_of(kCapability).shared_bytes())
      return;
    const bool is_integer = kernel.type == DataType::Int8;
    const DataType result = is_integer ? DataType::Int32 : kernel.type;
    Values a(kM, kernel.type), b(kN, kernel.type), c(kM, result), bias(1, result), output(kM, result);
    std::vector<int> expected = output.host;  // what lies past the last column must stay
    for (int i = 0; i < kM * kN; ++i) {
      const int row = i / kN, column = i % kN;
      int sum = bias.host[column] + 2 * c.host[row * kPitch + column];
      for (int k = 0; k < kK; ++k) sum -= a.host[row * kPitch + k] * b.host[column * kPitch + k];
      expected[row * kPitch + column] = is_integer ? sum : std::max(sum, 0);
    }
    require(Kernel::launch({.m = kM, .n = kN, .k = kK, .a = a.device, .b = b.device},
                           {.bias = bias.device,
                            .c = c.device,
                            .output = output.device,
                            .alpha = -1,
                            .beta = 2,
                            .activation = is_integer ? Activation::None : Activation::Relu},
                           kernel::Queue{}));
    output.download();
    ++runs;
    if (output.host == expected) return;
    ++failures;
    std::printf("wrong: %s\n", kernel_name(kernel).c_str());
  }
};

}  // namespace

int main() {
  using namespace kernels;
  Checker checker;
#ifdef ONE_OF_EACH
  add_multistage<warp::SimtPolicy<float>, Small<2>, Linear>(checker, 1);
  add_multistage<warp::WmmaPolicy<Shape<16, 16, 16>, Float16>, Small<2>, Linear>(checker, 1);
  add_multistage<MmaSync<Float16, 16, kCapability >= 80 ? 16 : 8>, Small<2>, Linear>(checker, 1);
#else
  add_wmma_and_simt(checker);
  add_other_mma_sync(checker);
  add_multistage<MmaSync<Float16, 16, 16>, Large<3>, Linear>(checker, 1);
  add_multistage<MmaSync<BFloat16, 16, 16>, Small<4>, Linear>(checker, 1);
#endif
  std::printf("compute_%d: %d runs, %d wrong\n", kCapability, checker.runs, checker.failures);
  return checker.failures == 0 ? 0 : 1;
}
