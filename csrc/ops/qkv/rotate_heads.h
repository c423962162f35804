// The ops `_rotate_heads` and `_rotate_heads_backward`: a Rotation as a pass over queries and keys that are in memory.
#pragma once

#include "ops/common/autograd.h"
#include "ops/common/vectors.h"
#include "ops/qkv/rotation.h"

namespace warpgemm::ops {

using QueriesAndKeys = std::array<Tensor, 2>;  // each [..., heads, head_dim]

// The last of the tokens' dimensions as rows, and the others as the batch. A table of angles may broadcast along
// either.
inline Folding sequences_of(c10::IntArrayRef tokens) { return {tokens, tokens.empty() ? 0 : tokens.size() - 1}; }

// It may replace the tensor by a copy.
inline pass::Heads heads_view(Tensor& heads, const Folding& sequences) {
  if (!heads.defined()) return {};
  heads = with_vector_rows(heads);
  if (heads.dim() > 4 && !sequences.merges(heads.select(-2, 0))) heads = heads.contiguous();
  Tensor first = heads.select(-2, 0);
  return {.first = sequences.view(first), .head_stride = heads.stride(-2)};
}

inline void check_heads(const QueriesAndKeys& heads, const Rotation& rotation, std::string_view op) {
  const auto& [q, k] = heads;
  check_is_real_float(q, "q", op);
  TORCH_CHECK_VALUE(q.dim() >= 2 && k.dim() == q.dim(), "warpgemm.", op,
                    ": q and k must both be [..., heads, head_dim]");
  c10::SymDimVector sizes(q.sym_sizes());
  sizes[sizes.size() - 2] = k.sym_size(-2);
  check_alike(k, "k", sizes, q.scalar_type(), q.device(), op);
  rotation.check(q, q.sym_sizes().slice(0, q.dim() - 2), q.sym_size(-1), op);
}

// One launch of the pass, with the copies that it reads. Forward, `gradients` are absent.
class RotationPass {
 public:
  // It raises if there are more tokens than any product could have made.
  static bool takes(const Gpu& gpu, const QueriesAndKeys& heads, const Rotation& rotation) {
    checked_extent(c10::multiply_integers(heads[0].sizes().slice(0, heads[0].dim() - 2)), "rows");
    const std::int64_t head_dim = heads[0].size(-1);
    return gpu.has_code() && is_16_bit(heads[0].scalar_type()) && heads[0].numel() > 0 && heads[1].numel() > 0 &&
           head_dim % 8 == 0 && head_dim <= pass::RotateHeads::kLargestHead &&
           std::max(heads[0].numel(), heads[1].numel()) / head_dim <= kMaxExtent &&
           (!rotation.cos.defined() || rotation.cos.size(-1) % 16 == 0);
  }

