// Defines an op for PyTorch's dispatcher.
//
// A public op is a composite function: it checks and autocasts its arguments, and reduces them to calls of private ops.
// A private op is one struct, whose members are its arguments and which has everything that PyTorch needs to know of
// it. Exported programs hold the schemas of both, so an argument is only ever added, last and with a default.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <concepts>
#include <span>
#include <string>
#include <utility>

#include "ops/common/arguments.h"
#include "ops/introspection.h"

namespace warpgemm::ops {

template <class Op>
concept PrivateOp = requires(const Op op) {
  // Its arguments are only tensors and numbers, which every exporter and compiler can carry.
  { Op::kSchema } -> std::convertible_to<const char*>;
  &Op::decode;   // takes the schema's arguments, checks them, and gives the struct
  op.encode();   // gives them back, as a tuple
  op.tensors();  // pointers to those that can have a gradient
  op.meta();     // empty results of the right shapes and dtypes
  op.cuda();     // the results, from our kernels
  // The results in differentiable ATen calls. That serves other devices, torch.func and forward-mode AD. It also gives
  // the gradients, unless the op has a member `autograd`.
  op.reference();
  // If it multiplies matrices, it also has `kProducts`, an array of ProductArguments.
};

using Tensors = std::span<const Tensor* const>;

inline bool any_needs_gradient(Tensors tensors) {
  return at::GradMode::is_enabled() && std::ranges::any_of(tensors, [](const Tensor* tensor) {
           return tensor->defined() && tensor->requires_grad();
         });
}

inline bool any_has_tangent(Tensors tensors) {
  return std::ranges::any_of(
      tensors, [](const Tensor* tensor) { return tensor->defined() && tensor->_fw_grad(/*level=*/0).defined(); });
}

// A result that the caller does not want is an empty tensor, since a schema's results cannot be optional.
inline Tensor empty_result(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype, bool is_wanted = true) {
  return is_wanted ? like.new_empty_symint(sizes, dtype) : like.new_empty({0}, dtype);
}

inline std::string name_in(std::string_view schema) {
  return "warpgemm::" + std::string(schema.substr(0, schema.find('(')));
}

// Turns a member function of an op into a function of the schema's arguments.
template <class Op, class Decode = decltype(&Op::decode)>
struct Unboxed;

template <class Op, class Decoded, class... Arguments>
struct Unboxed<Op, Decoded (*)(Arguments...)> {
  using Signature = decltype(std::declval<Op>().meta())(Arguments...);

  template <auto Function>
  static auto kernel(Arguments... arguments) {
    return std::invoke(Function, Op{Op::decode(std::forward<Arguments>(arguments)...)});
  }
};

// Calls a private op through the dispatcher. `call` is the op, or the base class that holds its arguments.
template <class Op>
auto dispatch(const auto& call) {
  static const auto kHandle = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow(name_in(Op::kSchema).c_str(), "")
                                  .template typed<typename Unboxed<Op>::Signature>();
  return std::apply([](const auto&... arguments) { return kHandle.call(arguments...); }, call.encode());
}

template <class Op>
auto dispatch_below_autograd(const auto& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch<Op>(call);
}

// The default for an op's `autograd`. The ops of a backward pass need gradients only for higher derivatives.
template <class Op>
auto differentiate_reference(const Op& op) {
  return any_has_tangent(op.tensors()) || any_needs_gradient(op.tensors()) ? op.reference()
                                                                           : dispatch_below_autograd<Op>(op);
}

template <PrivateOp Op>
void define_private(torch::Library& library) {
  using c10::DispatchKey;
  const std::string name = name_in(Op::kSchema);
  const auto implement = [&]<auto Function>(DispatchKey key) {
    library.impl(name.c_str(), key, TORCH_FN(Unboxed<Op>::template kernel<Function>));
  };
  // The kernels take any strides, so a compiler need not copy an operand into the layout that it had when traced.
  library.def(Op::kSchema, {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  implement.template operator()<&Op::meta>(DispatchKey::Meta);
  implement.template operator()<&Op::cuda>(DispatchKey::CUDA);
  implement.template operator()<&Op::reference>(DispatchKey::CompositeExplicitAutograd);
  // torch.func cannot transform a C++ autograd Function, so it is given ATen's ops before it sees ours.
  implement.template operator()<&Op::reference>(DispatchKey::FuncTorchDynamicLayerFrontMode);
  if constexpr (requires { &Op::autograd; }) {
    implement.template operator()<&Op::autograd>(DispatchKey::Autograd);
  } else {
    implement.template operator()<differentiate_reference<Op>>(DispatchKey::Autograd);
  }
  if constexpr (requires { Op::kProducts; }) products_of_ops()[name].assign(Op::kProducts.begin(), Op::kProducts.end());
}

template <auto Function>
void define_public(torch::Library& library, const char* schema) {
  using enum c10::DispatchKey;
  library.def(schema, {at::Tag::pt2_compliant_tag});
  for (const c10::DispatchKey key :
       {CompositeImplicitAutograd, AutocastCPU, AutocastCUDA, FuncTorchDynamicLayerFrontMode})
    library.impl(name_in(schema).c_str(), key, TORCH_FN(*Function));
}

}  // namespace warpgemm::ops
