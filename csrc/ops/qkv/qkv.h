// The op `_qkv`: attention's three input layers, and the Rotation of the queries and keys.
#pragma once

#include "ops/linear/gemm_terms.h"
#include "ops/qkv/rotate_heads.h"
#include "warpgemm/epilogue/qkv.h"

namespace warpgemm::ops {

// It returns q, k and v, as [..., heads, head_dim] or, if head_dim is 0, undivided. With `saves`, q and k as they were
// before the rotation follow; otherwise those two results are empty. `narrow @ widening.T` is added to the three
// products side by side: a low-rank adapter.
struct Qkv {
  static constexpr const char* kSchema =
      "_qkv(Tensor x, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor? q_bias, Tensor? k_bias, "
      "Tensor? v_bias, Tensor? narrow, Tensor? widening, " WARPGEMM_ROTATION_ARGUMENTS
      ", int head_dim, bool saves, int arch, bool batch_invariant=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  static constexpr std::array kProducts = {ProductArguments{.a = "x", .b = "q_weight", .bias = "q_bias"},
                                           ProductArguments{.a = "x", .b = "k_weight", .bias = "k_bias"},
                                           ProductArguments{.a = "x", .b = "v_weight", .bias = "v_bias"},
                                           ProductArguments{.a = "narrow", .b = "widening"}};
  using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

  std::array<Call, 3> layers;  // each a, b and bias
  Call adapter;                // a and b, or neither
  Rotation rotation;
  std::int64_t head_dim = 0;
  bool saves = false;

  static std::array<Names, 3> names(std::string_view op) {
    return {{{.op = op, .a = "x", .b = "q_weight", .c = "q_bias", .bias = "q_bias"},
             {.op = op, .a = "x", .b = "k_weight", .c = "k_bias", .bias = "k_bias"},
             {.op = op, .a = "x", .b = "v_weight", .c = "v_bias", .bias = "v_bias"}}};
  }

  [[nodiscard]] std::array<const Tensor*, 13> tensors() const {
    const auto& [q, k, v] = layers;
    const auto& [q_weight, k_weight] = rotation.norm_weights;
    return {&q.a,       &q.b,       &k.b,      &v.b,      &q.bias,       &k.bias,      &v.bias,
            &adapter.a, &adapter.b, &q_weight, &k_weight, &rotation.cos, &rotation.sin};
  }

