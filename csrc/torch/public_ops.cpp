// `linear` and `gemm`: they accept what F.linear and torch.matmul accept, autocast it, and reduce it to a Call.
#include "public_ops.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/result_type.h>
#include <torch/library.h>

#include "modes.h"
#include "reference.h"

namespace warpgemm::ops {
namespace {

constexpr Names kGemmNames{.op = "gemm"};

// A bias of one element stands for a row of them.
Tensor as_row(const Tensor& bias, const c10::SymInt& columns) {
  const bool single = bias.defined() && bias.dim() <= 1 && TORCH_GUARD_OR_FALSE(bias.sym_numel().sym_eq(1));
  return single ? bias.expand_symint({columns}) : bias;
}

// Gives an addend that broadcasts to the result the dimension that a vector operand has removed from that result.
Tensor with_dimension(const Tensor& addend, std::int64_t dimension) {
  return addend.defined() && addend.dim() >= -dimension - 1 ? addend.unsqueeze(dimension) : addend;
}

// The weight's gradient needs `a` as a matrix. If that takes a copy, make it now, as F.linear does: backward then keeps
// the copy, and the caller may go on to change its own tensor in place.
Tensor as_saved(const Tensor& a, const Tensor& weight) {
  const bool is_saved = a.dim() > 2 && weight.dim() <= 2 && weight.requires_grad() && at::GradMode::is_enabled();
  if (!is_saved || TORCH_GUARD_OR_FALSE(a.sym_is_contiguous())) return a;
  return a.flatten(0, -2).view_symint(a.sym_sizes());
}

// Complex gradients need conjugates, which ATen's own formulas have.
Tensor run(const Call& call) { return call.a.is_complex() ? reference::gemm(call) : dispatch<kGemm>(call); }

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
  const c10::SymInt depth = b.sym_size(b.dim() == 1 ? -1 : -2);
  TORCH_CHECK_VALUE(a.sym_size(-1).sym_eq(depth).expect_true(__FILE__, __LINE__), "warpgemm.gemm: a ", a.sym_sizes(),
                    " has ", a.sym_size(-1), " columns, but b ", b.sym_sizes(), " has ", depth, " rows");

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

  const Tensor y = run(call);
  if (drops_row) return y.squeeze(-2);
  return drops_column ? y.squeeze(-1) : y;
}

void register_public_ops(torch::Library& library) {
  library.impl("linear", TORCH_FN(linear));
  library.impl("gemm", TORCH_FN(gemm));
}

}  // namespace

// Done by the ops themselves, and not by a wrapper on the Autocast keys alone, since torch.func and `explain` reach
// them without passing those keys.
Tensor autocast(const OptionalTensor& tensor) {
  if (!tensor || !tensor->defined()) return {};
  const c10::DeviceType device = tensor->device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) return *tensor;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), *tensor, device);
}

plan::Request request_for(std::optional<std::int64_t> op_class, std::optional<std::int64_t> arch, bool batch_invariant,
                          std::string_view op) {
  plan::Request request = request_under_modes(arch, batch_invariant);
  if (op_class) request.op_class = parse_op_class(*op_class, op);
  TORCH_CHECK_VALUE(request.op_class != OpClass::SparseTensorOp, "warpgemm.", op,
                    ": op_class SparseTensorOp cannot multiply dense operands; use TensorOp");
  return request;
}

Tensor run_linear(const Tensor& x, const Layer& layer, const Epilogue& epilogue) {
  if (!is_dense(x) || !is_dense(layer.weight)) {
    check_aten_may_run(epilogue.request, "for sparse or nested tensors");
    Tensor y = reference::activate(at::linear(x, layer.weight, layer.bias), epilogue.activation);
    if (epilogue.residual) y = y.add(*epilogue.residual);
    return epilogue.out_dtype ? y.to(*epilogue.out_dtype) : y;
  }
  const Tensor y = run(linear_call(x, layer, epilogue));
  return layer.weight.dim() == 1 ? y.squeeze(-1) : y;
}

void add_bias(Call& call, const Tensor& bias, std::int64_t weight_dimensions) {
  const bool is_row = !bias.defined() || bias.dim() < weight_dimensions;
  (is_row ? call.bias : call.c) = is_row ? as_row(bias, call.b.sym_size(0)) : bias;
}

Call linear_call(const Tensor& x, const Layer& layer, const Epilogue& epilogue) {
  Call call =
      unchecked_linear_call(x, {.weight = autocast(layer.weight), .bias = layer.bias, .names = layer.names}, epilogue);
  check(call, layer.names);
  return call;
}

Call unchecked_linear_call(const Tensor& x, const Layer& layer, const Epilogue& epilogue) {
  const auto& [weight, bias, names] = layer;
  check_not_scalar(x, names.a, names.op);
  TORCH_CHECK_VALUE(weight.dim() == 1 || weight.dim() == 2, "warpgemm.", names.op, ": ", names.b, " has shape ",
                    weight.sym_sizes(), ", but must be [out_features, in_features] or [in_features]");

  // The residual is not autocast: it promotes the result, as the sum does in eager PyTorch.
  Call call{.a = as_saved(autocast(x), weight),
            .b = weight.dim() == 1 ? weight.unsqueeze(0) : weight,
            .residual = epilogue.residual.value_or(Tensor()),
            .activation = epilogue.activation,
            .request = epilogue.request};
  at::ScalarType result = result_dtype(call.a.scalar_type());
  const at::ScalarType other = call.residual.defined() ? call.residual.scalar_type() : result;
  if (other != result && is_real_float(other) && is_real_float(result)) {
    result = at::result_type(call.a, call.residual);
    call.residual = call.residual.to(result);
  }
  call.out_dtype = epilogue.out_dtype.value_or(result);

  add_bias(call, autocast(bias), weight.dim());
  if (weight.dim() == 1) {
    call.c = with_dimension(call.c, -1);
    call.residual = with_dimension(call.residual, -1);
  }
  return call;
}

TORCH_LIBRARY_IMPL(warpgemm, CompositeImplicitAutograd, library) { register_public_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, AutocastCPU, library) { register_public_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, AutocastCUDA, library) { register_public_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, FuncTorchDynamicLayerFrontMode, library) { register_public_ops(library); }

}  // namespace warpgemm::ops
