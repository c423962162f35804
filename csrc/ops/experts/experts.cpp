// The public ops `grouped_linear` and `moe`.
#include "ops/experts/packed_moe.h"

namespace warpgemm::ops {
namespace {

Tensor grouped_linear(const Tensor& x, const Tensor& weight, const Tensor& offsets, const OptionalTensor& bias,
                      std::optional<std::string_view> activation, std::optional<std::int64_t> arch,
                      bool batch_invariant) {
  const std::string_view op = "grouped_linear";
  TORCH_CHECK_TYPE(is_dense(x) && is_dense(weight), "warpgemm.", op, ": x and weight must be dense tensors");
  const Grouped call{.x = autocast(x),
                     .weight = autocast(weight),
                     .offsets = offsets,
                     .bias = autocast(bias),
                     .activation = parse_activation(activation, op),
                     .request = request_under_modes(arch, batch_invariant)};
  call.check(op);
  return std::get<0>(dispatch<Grouped>(call));
}

// The parameter that two weights are the halves of, if there is one. Autograd would copy each half's gradient into a
// tensor of zeros and add those, which takes longer than the products that made them. So the gradient goes straight to
// the parameter, unless something watches that of a half. A tracer's tensors are left alone.
Tensor parameter_of_halves(const Tensor& gate, const Tensor& up) {
  const auto is_unwatched_view = [](const Tensor& half) {
    return !half.key_set().has(c10::DispatchKey::Python) && half.is_view() && half.dim() == 3 &&
           half.grad_fn() != nullptr && !half.retains_grad() && half.grad_fn()->tensor_pre_hooks().empty();
  };
  if (!at::GradMode::is_enabled() || is_under_torch_func() || !is_unwatched_view(gate) || !is_unwatched_view(up))
    return {};
  const Tensor& whole = static_cast<const Tensor&>(gate._base());
  const auto is_half = [&](const Tensor& half, std::int64_t first_row) {
    return half._base().is_same(whole) && half.dtype() == whole.dtype() && half.strides() == whole.strides() &&
           whole.sizes() == c10::IntArrayRef{half.size(0), 2 * half.size(1), half.size(2)} &&
           half.storage_offset() == whole.storage_offset() + (first_row * whole.stride(1));
  };
  return whole.is_leaf() && whole.requires_grad() && is_half(gate, 0) && is_half(up, gate.size(1)) ? whole : Tensor();
}

Tensor moe(const Tensor& x, const Tensor& index, const Tensor& weight, const Tensor& gate, const OptionalTensor& up,
           const Tensor& down, std::optional<std::string_view> activation, std::optional<std::int64_t> arch,
           bool batch_invariant) {
  const std::string_view op = "moe";
  TORCH_CHECK_TYPE(is_dense(x) && is_dense(gate) && is_dense(down) && (!up || is_dense(*up)), "warpgemm.", op,
                   ": x and the weights must be dense tensors");
  const Tensor whole = up ? parameter_of_halves(gate, *up) : Tensor();
  const Experts experts{.x = autocast(x),
                        .index = index,
                        .weight = weight,
                        .gate = autocast(whole.defined() ? whole : gate),
                        .up = whole.defined() ? Tensor() : autocast(up),
                        .down = autocast(down),
                        .activation = parse_activation(activation, op),
                        .request = request_under_modes(arch, batch_invariant)};
  experts.check(op);
  return std::get<0>(dispatch<Moe>(Moe{experts}));
}

// What a converted module calls.
Tensor packed_experts(const Tensor& x, const Tensor& index, const Tensor& weight, const Tensor& first_values,
                      const Tensor& first_metadata, const Tensor& down_values, const Tensor& down_metadata,
                      std::int64_t experts, std::int64_t scheme, std::int64_t group,
                      std::optional<std::string_view> activation, std::optional<std::int64_t> arch,
                      bool batch_invariant, const OptionalTensor& first_order, const OptionalTensor& down_order) {
  const plan::Request request = request_under_modes(arch, batch_invariant);
  const PackedWeight first = PackedWeight::of_module(first_values, first_metadata, scheme, group);
  const PackedWeight down = PackedWeight::of_module(down_values, down_metadata, scheme, group);
  return dispatch<PackedMoe>(PackedMoe::decode(autocast(x), index, weight, first.values, first.metadata, down.values,
                                               down.metadata, experts, scheme, group,
                                               code_of(parse_activation(activation, "moe")), code_of(request.arch),
                                               request.batch_invariant, first_order, down_order));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<Grouped>(library);
  define_private<GroupedOuter>(library);
  define_private<Moe>(library);
  define_private<MoeBackward>(library);
  define_private<PackedMoe>(library);
  define_public<packed_experts>(
      library,
      "_packed_experts(Tensor x, Tensor expert_index, Tensor expert_weight, Tensor first_values, "
      "Tensor first_metadata, Tensor down_values, Tensor down_metadata, int experts, int scheme, "
      "int group, str? activation, int? arch=None, bool batch_invariant=False, Tensor? first_order=None, "
      "Tensor? down_order=None) -> Tensor");
  define_public<grouped_linear>(library,
                                "grouped_linear(Tensor x, Tensor weight, Tensor offsets, Tensor? bias=None, *, "
                                "str? activation=None, int? arch=None, bool batch_invariant=False) -> Tensor");
  define_public<moe>(
      library,
      "moe(Tensor x, Tensor expert_index, Tensor expert_weight, Tensor gate_weight, Tensor? up_weight, "
      "Tensor down_weight, *, str? activation=\"silu\", int? arch=None, bool batch_invariant=False) -> Tensor");
}

}  // namespace warpgemm::ops
