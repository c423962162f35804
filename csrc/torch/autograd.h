// What the autograd Functions share. Gradients are made of the private ops, so they run on our kernels, can be traced
// by torch.compile, and are differentiable in turn.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <array>
#include <span>

#include "call.h"

namespace warpgemm::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Tensors = std::span<const Tensor* const>;

bool any_needs_gradient(Tensors tensors);
bool any_has_tangent(Tensors tensors);

// Autograd numbers only the inputs that are present. These number them all, in the order of `inputs`.
void save_presence(Tensors inputs, AutogradContext& context);
bool is_wanted(AutogradContext& context, unsigned input);

// A checkpoint stops recomputing as soon as the last tensor has been saved. PyTorch's own products save their operands
// before they run, so the last of them is never recomputed; a Function saves after `forward`. So while hooks watch what
// is saved, a Function that saves only its inputs returns a placeholder, and the product runs afterwards.
bool has_saved_tensor_hooks();
Tensor placeholder_for(const Call& call);
Tensor fill_placeholder(const Tensor& placeholder, c10::function_ref<Tensor()> compute);

// The gradients of a Call's product, given that of its sum.
class ProductGradients {
 public:
  // As plain numbers under `key`, which compiled autograd can read.
  static void save(const Call& call, AutogradContext& context, const std::string& key = "product");
  explicit ProductGradients(AutogradContext& context, const std::string& key = "product");

  [[nodiscard]] Call call_for_a(const Tensor& gradient, const Tensor& b) const;

  // That of b, which needs `a`, and that of the bias; undefined where not wanted.
  [[nodiscard]] TensorPair of_b_and_bias(const Tensor& gradient, const Tensor& a, bool wants_b, bool wants_bias) const;

  [[nodiscard]] Activation activation() const { return activation_; }
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }
  [[nodiscard]] const plan::Request& request() const { return request_; }

 private:
  c10::Scalar alpha_;
  Activation activation_;
  at::ScalarType dtype_;
  plan::Request request_;
  bool b_is_batched_, b_is_transposed_;
};

}  // namespace warpgemm::ops
