// The ops on packed weights in plain ATen calls, but for their dense products, which go to our own ops.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cfloat>

#include "folding.h"
#include "reference.h"

namespace warpgemm::ops::reference {
namespace {

// For each of a row's `count` kept values, its column.
Tensor kept_columns(const Tensor& metadata, const c10::SymInt& rows, const c10::SymInt& count) {
  const Tensor shifts = at::arange(0, 8, 2, metadata.options());
  const Tensor bytes = metadata.narrow_symint(1, 0, rows).transpose(0, 1);
  const Tensor places = bytes.unsqueeze(-1).bitwise_right_shift(shifts).bitwise_and(3).flatten(1);
  return places.narrow_symint(1, 0, count) + at::arange(count, metadata.options().dtype(at::kLong)).bitwise_and(-2) * 2;
}

Tensor spread(const PackedWeight& weight) {
  const c10::SymInt rows = weight.values.sym_size(0);
  const c10::SymInt count = weight.values.sym_size(1);
  return weight.values.new_zeros_symint({rows, count * 2})
      .scatter(1, kept_columns(weight.metadata, rows, count), weight.values);
}

Tensor of_nibbles(const UnpackCall& call) {
  const Tensor& bytes = call.weight.values;
  const c10::SymInt rows = bytes.sym_size(0);
  const Tensor nibbles = at::stack({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, -1);
  const Tensor numbers = nibbles.reshape_symint({rows, bytes.sym_size(1) / 16, 8, 4}).mT().flatten(1);
  const auto of_columns = [&](const Tensor& of_groups) {
    return of_groups.narrow_symint(1, 0, rows)
        .t()
        .repeat_interleave(call.weight.group, 1)
        .narrow_symint(1, 0, numbers.sym_size(1));
  };
  const Tensor zero_points = call.weight.metadata.bitwise_and(packed::kZeroPointMask);
  const Tensor scales = (call.weight.metadata - zero_points).view(at::kFloat);
  return (numbers.to(call.dtype) - of_columns(zero_points.to(call.dtype))) * of_columns(scales.to(call.dtype));
}

// Unscaled, in `dtype`. Every 8-bit number is a bf16, and a product of two is exact in fp32.
Tensor narrow_sums(const Tensor& a, const Tensor& b, at::ScalarType dtype, const plan::Request& request) {
  Call product{.a = a, .b = b, .out_dtype = at::kInt, .request = request};
  if (a.scalar_type() != at::kChar) {
    const at::ScalarType exact = is_8_bit(a.scalar_type()) ? at::kBFloat16 : a.scalar_type();
    product = {
        .a = a.to(exact), .b = b.to(exact), .out_dtype = is_16_bit(exact) ? at::kFloat : exact, .request = request};
  }
  return dispatch<kGemm>(product).to(dtype);
}

// Those of a weight with a scale for each row.
Tensor scaled_sums(const PackedCall& packed, at::ScalarType dtype) {
  const auto& [call, weight, a_scale, saves] = packed;
  if (!quantizes_input(weight.scheme)) return narrow_sums(call.a, call.b, dtype, call.request) * weight.metadata;
  if (a_scale.defined()) return narrow_sums(call.a, call.b, dtype, call.request) * a_scale * weight.metadata;

  const auto [a, scale] = dispatch<kQuantizeRows>(QuantizeCall{.x = call.a.detach(), .dtype = call.b.scalar_type()});
  Tensor sums = narrow_sums(a, call.b, dtype, call.request) * scale;
  if (is_under_torch_func() || call.a._fw_grad(/*level=*/0).defined() ||
      (call.a.requires_grad() && !c10::impl::tls_is_dispatch_keyset_excluded(
                                     c10::autograd_dispatch_keyset))) {  // the gradient passes the rounding by
    sums = sums + narrow_sums(call.a - call.a.detach(), call.b, dtype, call.request);
  }
  return sums * weight.metadata;
}

}  // namespace

Tensor unpack(const UnpackCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const PackedWeight& weight = call.weight;
  if (weight.group == 0) {
    const at::ScalarType wide = call.dtype == at::kDouble ? at::kDouble : at::kFloat;
    return (weight.values.to(wide) * weight.metadata.unsqueeze(1)).to(call.dtype).contiguous();
  }
  const Tensor padded = weight.scheme == Scheme::Sparse ? spread(weight) : of_nibbles(call);
  return padded.narrow_symint(1, 0, call.columns).clone(at::MemoryFormat::Contiguous);
}

Tensor keep(const KeepCall& call) {
  const c10::SymDimVector sizes = call.value_sizes();
  const Tensor padded = at::constant_pad_nd_symint(call.dense, {0, sizes[1] * 2 - call.dense.sym_size(1)});
  return padded.gather(1, kept_columns(call.metadata, sizes[0], sizes[1])).contiguous();
}

// It divides by tensors: on a GPU, ATen would multiply by a number's reciprocal.
TensorPair quantize_rows(const QuantizeCall& call) {
  const Tensor x = call.x.to(at::kFloat);
  const Tensor largest =
      x.sym_size(-1) == 0 ? x.new_zeros_symint(call.scale_sizes()) : x.abs().amax(-1, /*keepdim=*/true);
  const Tensor top = x.new_full({}, largest_value(data_type(call.dtype)));
  const Tensor scales = (largest / top).clamp_min(FLT_MIN);
  const Tensor scaled = x / scales;
  return {(call.dtype == at::kChar ? scaled.round().nan_to_num(0) : scaled).to(call.dtype).contiguous(),
          scales.contiguous()};
}

TensorPair packed_product(const PackedCall& packed) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Call call = packed.call;
  const at::ScalarType results = packed.results();
  const auto unsaved = [&] { return call.a.new_empty({0}, results); };
  if (packed.weight.group != 0) {
    call.b = dispatch<kUnpack>(UnpackCall{.weight = packed.weight, .columns = call.a.sym_size(-1), .dtype = results});
    call.a = call.a.contiguous();  // else ATen may round before it adds the bias
    return packed.saves ? dispatch<kGemmSaving>(call) : TensorPair(dispatch<kGemm>(call), unsaved());
  }
  Tensor sums = scaled_sums(packed, results == at::kDouble ? at::kDouble : at::kFloat);
  for (const Tensor& addend : {call.bias, call.c}) sums = addend.defined() ? sums + addend : sums;
  const Tensor activated = activate(sums, call.activation, call.request.batch_invariant);
  const Tensor output = call.residual.defined() ? activated + call.residual : activated;
  return {output.to(call.out_dtype).contiguous(),
          packed.saves ? sums.to(results, /*non_blocking=*/false, /*copy=*/true).contiguous() : unsaved()};
}

}  // namespace warpgemm::ops::reference
