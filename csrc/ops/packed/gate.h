// The op `_gate`: activation(gate) * up, from two results that are already in memory, as those of packed layers are.
#pragma once

#include "ops/common/activation.h"
#include "ops/common/autograd.h"
#include "ops/common/gpu.h"
#include "warpgemm/epilogue/gated.h"

namespace warpgemm::ops {

struct Gate {
  static constexpr const char* kSchema =
      "_gate(Tensor gate, Tensor up, int activation, bool batch_invariant=False) -> Tensor";

  Tensor gate, up;
  Activation activation = Activation::None;
  bool batch_invariant = false;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&gate, &up}; }

  static Gate decode(const Tensor& gate, const Tensor& up, std::int64_t activation, bool batch_invariant) {
    check_not_scalar(gate, "gate", "_gate");
    check_is_real_float(gate, "gate", "_gate");
    check_alike(up, "up", gate, "_gate");
    return {.gate = gate, .up = up, .activation = decode_activation(activation), .batch_invariant = batch_invariant};
  }

  [[nodiscard]] auto encode() const { return std::tuple(gate, up, code_of(activation), batch_invariant); }
  [[nodiscard]] Tensor meta() const { return gate.new_empty_symint(gate.sym_sizes()); }

  [[nodiscard]] Tensor reference() const {
    const reference::NoAutocast no_autocast;
    const Tensor activated = reference::activate(gate.to(reference::fused_dtype(gate)), activation, batch_invariant);
    return reference::rounded(activated * up, gate.scalar_type());
  }

  [[nodiscard]] Tensor cuda() const {
    const Gpu gpu(gate);
    if (!gpu.has_code()) return reference();
    const Extent extent = extent_of(gate);
    const Folding rows = rows_of(gate);
    std::array operands{gate, up, gpu.allocate(gate.sizes(), gate.scalar_type())};
    gpu.launch_pass(
        pass::StoredAccumulator{.extent = extent, .first = rows.view(operands[0]), .second = rows.view(operands[1])},
        epilogue::Gated{.output = rows.view(operands[2]), .activation = activation}, data_type(gate.scalar_type()));
    return operands[2];
  }

  [[nodiscard]] Tensor autograd() const;
};

// It has the kernel's bits with or without a gradient, and keeps only its two inputs.
struct GateFunction : Function<GateFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& gate, const Tensor& up, const Gate& call) {
    context->save_for_backward({gate, up});
    context->saved_data["activation"] = code_of(call.activation);
    context->saved_data["batch_invariant"] = call.batch_invariant;
    return dispatch_below_autograd<Gate>(call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const reference::NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const Tensor &gate = saved[0], &incoming = grad_outputs[0];
    const Activation activation = decode_activation(context->saved_data["activation"].toInt());
    const bool batch_invariant = context->saved_data["batch_invariant"].toBool();
    return {reference::activate_backward(gate, activation, incoming * saved[1], batch_invariant),
            dispatch<Gate>(Gate{gate, incoming, activation, batch_invariant}), Tensor()};
  }
};

inline Tensor Gate::autograd() const {
  if (any_has_tangent(tensors()) || !any_needs_gradient(tensors())) return differentiate_reference(*this);
  return GateFunction::apply(gate, up, *this);
}

}  // namespace warpgemm::ops
