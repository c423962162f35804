// The op `_packed_moe`: a mixture of experts whose weights are quantized.
#pragma once

#include "ops/experts/gradients.h"
#include "ops/packed/packed_gemm.h"
#include "ops/packed/permute.h"

namespace warpgemm::ops {

// Each layer's experts are stacked in one packed matrix. The first layer's rows are each expert's gate and then its up.
struct PackedMoe {
  static constexpr const char* kSchema =
      "_packed_moe(Tensor x, Tensor expert_index, Tensor expert_weight, Tensor first_values, Tensor first_metadata, "
      "Tensor down_values, Tensor down_metadata, int experts, int scheme, int group, int activation, int arch, "
      "bool batch_invariant=False, Tensor? first_order=None, Tensor? down_order=None) -> Tensor";

  Tensor x, index, weight;
  PackedWeight first, down;
  Tensor first_order, down_order;  // optional, int32 [experts, K]: the input column that each stored one multiplies
  std::int64_t experts = 0;
  Activation activation = Activation::None;
  plan::Request request;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&x, &weight}; }
  [[nodiscard]] c10::SymInt hidden() const { return first.values.sym_size(0) / (2 * experts); }
  [[nodiscard]] c10::SymInt out_features() const { return down.values.sym_size(0) / experts; }

  static PackedMoe decode(const Tensor& x, const Tensor& index, const Tensor& weight, const Tensor& first_values,
                          const Tensor& first_metadata, const Tensor& down_values, const Tensor& down_metadata,
                          std::int64_t experts, std::int64_t scheme, std::int64_t group, std::int64_t activation,
                          std::int64_t arch, bool batch_invariant, const OptionalTensor& first_order,
                          const OptionalTensor& down_order) {
    const std::string_view op = "_packed_moe";
    PackedMoe call{.x = x, .index = index, .weight = weight};
    call.first = PackedWeight::decode(first_values, first_metadata, scheme, group);
    call.down = PackedWeight::decode(down_values, down_metadata, scheme, group);
    call.first_order = first_order.value_or(Tensor());
    call.down_order = down_order.value_or(Tensor());
    call.experts = experts;
    call.activation = decode_activation(activation);
    call.request = decode_request(-1, arch, batch_invariant);
    TORCH_CHECK_VALUE(call.first.scheme != Scheme::Sparse, "warpgemm.", op, ": experts cannot be sparse");
    check_routing(x, index, weight, op);
    check_weight(call.first, x.sym_size(1), x.scalar_type(), x.device(), op);
    TORCH_CHECK_VALUE(experts > 0 && down_values.dim() == 2 && first_values.sym_size(0) % (2 * experts) == 0 &&
                          down_values.sym_size(0) % experts == 0,
                      "warpgemm.", op, ": the weights' rows do not divide among ", experts, " experts");
    check_weight(call.down, call.hidden(), x.scalar_type(), x.device(), op);
    if (first_order) check_alike(*first_order, "first_order", {experts, x.sym_size(1)}, at::kInt, x.device(), op);
    if (down_order) check_alike(*down_order, "down_order", {experts, call.hidden()}, at::kInt, x.device(), op);
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(x, index, weight, first.values, first.metadata, down.values, down.metadata, experts,
                      code_of(first.scheme), first.group, code_of(activation), code_of(request.arch),
                      request.batch_invariant, if_defined(first_order), if_defined(down_order));
  }

  [[nodiscard]] Tensor meta() const { return x.new_empty_symint({x.sym_size(0), out_features()}); }

  [[nodiscard]] Experts unpacked(at::ScalarType dtype) const {
    const auto dense = [&](const PackedWeight& packed, const Tensor& orders, const c10::SymInt& rows,
                           const c10::SymInt& columns) {
      const Tensor stored = dispatch<Unpack>(Unpack{.weight = packed, .columns = columns, .dtype = dtype})
                                .reshape_symint({experts, rows, columns});
      return orders.defined()
                 ? stored.gather(2, orders.argsort(/*stable=*/false, /*dim=*/1).unsqueeze(1).expand_as(stored))
                 : stored;
    };
    return {.x = x,
            .index = index,
            .weight = weight,
            .gate = dense(first, first_order, 2 * hidden(), x.sym_size(1)),
            .down = dense(down, down_order, out_features(), hidden()),
            .activation = activation,
            .request = request};
  }

  [[nodiscard]] Tensor as_input(const Tensor& rows) const {
    return quantizes_input(first.scheme) ? rounded_to(input_format(first), rows) : rows;
  }

  [[nodiscard]] Tensor reference() const {
    const reference::NoAutocast no_autocast;
    const at::ScalarType dtype = x.scalar_type();
    const Experts dense = unpacked(dtype);
    const ReferenceRouting routing(index, experts);
    const auto [gates, ups] = dense.preactivations(routing, routing.sorted(as_input(x).unsqueeze(1)));
    const Tensor hidden_rows = (reference::activate(gates, activation, request.batch_invariant) * ups).to(dtype);
    const Tensor results = grouped_product(as_input(hidden_rows), dense.down, routing.ends(), request);
    return routing.summed(results * routing.sorted(weight.unsqueeze(2)).to(gates.scalar_type()), dtype);
  }

  // Each expert's metadata must begin on a vector, or its rows on a block.
  [[nodiscard]] Tensor cuda() const {
    const std::int64_t columns = hidden().expect_int(), step = first.scheme == Scheme::Float8Block ? first.group : 4;
    const bool is_aligned = 2 * columns % step == 0 && out_features().expect_int() % step == 0;
    const plan::Request any_of_ours{.op_class = OpClass::TensorOp, .arch = request.arch};  // a profile is of dense ones
    if (extent_of(x).rows == 0 || !is_aligned || index.numel() == 0 || x.numel() == 0 || down.values.numel() == 0 ||
        !has_grouped_kernels(x, any_of_ours))
      return reference();
    const Routing routing(index, experts);
    const Tensor both = multiply(routing, {.gate = routing.gather(x)}, first, first_order);
    if (!both.defined()) return reference();
    const Gate hidden_rows{both.narrow(1, 0, columns), both.narrow(1, columns, columns), activation};
    return routing.combine(multiply(routing, hidden_rows, down, down_order), weight);
  }

  // The input is gated if it has an `up`. The result is undefined if no kernel of ours is to multiply this scheme.
  [[nodiscard]] Tensor multiply(const Routing& routing, Gate input, PackedWeight packed, const Tensor& orders) const {
    const bool quantizes = quantizes_input(packed.scheme);
    if (input.up.defined() && (!quantizes || orders.defined())) input = {.gate = input.cuda()};
    if (orders.defined()) input.gate = launch_permutation(routing.gpu(), input.gate, orders, routing.ends());
    const InputFormat format = input_format(packed);
    const auto [a, a_scale] =
        quantizes ? QuantizeRows{input.gate, format, input.up, activation}.cuda() : TensorPair(input.gate, Tensor());

    const std::int64_t columns = packed.values.size(0) / experts;
    Problem problem = routing.product(a, packed.values.unflatten(0, {experts, columns}));
    const Matrix values = problem.b;
    Matrix b_scale = describe_weight(problem, packed);
    problem.b = values;
    problem.metadata.batch_stride = format.in_blocks ? columns / packed.group * problem.metadata.row_stride : columns;
    b_scale.batch_stride = columns * b_scale.column_stride;
    if (format.in_blocks) problem.a_scales = matrix_of(format.by_rows(a_scale));

    const Tensor results = routing.allocate_rows(columns, x.scalar_type());
    const auto launch = [&](auto epilogue) {
      epilogue.output = matrix_of(results);
      return routing.gpu().try_launch(problem, epilogue, data_type(x.scalar_type()), request) ? results : Tensor();
    };
    if (packed.group != 0) return launch(epilogue::Linear<>{});
    return quantizes ? launch(epilogue::RowScaled{{}, matrix_of(a_scale), b_scale})
                     : launch(epilogue::WeightScaled{{}, b_scale});
  }

  [[nodiscard]] Tensor autograd() const;
};

