// The public ops `linear` and `gemm`, which accept what F.linear and torch.matmul accept.
#include "ops/linear/gemm_terms.h"
#include "ops/linear/layer.h"

namespace warpgemm::ops {

namespace {

constexpr Names kGemmNames{.op = "gemm"};

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
              std::optional<std::string_view> activation, std::optional<at::ScalarType> out_dtype,
              std::optional<std::int64_t> op_class, std::optional<std::int64_t> arch, bool batch_invariant) {
  return run_linear(x, {.weight = weight, .bias = bias},
                    {.residual = residual,
                     .activation = parse_activation(activation, "linear"),
                     .out_dtype = out_dtype,
                     .request = request_for(op_class, arch, batch_invariant, "linear")});
}

// Expands the batch dimensions of a [..., M, K] and b [..., N, K] to their common shape.
void broadcast_batches(Call& call) {
  const auto batch = [](const Tensor& tensor) { return tensor.sym_sizes().slice(0, tensor.dim() - 2); };
  const bool a_is_longer = call.a.dim() >= call.b.dim();
  c10::SymDimVector common(batch(a_is_longer ? call.a : call.b));
  const c10::SymIntArrayRef shorter = batch(a_is_longer ? call.b : call.a);
  for (std::size_t i = 0; i < shorter.size(); ++i) {
    c10::SymInt& size = common[common.size() - shorter.size() + i];
    if (TORCH_GUARD_OR_FALSE(size.sym_eq(1))) size = shorter[i];
    TORCH_CHECK_VALUE(broadcasts(shorter[i], size), "warpgemm.gemm: the batch dimensions of a, ", batch(call.a),
                      ", and of b, ", batch(call.b), ", do not broadcast");
  }
  for (Tensor* operand : {&call.a, &call.b}) {
    c10::SymDimVector sizes = common;
    sizes.append({operand->sym_size(-2), operand->sym_size(-1)});
    *operand = operand->expand_symint(sizes);
  }
}

Tensor gemm(const Tensor& a, const Tensor& b, const OptionalTensor& c, const OptionalTensor& bias,
            const c10::Scalar& alpha, const c10::Scalar& beta, std::optional<std::string_view> activation,
            std::optional<at::ScalarType> out_dtype, std::optional<std::int64_t> op_class,
            std::optional<std::int64_t> arch, bool batch_invariant) {
  check_not_scalar(a, kGemmNames.a, kGemmNames.op);
  check_not_scalar(b, kGemmNames.b, kGemmNames.op);
  TORCH_CHECK_TYPE(is_dense(a) && is_dense(b), "warpgemm.gemm: ", is_dense(a) ? "b" : "a", " must be a dense tensor");
  const c10::SymInt b_rows = b.sym_size(b.dim() == 1 ? -1 : -2);
  TORCH_CHECK_VALUE(a.sym_size(-1).sym_eq(b_rows).expect_true(__FILE__, __LINE__), "warpgemm.gemm: a ", a.sym_sizes(),
                    " has ", a.sym_size(-1), " columns, but b ", b.sym_sizes(), " has ", b_rows, " rows");

  Call call{.a = as_saved(autocast(a), b),
            .b = b.dim() == 1 ? autocast(b).unsqueeze(0) : autocast(b).mT(),
            .c = autocast(c),
            .alpha = alpha,
            .beta = beta,
            .activation = parse_activation(activation, kGemmNames.op),
            .request = request_for(op_class, arch, batch_invariant, kGemmNames.op)};
  call.bias = as_row(autocast(bias), call.b.sym_size(-2));
  call.out_dtype = out_dtype.value_or(result_dtype(call.a.scalar_type()));

  // As in torch.matmul, a vector is a matrix of one row or column that the result does not keep.
  const bool drops_column = b.dim() == 1;
  const bool drops_row = a.dim() == 1 && b.dim() > 2;
  if (drops_column) call.c = with_dimension(call.c, -1);
  if (drops_row) {
    call.a = call.a.unsqueeze(0);
    call.c = with_dimension(call.c, -2);
  }
  if (b.dim() > 2) broadcast_batches(call);
  check(call, kGemmNames);

  const Tensor y = run_call(call);
  if (drops_row) return y.squeeze(-2);
  return drops_column ? y.squeeze(-1) : y;
}

// For an activation whose product is not ours: a tensor subclass's, or a hooked layer's. It decomposes into ATen's ops.
Tensor activate(const Tensor& x, std::string_view activation, bool batch_invariant) {
  if (!x.is_complex()) check_is_real_float(x, "the input of the activation", "linear");
  return reference::activate(x, parse_activation(activation, "linear"),
                             request_under_modes(std::nullopt, batch_invariant).batch_invariant);
}

bool multiplies_layer(const Tensor& x, const Tensor& weight, bool is_forced) {
  const plan::Request request = request_under_modes(std::nullopt, false);
  if (!x.is_cuda() || request.batch_invariant || request.insists() || !is_dense(x) || x.dim() == 0) return true;
  if (request.arch == plan::kAtenProducts) return false;
  const plan::Machine machine = describe_machine(x.device().index());
  if (!plan::loaded_target(machine.device, machine.build)) return is_forced;  // for the warning
  const bool autocasts = at::autocast::is_autocast_enabled(at::kCUDA) && weight.scalar_type() != at::kDouble;
  if (!is_16_bit(autocasts ? at::autocast::get_autocast_dtype(at::kCUDA) : weight.scalar_type()))
    return is_forced && (!weight.is_floating_point() || machine.wins().has(plan::ProductKind::WideTypes));
  return machine.wins().has(plan::ProductKind::Forward, c10::multiply_integers(leading_sizes(x)));
}

}  // namespace

Tensor layer_forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, bool is_forced) {
  static const auto kLinear =
      c10::Dispatcher::singleton().findSchemaOrThrow("warpgemm::linear", "").typed<decltype(linear)>();
  return multiplies_layer(x, weight, is_forced) ? kLinear.call(x, weight, bias, {}, {}, {}, {}, {}, false)
                                                : at::linear(x, weight, bias);
}

TORCH_LIBRARY(warpgemm, library) {
  define_private<Gemm>(library);
  define_private<GemmSaving>(library);
  define_private<GemmSumming>(library);
  define_private<GemmTerms>(library);
  define_private<EpilogueBackward>(library);
  define_public<linear>(library,
                        "linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, *, "
                        "str? activation=None, ScalarType? out_dtype=None, int? op_class=None, int? arch=None, "
                        "bool batch_invariant=False) -> Tensor");
  define_public<gemm>(library,
                      "gemm(Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, *, Scalar alpha=1, Scalar beta=1, "
                      "str? activation=None, ScalarType? out_dtype=None, int? op_class=None, int? arch=None, "
                      "bool batch_invariant=False) -> Tensor");
  define_public<activate>(library, "_activate(Tensor x, str activation, bool batch_invariant=False) -> Tensor");
}

}  // namespace warpgemm::ops