  RotationPass(const Gpu& gpu, QueriesAndKeys inputs, QueriesAndKeys gradients, Rotation rotation)
      : inputs_(std::move(inputs)), gradients_(std::move(gradients)), rotation_(std::move(rotation)) {
    const bool is_backward = gradients_[0].defined();
    const QueriesAndKeys like = is_backward ? gradients_ : inputs_;
    const at::ScalarType dtype = like[0].scalar_type();
    const Folding sequences = sequences_of(like[0].sizes().slice(0, like[0].dim() - 2));
    rotation_.cos = beside(rotation_.cos, dtype);
    rotation_.sin = beside(rotation_.sin, dtype);
    args = {.sequences = sequences.batch(),
            .tokens = sequences.rows(),
            .head_dim = static_cast<int>(like[0].size(-1)),
            .eps = static_cast<float>(rotation_.eps),
            .weight_offset = static_cast<float>(rotation_.weight_offset),
            .cos = sequences.view(rotation_.cos),
            .sin = sequences.view(rotation_.sin),
            .rotated_columns = rotation_.cos.defined() ? static_cast<int>(rotation_.cos.size(-1)) : 0,
            .is_interleaved = rotation_.is_interleaved,
            .is_backward = is_backward};
    // There are no more blocks than run at once, two on each SM.
    constexpr std::int64_t kBlockElements = 8192;
    const std::int64_t all = like[0].numel() + like[1].numel();
    const std::int64_t most = std::int64_t{2} * gpu.machine().device.sm_count;
    const std::int64_t share = std::max(kBlockElements, ceil_div(all, std::max<std::int64_t>(most - 2, 1)));
    for (std::size_t i = 0; i < 2; ++i) {
      outputs.at(i) = gpu.allocate(like.at(i).sizes(), dtype);
      Tensor& weight = rotation_.norm_weights.at(i) = beside(rotation_.norm_weights.at(i), dtype);
      args.parts.at(i) = {.heads = static_cast<int>(like.at(i).size(-2)),
                          .input = heads_view(inputs_.at(i), sequences),
                          .grad_output = heads_view(gradients_.at(i), sequences),
                          .output = heads_view(outputs.at(i), sequences),
                          .norm_weight = row_view(weight),
                          .blocks = static_cast<int>(ceil_div(like.at(i).numel(), share))};
    }
  }

  pass::RotateHeads args;
  QueriesAndKeys outputs;

 private:
  QueriesAndKeys inputs_, gradients_;
  Rotation rotation_;
};

// It returns the gradients of q and k, and with `wants_weights` those of the two norms' weights, as [2, head_dim].
struct RotateHeadsBackward {
  static constexpr const char* kSchema =
      "_rotate_heads_backward(Tensor incoming_q, Tensor incoming_k, Tensor? q, Tensor? k, " WARPGEMM_ROTATION_ARGUMENTS
      ", bool wants_weights) -> (Tensor, Tensor, Tensor)";

  QueriesAndKeys gradients;
  QueriesAndKeys inputs;  // only for the norms
  Rotation rotation;
  bool wants_weights = false;

  [[nodiscard]] std::array<const Tensor*, 8> tensors() const {
    const auto& [of_q, of_k] = gradients;
    const auto& [q, k] = inputs;
    const auto& [q_weight, k_weight] = rotation.norm_weights;
    return {&of_q, &of_k, &q, &k, &q_weight, &k_weight, &rotation.cos, &rotation.sin};
  }

  static RotateHeadsBackward decode(const Tensor& of_q, const Tensor& of_k, const OptionalTensor& q,
                                    const OptionalTensor& k, const OptionalTensor& q_norm_weight,
                                    const OptionalTensor& k_norm_weight, const OptionalTensor& cos,
                                    const OptionalTensor& sin, double eps, double weight_offset, bool is_interleaved,
                                    bool wants_weights) {
    const std::string_view op = "_rotate_heads_backward";
    RotateHeadsBackward call{
        .gradients = {of_q, of_k},
        .rotation = Rotation::decode(q_norm_weight, k_norm_weight, cos, sin, eps, weight_offset, is_interleaved),
        .wants_weights = wants_weights};
    check_heads(call.gradients, call.rotation, op);
    TORCH_CHECK_VALUE(call.rotation.has_norms() || !wants_weights, "warpgemm.", op, ": wants_weights needs the norms");
    if (call.rotation.has_norms()) {
      call.inputs = {q.value_or(Tensor()), k.value_or(Tensor())};
      check_alike(call.inputs[0], "q", of_q, op);
      check_alike(call.inputs[1], "k", of_k, op);
    }
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple_cat(std::tuple(gradients[0], gradients[1], if_defined(inputs[0]), if_defined(inputs[1])),
                          rotation.encode(), std::tuple(wants_weights));
  }

  [[nodiscard]] at::ScalarType weights_dtype() const {
    const auto& [q_weight, k_weight] = rotation.norm_weights;
    return wants_weights ? at::promote_types(q_weight.scalar_type(), k_weight.scalar_type()) : at::kFloat;
  }