// The gradients are those of the unpacked experts. Backward unpacks them and runs their first layer again, so that
// nothing large is kept.
struct PackedMoeFunction : Function<PackedMoeFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight, const PackedMoe& call) {
    context->save_for_backward({x, call.index, weight, call.first.values, call.first.metadata, call.down.values,
                                call.down.metadata, call.first_order, call.down_order});
    context->saved_data["codes"] = std::vector<std::int64_t>{call.experts,
                                                             code_of(call.first.scheme),
                                                             call.first.group,
                                                             code_of(call.activation),
                                                             code_of(call.request.arch),
                                                             call.request.batch_invariant ? 1 : 0};
    save_presence(call.tensors(), *context);
    return dispatch_below_autograd<PackedMoe>(call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const variable_list saved = context->get_saved_variables();
    const std::vector<std::int64_t> codes = context->saved_data["codes"].toIntVector();
    const Experts experts =
        PackedMoe::decode(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6], codes[0], codes[1],
                          codes[2], codes[3], codes[4], codes[5] != 0, if_defined(saved[7]), if_defined(saved[8]))
            .unpacked(saved[0].scalar_type());
    const Tensor preactivations = std::get<1>(dispatch_below_autograd<Moe>(Moe{experts, /*saves=*/true}));
    const variable_list gradients = gradients_of(*context, experts, grad_outputs[0], preactivations);
    return {gradients[MoeBackward::kX], gradients[MoeBackward::kWeight], Tensor()};
  }
};

inline Tensor PackedMoe::autograd() const {
  if (any_has_tangent(tensors()) || !any_needs_gradient(tensors())) return differentiate_reference(*this);
  return PackedMoeFunction::apply(x, weight, *this);
}

}  // namespace warpgemm::ops
