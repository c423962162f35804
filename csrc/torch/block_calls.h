// The products that a feed-forward block needs beyond a Call, and their private ops.
#pragma once

#include "call.h"

namespace warpgemm::ops {

using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;

// The product of two layers on one input. With `saves`, the op also returns each layer's pre-activation; else those
// two are empty.
struct GatedCall {
  Call gate, up;  // each a, b and bias; the gate has the activation
  bool saves = false;

  [[nodiscard]] std::array<const Tensor*, 5> tensors() const { return {&gate.a, &gate.b, &gate.bias, &up.b, &up.bias}; }

  static GatedCall decode(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                          const OptionalTensor& gate_bias, const OptionalTensor& up_bias, std::int64_t activation,
                          bool saves, std::int64_t arch, bool batch_invariant);
  [[nodiscard]] auto encode() const {
    return std::tuple(gate.a, gate.b, up.b, if_defined(gate.bias), if_defined(up.bias), code_of(gate.activation), saves,
                      code_of(gate.request.arch), gate.request.batch_invariant);
  }
};

// The sum of two products of the same sizes: the gradient of a gated layer's input.
struct PairCall {
  Call first, second;  // each a and b; the first may have a residual

  [[nodiscard]] std::array<const Tensor*, 5> tensors() const {
    return {&first.a, &first.b, &second.a, &second.b, &first.residual};
  }

  static PairCall decode(const Tensor& a, const Tensor& b, const Tensor& a2, const Tensor& b2,
                         const OptionalTensor& residual, std::int64_t arch, bool batch_invariant);
  [[nodiscard]] auto encode() const {
    return std::tuple(first.a, first.b, second.a, second.b, if_defined(first.residual), code_of(first.request.arch),
                      first.request.batch_invariant);
  }
};

// The way back through a hidden layer, activation(preactivation) * up_preactivation. Its own gradient is
// incoming @ b.mT, or without b, `incoming` itself. The op returns the gradients of both pre-activations, and the
// hidden layer computed anew; one that is absent or not wanted is empty.
struct HiddenBackwardCall {
  Tensor incoming, b;
  Tensor preactivation, up_preactivation;  // the second is absent without a gate
  Activation activation = Activation::None;
  bool wants_hidden = false;
  plan::Request request;

  [[nodiscard]] Call product() const {
    return {.a = incoming, .b = b, .out_dtype = incoming.scalar_type(), .request = request};
  }
  [[nodiscard]] std::array<const Tensor*, 4> tensors() const {
    return {&incoming, &b, &preactivation, &up_preactivation};
  }

  static HiddenBackwardCall decode(const Tensor& incoming, const OptionalTensor& b, const Tensor& preactivation,
                                   const OptionalTensor& up_preactivation, std::int64_t activation, bool wants_hidden,
                                   std::int64_t arch, bool batch_invariant);
  [[nodiscard]] auto encode() const {
    return std::tuple(incoming, if_defined(b), preactivation, if_defined(up_preactivation), code_of(activation),
                      wants_hidden, code_of(request.arch), request.batch_invariant);
  }
};

inline constexpr PrivateOp<TensorTriple, GatedCall> kGated("warpgemm::_gated");
inline constexpr PrivateOp<Tensor, PairCall> kGemmPair("warpgemm::_gemm_pair");
inline constexpr PrivateOp<TensorTriple, HiddenBackwardCall> kHiddenBackward("warpgemm::_hidden_backward");

}  // namespace warpgemm::ops
