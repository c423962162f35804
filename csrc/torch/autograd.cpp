// The gradients of `_gemm`. They are made of the private ops, so they run on our kernels, can be traced by
// torch.compile, and are differentiable in turn.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <bitset>
#include <vector>

#include "call.h"
#include "reference.h"

namespace warpgemm::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool needs_gradient(const Tensor* tensor) {
  return tensor->defined() && tensor->requires_grad() && at::GradMode::is_enabled();
}

bool has_tangent(const Tensor* tensor) { return tensor->defined() && tensor->_fw_grad(/*level=*/0).defined(); }

// The Function's inputs: those of Call::tensors, in order, and then the Call itself.
enum Input : std::uint8_t { kA, kB, kC, kBias, kResidual, kCall };

// What backward needs besides tensors.
struct Settings {
  c10::Scalar alpha, beta;
  Activation activation;
  at::ScalarType dtype;
  plan::Request request;
  bool b_is_batched, b_is_transposed;
  std::bitset<kCall> present;

  // As plain numbers, which compiled autograd can read.
  static void save(const Call& call, AutogradContext& context) {
    std::bitset<kCall> present;
    for (int input = 0; input < kCall; ++input) present[input] = call.tensors().at(input)->defined();
    const bool transposed = TORCH_GUARD_OR_FALSE(call.b.sym_stride(-2).sym_eq(1));
    context.saved_data["alpha"] = call.alpha;
    context.saved_data["beta"] = call.beta;
    context.saved_data["codes"] = std::vector<std::int64_t>{code_of(call.activation),
                                                            code_of(call.a.scalar_type()),
                                                            code_of(call.request.op_class),
                                                            code_of(call.request.arch),
                                                            call.b.dim(),
                                                            transposed ? 1 : 0,
                                                            static_cast<std::int64_t>(present.to_ulong())};
  }

  static Settings restore(AutogradContext& context) {
    const std::vector<std::int64_t> codes = context.saved_data["codes"].toIntVector();
    return {.alpha = context.saved_data["alpha"].toScalar(),
            .beta = context.saved_data["beta"].toScalar(),
            .activation = static_cast<Activation>(codes[0]),
            .dtype = static_cast<at::ScalarType>(codes[1]),
            .request = decode_request(codes[2], codes[3]),
            .b_is_batched = codes[4] > 2,
            .b_is_transposed = codes[5] != 0,
            .present = static_cast<std::uint64_t>(codes[6])};
  }

  // Autograd numbers only the inputs that are present.
  [[nodiscard]] std::array<bool, kCall> wanted(const AutogradContext& context) const {
    std::array<bool, kCall> result{};
    std::size_t edge = 0;
    for (int input = 0; input < kCall; ++input) {
      result.at(input) = present[input] && context.needs_input_grad(edge++);
    }
    return result;
  }

  // alpha * left @ right.mT
  [[nodiscard]] Tensor product(const Tensor& left, const Tensor& right) const {
    return dispatch_gemm({.a = left, .b = right, .alpha = alpha, .out_dtype = dtype, .request = request});
  }

  // In b's own layout, so that accumulating it needs no copy. A shared b sums over all the rows of a.
  [[nodiscard]] Tensor gradient_of_b(const Tensor& gradient, const Tensor& a) const {
    const auto columns = [&](const Tensor& tensor) {
      return (b_is_batched || tensor.dim() == 2 ? tensor : tensor.unsqueeze(0).flatten(0, -2)).mT();
    };
    return b_is_transposed ? product(columns(a), columns(gradient)).mT() : product(columns(gradient), columns(a));
  }
};

