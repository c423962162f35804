// Loads and launches the kernels that NVRTC has compiled, through the driver.
#include <c10/cuda/CUDAException.h>

#include "ops/formula/formula.h"
#include "warpgemm/arch/driver.h"

namespace warpgemm::ops {
namespace {

void check_driver(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  WARPGEMM_DRIVER(cuGetErrorString, 12000)(result, &text);
  TORCH_CHECK(false, "warpgemm.epilogue: ", function, " failed: ", text);
}

auto checked(auto* function) {
  TORCH_CHECK(function != nullptr, "warpgemm.epilogue needs a driver for CUDA 12.4 or later");
  return function;
}

#define WARPGEMM_CALL_DRIVER(function, ...) \
  check_driver(checked(WARPGEMM_DRIVER(function, 12040))(__VA_ARGS__), #function)

}  // namespace

CUfunction CompiledFormula::load(const Launch& launch, int device) {
  const std::string code = compiler_(launch.number, device);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  WARPGEMM_CALL_DRIVER(cuModuleLoadData, &module, code.data());
  WARPGEMM_CALL_DRIVER(cuModuleGetFunction, &function, module,
                       launch.number == kPass ? "warpgemm_formula_pass" : "warpgemm_formula_product");
  WARPGEMM_CALL_DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                       launch.shared_bytes);
  std::size_t offset = 0;
  std::size_t bytes = 0;
  WARPGEMM_CALL_DRIVER(cuFuncGetParamInfo, function, 0, &offset, &bytes);
  TORCH_CHECK(bytes == launch.params_bytes,
              "warpgemm.epilogue: the headers do not match the compiled library; rebuild it");
  return function;
}

void CompiledFormula::launch(const Launch& launch, const kernel::Queue& queue) {
  C10_CUDA_CHECK(cudaSetDevice(queue.device));  // which gives the driver a context, in a thread that has none yet
  const std::pair key(launch.number, queue.device);
  auto found = loaded_.find(key);
  if (found == loaded_.end()) found = loaded_.emplace(key, load(launch, queue.device)).first;

  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (launch.grid.cluster_size > 1) {
    attributes.at(count++) = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                              .value = {.clusterDim = {static_cast<unsigned>(launch.grid.cluster_size), 1, 1}}};
  }
  if (queue.starts_early) {
    attributes.at(count++) = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                              .value = {.programmaticStreamSerializationAllowed = 1}};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(launch.grid.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(launch.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
                              .hStream = queue.stream,
                              .attrs = attributes.data(),
                              .numAttrs = count};
  void* params = launch.params;
  WARPGEMM_CALL_DRIVER(cuLaunchKernelEx, &config, found->second, &params, nullptr);
}

#undef WARPGEMM_CALL_DRIVER

}  // namespace warpgemm::ops