  // Checks each layer too.
  void check(std::string_view op) {
    TORCH_CHECK_VALUE(head_dim > 0 || (head_dim == 0 && rotation.is_identity()), "warpgemm.", op, ": head_dim ",
                      head_dim == 0 ? "is needed for the norms and the rotation" : "must be positive");
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const Names own = names(op).at(i);
      const Call& layer = layers.at(i) = checked_layer(std::move(layers.at(i)), own);
      TORCH_CHECK_VALUE(head_dim == 0 || layer.b.sym_size(0) % head_dim == 0, "warpgemm.", op, ": ", own.b, " has ",
                        layer.b.sym_size(0), " rows, which head_dim, ", head_dim, ", does not divide");
    }
    const Tensor& x = layers[0].a;
    rotation.check(x, x.sym_sizes().slice(0, x.dim() - 1), head_dim, op);
  }

  static Qkv decode(const Tensor& x, const Tensor& q_weight, const Tensor& k_weight, const Tensor& v_weight,
                    const OptionalTensor& q_bias, const OptionalTensor& k_bias, const OptionalTensor& v_bias,
                    const OptionalTensor& narrow, const OptionalTensor& widening, const OptionalTensor& q_norm_weight,
                    const OptionalTensor& k_norm_weight, const OptionalTensor& cos, const OptionalTensor& sin,
                    double eps, double weight_offset, bool is_interleaved, std::int64_t head_dim, bool saves,
                    std::int64_t arch, bool batch_invariant) {
    const std::string_view op = "_qkv";
    const plan::Request request = decode_request(-1, arch, batch_invariant);
    const auto layer = [&](const Tensor& weight, const OptionalTensor& bias) {
      return Call{.a = x, .b = weight, .bias = bias.value_or(Tensor()), .request = request};
    };
    Qkv call{.layers = {layer(q_weight, q_bias), layer(k_weight, k_bias), layer(v_weight, v_bias)},
             .rotation = Rotation::decode(q_norm_weight, k_norm_weight, cos, sin, eps, weight_offset, is_interleaved),
             .head_dim = head_dim,
             .saves = saves};
    call.check(op);
    TORCH_CHECK_VALUE(narrow.has_value() == widening.has_value(),
                      "warpgemm._qkv: narrow and widening must be given together");
    if (narrow && widening) {
      call.adapter =
          checked_layer({.a = *narrow, .b = *widening, .request = request}, {.op = op, .a = "narrow", .b = "widening"});
      c10::SymDimVector sizes(x.sym_sizes());
      sizes.back() = narrow->sym_size(-1);
      check_alike(*narrow, "narrow", sizes, x.scalar_type(), x.device(), op);
      const c10::SymInt rows = q_weight.sym_size(0) + k_weight.sym_size(0) + v_weight.sym_size(0);
      check_alike(*widening, "widening", {rows, sizes.back()}, x.scalar_type(), x.device(), op);
    }
    return call;
  }

  [[nodiscard]] auto encode() const {
    const auto& [q, k, v] = layers;
    return std::tuple_cat(std::tuple(q.a, q.b, k.b, v.b, if_defined(q.bias), if_defined(k.bias), if_defined(v.bias),
                                     if_defined(adapter.a), if_defined(adapter.b)),
                          rotation.encode(),
                          std::tuple(head_dim, saves, code_of(q.request.arch), q.request.batch_invariant));
  }

  [[nodiscard]] c10::SymDimVector sizes_of(std::size_t layer) const {
    c10::SymDimVector sizes = layers.at(layer).output_sizes();
    if (head_dim == 0) return sizes;
    sizes.back() = sizes.back() / head_dim;
    sizes.emplace_back(head_dim);
    return sizes;
  }

  [[nodiscard]] Results meta() const {
    const auto result = [&](std::size_t i, bool is_wanted) {
      return empty_result(layers[0].a, sizes_of(i), layers[0].out_dtype, is_wanted);
    };
    return {result(0, true), result(1, true), result(2, true), result(0, saves), result(1, saves)};
  }

  [[nodiscard]] Results reference() const { return step_by_step(&GemmTerms::reference, &RotateHeads::reference); }

  [[nodiscard]] Results cuda() const {
    if (epilogue_rotates()) {
      if (std::optional<Results> results = in_one_launch()) return *std::move(results);
    } else if (const std::optional<Results> products =
                   Qkv{.layers = layers, .adapter = adapter, .head_dim = head_dim}.in_one_launch()) {
      return finish({std::get<0>(*products), std::get<1>(*products), std::get<2>(*products)}, &RotateHeads::cuda);
    }
    return step_by_step(&GemmTerms::cuda, &RotateHeads::cuda);
  }

  [[nodiscard]] Results autograd() const;  // in training.h

 private:
  using Rotate = TensorPair (RotateHeads::*)() const;

  [[nodiscard]] Results finish(const std::array<Tensor, 3>& products, Rotate rotate) const {
    const auto& [q, k, v] = products;
    const auto saved = [&](const Tensor& values) { return saves ? values : values.new_empty({0}); };
    const auto [rotated_q, rotated_k] = rotation.is_identity() && !saves
                                            ? TensorPair(q, k)
                                            : (RotateHeads{.inputs = {q, k}, .rotation = rotation}.*rotate)();
    return {rotated_q, rotated_k, v, saved(q), saved(k)};
  }

  [[nodiscard]] Results step_by_step(TensorPair (GemmTerms::*multiply)() const, Rotate rotate) const {
    std::array<Tensor, 3> products;
    c10::SymInt first_row = 0;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      GemmTerms layer{.first = layers.at(i), .rest = {adapter}};
      const c10::SymInt rows = layer.first.b.sym_size(0);
      if (adapter.a.defined()) layer.rest[0].b = adapter.b.narrow_symint(0, first_row, rows);
      products.at(i) = at::_unsafe_view_symint(std::get<0>((layer.*multiply)()), sizes_of(i));
      first_row += rows;
    }
    return finish(products, rotate);
  }

  [[nodiscard]] bool epilogue_rotates() const {
    const at::ScalarType dtype = layers[0].out_dtype;
    const auto has_dtype = [&](const Tensor& tensor) { return !tensor.defined() || tensor.scalar_type() == dtype; };
    const bool turns_halves =
        !rotation.cos.defined() || (rotation.cos.size(-1) == head_dim && !rotation.is_interleaved);
    return rotation.is_identity() || (epilogue::Qkv::takes_heads_of(head_dim) && turns_halves &&
                                      has_dtype(rotation.cos) && std::ranges::all_of(rotation.norm_weights, has_dtype));
  }

  [[nodiscard]] bool can_stack() const {
    // An adapter's rows have no gaps, so then neither may the stack's.
    const std::int64_t step = adapter.a.defined() ? WeightStack::kRowStep : 8;
    const auto fits = [&](const Call& layer) {
      return layer.b.size(0) > 0 && layer.b.size(0) % step == 0 && layer.b.size(0) < kMaxExtent / 4;
    };
    return is_16_bit(layers[0].out_dtype) && layers[0].a.numel() > 0 && std::ranges::all_of(layers, fits);
  }

  // Nothing, if the product is left to ATen or no kernel takes the operands.
  [[nodiscard]] std::optional<Results> in_one_launch() const {
    if (!can_stack()) return std::nullopt;
    Qkv own = *this;  // with any copies
    const Gpu gpu(layers[0].a);
    const Folding rows = rows_of(layers[0].a);
    Problem problem = problem_of(own.layers[0], rows);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      Tensor& weight = own.layers.at(i).b;
      problem.stack.rows.at(i) = static_cast<int>(weight.size(0));
      if (i > 0) problem.stack.below.at(i - 1) = rows_of(weight).view(weight);
    }
    problem.n = problem.stack.total_rows();
    if (adapter.a.defined() && adapter.a.size(-1) > 0) problem.terms[0] = term_of(own.adapter, rows);

    epilogue::Qkv epilogue = own.epilogue_without_outputs();
    const auto allocate = [&](auto& operand, int layer, bool is_wanted) {
      Tensor tensor = gpu.allocate(c10::asIntArrayRefUnchecked(sizes_of(layer)), layers[0].out_dtype, is_wanted);
      operand.first_column = problem.stack.first_row(layer);
      operand.columns = problem.stack.rows.at(layer);
      static_cast<Matrix&>(operand) = {.data = is_wanted ? tensor.data_ptr() : nullptr,
                                       .type = problem.a.type,
                                       .row_stride = operand.columns,
                                       .column_stride = 1};
      return tensor;
    };
    Results results(allocate(epilogue.q, 0, true), allocate(epilogue.k, 1, true), allocate(epilogue.v, 2, true),
                    allocate(epilogue.projected_q, 0, saves), allocate(epilogue.projected_k, 1, saves));
    if (!gpu.try_launch(problem, epilogue, problem.a.type, layers[0].request)) return std::nullopt;
    return results;
  }

  // It may replace the small operands by copies.
  [[nodiscard]] epilogue::Qkv epilogue_without_outputs() {
    const auto vector = [](Tensor& tensor) { return row_view(tensor = with_vector_rows(tensor)); };
    const Folding sequences = sequences_of(leading_sizes(layers[0].a));
    Tensor& cos = rotation.cos = with_vector_rows(rotation.cos);
    Tensor& sin = rotation.sin = with_vector_rows(rotation.sin);
    if (cos.defined() && cos.strides() != sin.strides())
      std::tie(cos, sin) = TensorPair(cos.contiguous(), sin.contiguous());
    return {.biases = {vector(layers[0].bias), vector(layers[1].bias), vector(layers[2].bias)},
            .norm_weights = {vector(rotation.norm_weights[0]), vector(rotation.norm_weights[1])},
            .eps = static_cast<float>(rotation.eps),
            .weight_offset = static_cast<float>(rotation.weight_offset),
            .cos = sequences.view(cos),
            .sin = sequences.view(sin),
            .sequences = sequences.batch(),
            .tokens = sequences.rows(),
            .head_dim = static_cast<int>(head_dim)};
  }
};

}  // namespace warpgemm::ops