// With an activation, its argument is a second output, and is saved as one. So it has a history, and a second
// derivative flows back through it without saving or recomputing anything more.
struct GemmFunction : torch::autograd::Function<GemmFunction> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): PyTorch's name

  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b, const OptionalTensor& c,
                               const OptionalTensor& bias, const OptionalTensor& /*residual*/, const Call& call) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool reaches_sum =
        a.requires_grad() || b.requires_grad() || (c && c->requires_grad()) || (bias && bias->requires_grad());
    const bool saves = reaches_sum && call.activation != Activation::None;
    const auto [output, preactivation] = saves ? dispatch_gemm_saving(call) : TensorPair(dispatch_gemm(call), Tensor());

    context->set_materialize_grads(false);
    context->save_for_backward({b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor(), preactivation});
    Settings::save(call, *context);
    return saves ? variable_list{output, preactivation} : variable_list{output};
  }

  // The engine sums the gradient of a broadcast input down to its shape, and casts it to its dtype.
  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const Settings settings = Settings::restore(*context);
    const std::array<bool, kCall> wanted = settings.wanted(*context);
    const variable_list saved = context->get_saved_variables();
    const bool multiplies = wanted[kA] || wanted[kB];

    variable_list gradients(kCall + 1);
    if (wanted[kResidual]) gradients[kResidual] = incoming[0];
    if (!multiplies && !wanted[kC] && !wanted[kBias]) return gradients;

    // From the output's gradient to that of the sum, which is the activation's argument.
    BackwardCall step{
        .incoming = incoming[0], .preactivation = saved[2], .activation = settings.activation, .dtype = settings.dtype};
    if (incoming.size() > 1 && incoming[1].defined()) step = joined(step, incoming[1]);
    if (!step.incoming.defined()) return gradients;
    const bool activated = step.activation != Activation::None;
    step.wants_gradient =
        activated ? multiplies || wanted[kC] : multiplies && step.incoming.scalar_type() != step.dtype;
    step.wants_bias_gradient = wanted[kBias];
    Tensor gradient = step.incoming;
    if (step.wants_gradient || step.wants_bias_gradient) {
      const auto [of_sum, of_bias] = dispatch_epilogue_backward(step);
      if (step.wants_gradient) gradient = of_sum;
      if (step.wants_bias_gradient) gradients[kBias] = of_bias;
    }

    if (wanted[kA]) gradients[kA] = settings.product(gradient, saved[1].mT());
    if (wanted[kB]) gradients[kB] = settings.gradient_of_b(gradient, saved[0]);
    if (wanted[kC]) {
      const Tensor& unrounded = activated ? gradient : step.incoming;
      gradients[kC] = is_constant(settings.beta, 1) ? unrounded : unrounded.mul(settings.beta);
    }
    return gradients;
  }

 private:
  // In a double backward the sum has a gradient of its own, beside the one that comes through the activation.
  static BackwardCall joined(BackwardCall step, const Tensor& own) {
    step.wants_gradient = true;
    const Tensor total = step.incoming.defined() ? std::get<0>(dispatch_epilogue_backward(step)).add(own) : own;
    return {.incoming = total, .dtype = step.dtype};
  }
};

Tensor differentiable_gemm(const Call& call) {
  if (std::ranges::any_of(call.tensors(), has_tangent)) return reference::gemm(call);
  if (std::ranges::any_of(call.tensors(), needs_gradient)) {
    return GemmFunction::apply(call.a, call.b, if_defined(call.c), if_defined(call.bias), if_defined(call.residual),
                               call)[0];
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch_gemm(call);
}

// The two ops that the Function is made of need gradients only for higher derivatives. ATen's formulas give those.
template <auto Reference, auto Dispatch, class AnyCall>
TensorPair differentiable_by_aten(const AnyCall& call) {
  if (std::ranges::any_of(call.tensors(), has_tangent) || std::ranges::any_of(call.tensors(), needs_gradient)) {
    return Reference(call);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return Dispatch(call);
}

constexpr auto kGemmSaving = differentiable_by_aten<reference::gemm_saving, dispatch_gemm_saving, Call>;
constexpr auto kEpilogueBackward =
    differentiable_by_aten<reference::epilogue_backward, dispatch_epilogue_backward, BackwardCall>;

}  // namespace

TORCH_LIBRARY_IMPL(warpgemm, Autograd, library) {
  library.impl("_gemm", TORCH_FN(gemm_kernel<differentiable_gemm>));
  library.impl("_gemm_saving", TORCH_FN(gemm_kernel<kGemmSaving>));
  library.impl("_epilogue_backward", TORCH_FN(backward_kernel<kEpilogueBackward>));
}

}  // namespace warpgemm::ops
