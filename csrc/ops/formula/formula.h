// A user's formula on the GPU, for the Python module. The ops, their checks and their autograd are in
// warpgemm/_epilogue.
#pragma once

#include <ATen/core/Tensor.h>
#include <cuda.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "warpgemm/epilogue/formula_operands.h"
#include "warpgemm/kernel/compiled.h"
#include "warpgemm/plan/explain.h"

namespace warpgemm::ops {

// One functor, with its kernels. Its callers hold Python's lock, which guards the kernels that have been loaded.
class CompiledFormula : public kernel::CompiledKernels {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Slots = std::vector<epilogue::Slot>;
  // The machine code of the kernel with a number, for the GPU with an index.
  using Compiler = std::function<std::string(int number, int device)>;

  CompiledFormula(Slots inputs, Slots outputs, bool is_long, Compiler compiler)
      : inputs_(std::move(inputs)), outputs_(std::move(outputs)), is_long_(is_long), compiler_(std::move(compiler)) {}

  // The result, and if it `saves`, the products; or nothing, if no kernel of ours is to multiply.
  std::optional<Tensors> multiply(const at::Tensor& x, const Tensors& weights, const Tensors& tensors, bool saves,
                                  std::int64_t arch, bool batch_invariant);

  // What `multiply` would launch.
  plan::Explanation explain(const at::Tensor& x, const Tensors& weights, const Tensors& tensors, bool saves,
                            std::int64_t arch, bool batch_invariant);

  // The outputs, from inputs of which the first has their whole shape. Those that are sums are fp32, and keep its rank.
  Tensors apply(Tensors inputs, at::ScalarType dtype);

  void launch(const Launch& launch, const kernel::Queue& queue) override;

 private:
  template <int Products, class Use>
  auto with_product(const at::Tensor& x, const Tensors& weights, Tensors tensors, bool saves, plan::Request request,
                    Use use);

  CUfunction load(const Launch& launch, int device);

  Slots inputs_, outputs_;
  bool is_long_;
  Compiler compiler_;
  std::map<std::pair<int, int>, CUfunction> loaded_;  // by number and device. A CUDA graph may hold one for ever
};

}  // namespace warpgemm::ops
