// The ops' schemas, and the private ops on every device but CUDA.
//
// A public op is a composite: it checks its arguments and reduces them to a Call of `_gemm`. Exported programs hold
// these schemas, the private ones too, so an argument is only ever added, last and with a default.
#include <torch/library.h>

#include <string>

#include "call.h"
#include "reference.h"

namespace warpgemm::ops {
namespace {

Tensor meta_gemm(const Call& call) { return call.a.new_empty_symint(call.output_sizes(), call.out_dtype); }

TensorPair meta_gemm_saving(const Call& call) {
  return {meta_gemm(call), call.a.new_empty_symint(call.output_sizes(), result_dtype(call.a.scalar_type()))};
}

TensorPair meta_epilogue_backward(const BackwardCall& call) {
  const auto result = [&](bool wanted, c10::SymIntArrayRef sizes) {
    return wanted ? call.incoming.new_empty_symint(sizes, call.dtype) : call.incoming.new_empty({0}, call.dtype);
  };
  return {result(call.wants_gradient, call.incoming.sym_sizes()),
          result(call.wants_bias_gradient, {call.incoming.sym_size(-1)})};
}

Tensor activate(const Tensor& x, std::string_view activation) {
  return reference::activate(x, parse_activation(activation, "linear"));
}

void register_reference(torch::Library& library) {
  library.impl("_gemm", TORCH_FN(gemm_kernel<reference::gemm>));
  library.impl("_gemm_saving", TORCH_FN(gemm_kernel<reference::gemm_saving>));
  library.impl("_epilogue_backward", TORCH_FN(backward_kernel<reference::epilogue_backward>));
}

}  // namespace

TORCH_LIBRARY(warpgemm, library) {
  library.def(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, *, str? activation=None, "
      "ScalarType? out_dtype=None, int? op_class=None, int? arch=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "gemm(Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, *, Scalar alpha=1, Scalar beta=1, "
      "str? activation=None, ScalarType? out_dtype=None, int? op_class=None, int? arch=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});

  // The kernels take any strides, so a compiler need not copy an operand into the layout that it had when traced.
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  const std::string call =
      "(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? residual, Scalar alpha, Scalar beta, int activation, "
      "int out_dtype, int op_class, int arch)";
  library.def(("_gemm" + call + " -> Tensor").c_str(), tags);
  library.def(("_gemm_saving" + call + " -> (Tensor, Tensor)").c_str(), tags);
  library.def(
      "_epilogue_backward(Tensor incoming, Tensor? preactivation, int activation, int dtype, bool wants_gradient, "
      "bool wants_bias_gradient) -> (Tensor, Tensor)",
      tags);

  // For tensor subclasses, whose product Python leaves to F.linear. It decomposes into ATen's own ops.
  library.def("_activate(Tensor x, str activation) -> Tensor", TORCH_FN(activate));
}

TORCH_LIBRARY_IMPL(warpgemm, CompositeExplicitAutograd, library) { register_reference(library); }

// torch.func cannot transform a C++ autograd Function, so it is given ATen's ops before it sees ours.
TORCH_LIBRARY_IMPL(warpgemm, FuncTorchDynamicLayerFrontMode, library) {
  register_reference(library);
  library.impl("_activate", TORCH_FN(activate));
}

TORCH_LIBRARY_IMPL(warpgemm, Meta, library) {
  library.impl("_gemm", TORCH_FN(gemm_kernel<meta_gemm>));
  library.impl("_gemm_saving", TORCH_FN(gemm_kernel<meta_gemm_saving>));
  library.impl("_epilogue_backward", TORCH_FN(backward_kernel<meta_epilogue_backward>));
}

}  // namespace warpgemm::ops