  [[nodiscard]] TensorTriple meta() const {
    const auto& [of_q, of_k] = gradients;
    return {of_q.new_empty_symint(of_q.sym_sizes()), of_k.new_empty_symint(of_k.sym_sizes()),
            empty_result(of_q, {c10::SymInt(2), of_q.sym_size(-1)}, weights_dtype(), wants_weights)};
  }

  [[nodiscard]] TensorTriple reference() const {
    const reference::NoAutocast no_autocast;
    const auto of_part = [&](std::size_t i) {
      return rotation.backward(rotation.has_norms() ? widened(inputs.at(i)) : Tensor(), widened(gradients.at(i)), i);
    };
    const auto [of_q, of_q_weight] = of_part(0);
    const auto [of_k, of_k_weight] = of_part(1);
    const at::ScalarType dtype = gradients[0].scalar_type();
    return {
        reference::fresh_copy(of_q, dtype), reference::fresh_copy(of_k, dtype),
        wants_weights ? at::stack({of_q_weight, of_k_weight}).to(weights_dtype()) : of_q.new_empty({0}, at::kFloat)};
  }

  [[nodiscard]] TensorTriple cuda() const {
    const Gpu gpu(gradients[0]);
    if (!RotationPass::takes(gpu, gradients, rotation) || weights_dtype() == at::kDouble) return reference();
    RotationPass pass(gpu, inputs, gradients, rotation);
    const int blocks = pass.args.parts[0].blocks + pass.args.parts[1].blocks;
    Tensor partial = gpu.allocate({blocks, std::int64_t{2} * pass.args.head_dim}, at::kFloat, wants_weights);
    const Tensor of_weights = gpu.allocate({2, pass.args.head_dim}, weights_dtype(), wants_weights);
    if (wants_weights) pass.args.partial_gradients = rows_of(partial).view(partial);
    gpu.launch_pass(pass.args);
    if (wants_weights) add_up_rows(gpu, pass.args.partial_gradients, blocks, of_weights);
    return {pass.outputs[0], pass.outputs[1], of_weights};
  }
};

struct RotateHeads {
  static constexpr const char* kSchema =
      "_rotate_heads(Tensor q, Tensor k, " WARPGEMM_ROTATION_ARGUMENTS ") -> (Tensor, Tensor)";

  QueriesAndKeys inputs;
  Rotation rotation;

  [[nodiscard]] std::array<const Tensor*, 6> tensors() const {
    const auto& [q, k] = inputs;
    const auto& [q_weight, k_weight] = rotation.norm_weights;
    return {&q, &k, &q_weight, &k_weight, &rotation.cos, &rotation.sin};
  }

  static RotateHeads decode(const Tensor& q, const Tensor& k, const OptionalTensor& q_norm_weight,
                            const OptionalTensor& k_norm_weight, const OptionalTensor& cos, const OptionalTensor& sin,
                            double eps, double weight_offset, bool is_interleaved) {
    RotateHeads call{
        .inputs = {q, k},
        .rotation = Rotation::decode(q_norm_weight, k_norm_weight, cos, sin, eps, weight_offset, is_interleaved)};
    check_heads(call.inputs, call.rotation, "_rotate_heads");
    return call;
  }

  [[nodiscard]] auto encode() const { return std::tuple_cat(std::tuple(inputs[0], inputs[1]), rotation.encode()); }

  [[nodiscard]] TensorPair meta() const {
    const auto& [q, k] = inputs;
    return {q.new_empty_symint(q.sym_sizes()), k.new_empty_symint(k.sym_sizes())};
  }

  [[nodiscard]] TensorPair reference() const {
    const reference::NoAutocast no_autocast;
    const auto of_part = [&](std::size_t i) {
      return reference::fresh_copy(rotation.forward(widened(inputs.at(i)), i), inputs.at(i).scalar_type());
    };
    return {of_part(0), of_part(1)};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Gpu gpu(inputs[0]);
    if (!RotationPass::takes(gpu, inputs, rotation)) return reference();
    const RotationPass pass(gpu, inputs, {}, rotation);
    gpu.launch_pass(pass.args);
    return {pass.outputs[0], pass.outputs[1]};
  }

