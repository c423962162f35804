// The private ops on CUDA: each describes its problem, allocates its results, and launches.
#include "cuda_ops.h"

#include "block_calls.h"
#include "product.h"
#include "reference.h"
#include "vendor.h"

namespace warpgemm::ops {
namespace {

// ATen is given any copy that folding has made, which it would make again.
TensorPair by_vendor(const Product& product, bool saves) {
  return vendor::gemm(product.call, saves, product.gpu.machine().device.capability);
}

Tensor gemm(const Call& call) {
  if (call.a.is_complex()) return reference::gemm(call);
  Product product(call);
  const Tensor output = product.result(product.gemm.output, call.out_dtype);
  return product.launch() ? output : std::get<0>(by_vendor(product, /*saves=*/false));
}

TensorPair gemm_saving(const Call& call) {
  if (call.a.is_complex()) return reference::gemm_saving(call);
  Product product(call);
  const TensorPair results(product.result(product.gemm.output, call.out_dtype),
                           product.result(product.gemm.preactivation, result_dtype(call.a.scalar_type())));
  return product.launch() ? results : by_vendor(product, /*saves=*/true);
}

Tensor gemm_pair(const PairCall& call) {
  Call second = call.second;
  if (second.out_dtype == at::kDouble) {  // its kernels take one pair
    second.residual = gemm(call.first);
    return gemm(second);
  }
  Product product(call.first);
  const Gemm other = describe(second, product.folding);
  product.gemm.a2 = other.a;
  product.gemm.b2 = other.b;
  const Tensor output = product.result(product.gemm.output, call.first.out_dtype);
  return product.launch() ? output : reference::gemm_pair(call);
}

TensorPair epilogue_backward(const BackwardCall& given) {
  const Gpu gpu(given.incoming);
  if (!gpu.has_code()) return reference::epilogue_backward(given);
  BackwardCall call = given;
  const Extent extent = extent_of(call.incoming);
  const Folding folding = rows_of(call.incoming);
  Tensor gradient = gpu.allocate(call.wants_gradient ? given.incoming.sizes() : c10::IntArrayRef{0}, call.dtype);
  Tensor bias_gradient = gpu.allocate({call.wants_bias_gradient ? extent.columns : 0}, call.dtype);
  gpu.launch(EpilogueGradient{
      .rows = extent.rows,
      .columns = extent.columns,
      .type = data_type(call.dtype),
      .incoming = folding.view(call.incoming),
      .preactivation = call.activation == Activation::None ? Matrix() : folding.view(call.preactivation),
      .gradient = call.wants_gradient ? folding.view(gradient) : Matrix(),
      .bias_gradient = call.wants_bias_gradient ? Folding({}, 0).view(bias_gradient) : Matrix(),
      .activation = call.activation});
  return {gradient, bias_gradient};
}

TensorPair gemm_summing(const Call& call) {
  check_can_sum_rows(call);
  Product product(call);
  const at::ScalarType dtype = call.a.scalar_type();
  if (product.gemm.n == 0 || product.gemm.k != call.a.size(1)) {  // the product does not read a
    const BackwardCall sum{.incoming = call.a.mT(), .dtype = dtype, .wants_bias_gradient = true};
    return {gemm(call), std::get<1>(epilogue_backward(sum))};
  }
  Tensor sums = product.gpu.allocate({product.gemm.m}, dtype);
  product.gemm.row_sums = Folding({}, 0).view(sums).transposed();
  const Tensor output = product.result(product.gemm.output, call.out_dtype);
  return product.launch() ? TensorPair(output, sums) : reference::gemm_summing(product.call);
}

// Two products at the sums' precision, and a pass.
TensorTriple gated_by_pass(const GatedCall& call, const Gpu& gpu) {
  const at::ScalarType dtype = call.gate.out_dtype;
  const auto sums_and_saved = [&](Call layer) {
    layer.activation = Activation::None;
    layer.out_dtype = is_16_bit(dtype) ? at::kFloat : dtype;
    if (call.saves && is_16_bit(dtype)) return gemm_saving(layer);
    const Tensor sums = gemm(layer);
    return TensorPair(sums, call.saves ? sums : gpu.allocate({0}, dtype));
  };
  auto [gate, preactivation] = sums_and_saved(call.gate);
  auto [up, up_preactivation] = sums_and_saved(call.up);
  Tensor output = gpu.allocate(gate.sizes(), dtype);
  const Extent extent = extent_of(output);
  const Folding folding = rows_of(output);
  gpu.launch(Finishing{.gemm = {.m = extent.rows,
                                .n = extent.columns,
                                .output = folding.view(output),
                                .activation = call.gate.activation,
                                .fusion = Fusion::Gated},
                       .sums = folding.view(gate),
                       .up_sums = folding.view(up)});
  return {output, preactivation, up_preactivation};
}

TensorTriple gated(const GatedCall& call) {
  Product product(call.gate);
  Gemm& gemm = product.gemm;
  Call up = call.up;
  up.a = product.call.a;
  const Gemm other = describe(up, product.folding);
  gemm.fusion = Fusion::Gated;
  gemm.b2 = other.b;
  gemm.up_bias = other.bias;
  const at::ScalarType dtype = call.gate.out_dtype;
  if (is_16_bit(dtype)) {
    TensorTriple results(product.result(gemm.output, dtype), product.result(gemm.preactivation, dtype, call.saves),
                         product.result(gemm.up_preactivation, dtype, call.saves));
    if (product.launch()) return results;
  }
  // No kernel has the gate. If none has the bare product either, ATen does it all.
  gemm.fusion = Fusion::Linear;
  gemm.b2 = {};
  const bool multiplies = product.gpu.plan(gemm, call.gate.request).kernel != nullptr;
  return multiplies ? gated_by_pass(call, product.gpu) : reference::gated(call);
}

TensorTriple hidden_backward(const HiddenBackwardCall& given) {
  const Gpu gpu(given.incoming);
  if (!gpu.has_code()) return reference::hidden_backward(given);
  HiddenBackwardCall call = given;
  const Extent extent = extent_of(call.preactivation);
  const bool is_gated = call.up_preactivation.defined();
  const auto result = [&](bool wanted) {
    return gpu.allocate(wanted ? given.preactivation.sizes() : c10::IntArrayRef{0}, call.incoming.scalar_type());
  };
  auto [of_gate, of_up, hidden] = TensorTriple(result(true), result(is_gated), result(call.wants_hidden));
  const auto add_epilogue = [&](Gemm& gemm, const Folding& folding) {
    gemm.fusion = is_gated ? Fusion::GatedDerivative : Fusion::Derivative;
    gemm.activation = call.activation;
    gemm.preactivation = folding.view(call.preactivation);
    gemm.up_preactivation = folding.view(call.up_preactivation);
    gemm.output = folding.view(of_gate);
    if (is_gated) gemm.up_output = folding.view(of_up);
    if (call.wants_hidden) gemm.hidden = folding.view(hidden);
  };

  if (call.b.defined()) {
    Product product(call.product());
    add_epilogue(product.gemm, product.folding);
    if (can_stage_epilogue(product.gemm) && product.launch()) return {of_gate, of_up, hidden};
    call.incoming = gemm(product.call);
  }
  const Folding folding = rows_of(of_gate);
  Finishing pass{.gemm = {.m = extent.rows, .n = extent.columns}, .sums = folding.view(call.incoming)};
  add_epilogue(pass.gemm, folding);
  gpu.launch(pass);
  return {of_gate, of_up, hidden};
}

}  // namespace

plan::Explanation explain_on(const Gemm& gemm, const plan::Request& request, const plan::Machine& machine) {
  const plan::Plan plan = plan::choose(gemm, machine, with_pytorch_settings(request, gemm));
  plan::Explanation explanation = plan::explain(plan, gemm, machine, request);
  TORCH_CHECK_VALUE(plan.outcome != plan::Outcome::Refused, "warpgemm: ", explanation.reason);
  return explanation;
}

plan::Explanation explain_on(Call call, const plan::Machine& machine) {
  Gemm gemm = describe(call, Folding::choose(call));
  gemm.output.type = data_type(call.out_dtype);
  return explain_on(gemm, call.request, machine);
}

plan::Explanation explain_on_cuda(const Call& call) { return explain_on(call, Gpu(call.a).machine()); }

TORCH_LIBRARY_IMPL(warpgemm, CUDA, library) {
  kGemm.implement<gemm>(library);
  kGemmSaving.implement<gemm_saving>(library);
  kGemmSumming.implement<gemm_summing>(library);
  kEpilogueBackward.implement<epilogue_backward>(library);
  kGated.implement<gated>(library);
  kGemmPair.implement<gemm_pair>(library);
  kHiddenBackward.implement<hidden_backward>(library);
}

}  // namespace warpgemm::ops