  [[nodiscard]] TensorPair autograd() const;
};

// Learned angles are rare, and get their gradients from the reference.
inline bool learns_angles(const Rotation& rotation) {
  return any_needs_gradient(std::array{&rotation.cos, &rotation.sin});
}

struct RotateFunction : Function<RotateFunction> {
  enum Input : std::uint8_t { kQ, kK, kQWeight, kKWeight, kCos, kSin, kCall, kKnown, kInputs };

  // `known` are the results, if a product's epilogue has made them.
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                               const OptionalTensor& /*q_weight*/, const OptionalTensor& /*k_weight*/,
                               const OptionalTensor& /*cos*/, const OptionalTensor& /*sin*/, const RotateHeads& call,
                               const TensorPair* known) {
    const Rotation& rotation = call.rotation;
    const auto [rotated_q, rotated_k] = known != nullptr ? *known : dispatch_below_autograd<RotateHeads>(call);
    context->save_for_backward({rotation.has_norms() ? q : Tensor(), rotation.has_norms() ? k : Tensor(),
                                rotation.norm_weights[0], rotation.norm_weights[1], rotation.cos, rotation.sin});
    save_presence(call.tensors(), *context);
    context->set_materialize_grads(false);
    context->saved_data["eps"] = rotation.eps;
    context->saved_data["weight_offset"] = rotation.weight_offset;
    context->saved_data["is_interleaved"] = rotation.is_interleaved;
    return {rotated_q, rotated_k};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const auto wanted = [&](Input input) { return is_wanted(*context, input); };
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    variable_list gradients(kInputs);
    const bool has_q = grad_outputs[kQ].defined(), has_k = grad_outputs[kK].defined();
    if (!has_q && !has_k) return gradients;
    // The kernel takes two tensors. If a result went unused, the other stands in, and its second gradient is dropped.
    const Input first = has_q ? kQ : kK, second = has_k ? kK : kQ;
    const auto [of_q, of_k, of_weights] = dispatch<RotateHeadsBackward>(
        RotateHeadsBackward{.gradients = {grad_outputs[first], grad_outputs[second]},
                            .inputs = {saved[first], saved[second]},
                            .rotation = {.norm_weights = {saved[kQWeight + first], saved[kQWeight + second]},
                                         .cos = saved[kCos],
                                         .sin = saved[kSin],
                                         .eps = data["eps"].toDouble(),
                                         .weight_offset = data["weight_offset"].toDouble(),
                                         .is_interleaved = data["is_interleaved"].toBool()},
                            .wants_weights = wanted(kQWeight) || wanted(kKWeight)});
    if (has_q) gradients[kQ] = of_q;
    if (has_k) gradients[kK] = of_k;
    if (has_q && wanted(kQWeight)) gradients[kQWeight] = of_weights[0];
    if (has_k && wanted(kKWeight)) gradients[kKWeight] = of_weights[1];
    return gradients;
  }
};

inline TensorPair record(const RotateHeads& call, const TensorPair* known = nullptr) {
  const Rotation& rotation = call.rotation;
  const variable_list outputs = RotateFunction::apply(
      call.inputs[0], call.inputs[1], if_defined(rotation.norm_weights[0]), if_defined(rotation.norm_weights[1]),
      if_defined(rotation.cos), if_defined(rotation.sin), call, known);
  return {outputs[0], outputs[1]};
}

inline TensorPair RotateHeads::autograd() const {
  const bool records = any_needs_gradient(tensors()) && !any_has_tangent(tensors()) && !learns_angles(rotation);
  return records ? record(*this) : differentiate_reference(*this);
}

}  // namespace warpgemm::ops
