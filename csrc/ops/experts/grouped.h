// The ops `_grouped` and `_grouped_outer`: a layer with a weight for each group of rows, and that weight's gradient.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "ops/common/autograd.h"
#include "ops/experts/products.h"
#include "ops/experts/vendor.h"
#include "ops/linear/gradients.h"

namespace warpgemm::ops {

inline void check_offsets(const Tensor& offsets, const Tensor& x, std::string_view op) {
  TORCH_CHECK_VALUE(x.dim() == 2, "warpgemm.", op, ": x has shape ", x.sym_sizes(), ", but must be [rows, features]");
  check_is_real_float(x, "x", op);
  TORCH_CHECK_VALUE(offsets.dim() == 1, "warpgemm.", op, ": offsets has shape ", offsets.sym_sizes(),
                    ", but must be a vector");
  check_alike(offsets, "offsets", offsets.sym_sizes(), at::kInt, x.device(), op);
}

inline bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

// Each group's size, as the kernels read the offsets, and last that of the rest. On a GPU this waits for the stream.
inline std::vector<std::int64_t> group_sizes(const Tensor& offsets, std::int64_t rows) {
  TORCH_CHECK(!offsets.is_cuda() || !is_capturing(),
              "warpgemm: a grouped product can be captured in a CUDA graph only where one kernel multiplies it, "
              "which needs 16-bit floats and Sm80 or later; PyTorch's own also needs bfloat16");
  const Tensor on_host = offsets.cpu();
  std::vector<std::int64_t> sizes;
  std::int64_t begin = 0;
  for (std::int64_t group = 0; group < on_host.size(0); ++group) {
    sizes.push_back(std::clamp(on_host[group].item<std::int64_t>(), begin, rows) - begin);
    begin += sizes.back();
  }
  sizes.push_back(rows - begin);
  return sizes;
}

// With `saves`, it also returns the activation's argument; else that is empty.
struct Grouped {
  static constexpr const char* kSchema =
      "_grouped(Tensor x, Tensor weight, Tensor offsets, Tensor? bias, int activation, bool saves, int arch, "
      "bool batch_invariant=False) -> (Tensor, Tensor)";
  static constexpr std::array kProducts = {ProductArguments{.a = "x", .b = "weight", .bias = "bias"}};

  Tensor x, weight, offsets, bias;  // [rows, K], [groups, N, K], [groups] and optionally [groups, N]
  Activation activation = Activation::None;
  bool saves = false;
  plan::Request request;

  [[nodiscard]] std::array<const Tensor*, 3> tensors() const { return {&x, &weight, &bias}; }

  void check(std::string_view op) const {
    check_offsets(offsets, x, op);
    TORCH_CHECK_VALUE(weight.dim() == 3, "warpgemm.", op, ": weight has shape ", weight.sym_sizes(),
                      ", but must be [groups, out_features, in_features]");
    const c10::SymInt groups = offsets.sym_size(0);
    check_alike(weight, "weight", {groups, weight.sym_size(1), x.sym_size(1)}, x.scalar_type(), x.device(), op);
    if (bias.defined()) check_alike(bias, "bias", {groups, weight.sym_size(1)}, x.scalar_type(), x.device(), op);
  }

  static Grouped decode(const Tensor& x, const Tensor& weight, const Tensor& offsets, const OptionalTensor& bias,
                        std::int64_t activation, bool saves, std::int64_t arch, bool batch_invariant) {
    Grouped call{.x = x,
                 .weight = weight,
                 .offsets = offsets,
                 .bias = bias.value_or(Tensor()),
                 .activation = decode_activation(activation),
                 .saves = saves,
                 .request = decode_request(-1, arch, batch_invariant)};
    call.check("_grouped");
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(x, weight, offsets, if_defined(bias), code_of(activation), saves, code_of(request.arch),
                      request.batch_invariant);
  }

  [[nodiscard]] TensorPair meta() const {
    const c10::SymDimVector sizes{x.sym_size(0), weight.sym_size(1)};
    return {empty_result(x, sizes, x.scalar_type()), empty_result(x, sizes, x.scalar_type(), saves)};
  }

  // One dense product for each group.
  [[nodiscard]] TensorPair reference() const {
    const reference::NoAutocast no_autocast;
    const std::vector<Tensor> rows = x.split_with_sizes(group_sizes(offsets, x.size(0))), weights = weight.unbind();
    std::vector<Tensor> outputs;
    std::vector<Tensor> saved;
    for (std::size_t group = 0; group < weights.size(); ++group) {
      const Call call{.a = rows[group],
                      .b = weights[group],
                      .bias = bias.defined() ? bias[static_cast<std::int64_t>(group)] : Tensor(),
                      .activation = activation,
                      .out_dtype = x.scalar_type(),
                      .request = request};
      const auto [output, preactivation] =
          saves ? dispatch<GemmSaving>(call) : TensorPair(dispatch<Gemm>(call), Tensor());
      outputs.push_back(output);
      saved.push_back(preactivation);
    }
    outputs.push_back(x.new_zeros({rows.back().size(0), weight.size(1)}));
    saved.push_back(outputs.back());
    return {at::cat(outputs), saves ? at::cat(saved) : x.new_empty({0})};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Gpu gpu(x);
    const std::array<std::int64_t, 2> sizes{extent_of(x).rows, weight.size(1)};
    TensorPair results(gpu.allocate(sizes, x.scalar_type()), gpu.allocate(sizes, x.scalar_type(), saves));
    const auto& [output, preactivation] = results;
    if (output.numel() == 0) return results;
    if (offsets.numel() == 0) return reference();
    const Tensor ends = offsets.contiguous();
    Problem problem = grouped_by_rows(x, weight, ends, x.size(0));
    problem.groups.zeroes_rest = true;
    const epilogue::Linear<> epilogue{.bias = row_of_each_group(bias),
                                      .preactivation = saves ? matrix_of(preactivation) : Matrix(),
                                      .output = matrix_of(output),
                                      .activation = activation};
    if (gpu.try_launch(problem, epilogue, problem.a.type, request)) return results;
    const bool is_atens =
        vendor::has_grouped_product(gpu, x, weight.size(0), {weight.size(1), weight.size(2)}, request);
    return is_atens ? by_aten() : reference();
  }

  // An empty group takes no row, so a row's group is the number of those that end at or before it.
  [[nodiscard]] TensorPair by_aten() const {
    const reference::NoAutocast no_autocast;
    const Tensor ends = vendor::rising(offsets, x.size(0));
    const Tensor groups =
        at::searchsorted(ends, at::arange(x.size(0), ends.options()), /*out_int32=*/true, /*right=*/true);
    const Tensor is_rest = (groups == ends.size(0)).unsqueeze(1);
    Tensor sums = vendor::grouped_by_rows(x, weight, ends);
    if (bias.defined()) sums += bias.index_select(0, groups.clamp_max(ends.size(0) - 1));
    sums.masked_fill_(is_rest, 0);
    if (activation == Activation::None) return {sums, saves ? sums.clone() : x.new_empty({0})};
    return {reference::activate(sums, activation).masked_fill_(is_rest, 0), saves ? sums : x.new_empty({0})};
  }

  [[nodiscard]] TensorPair autograd() const;
};

// For each group of rows, `a.T @ b`. An empty group's is zero. A sum over tokens has nothing to keep invariant.
struct GroupedOuter {
  static constexpr const char* kSchema = "_grouped_outer(Tensor a, Tensor b, Tensor offsets, int arch) -> Tensor";

  Tensor a, b, offsets;
  plan::Request request;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&a, &b}; }

  static GroupedOuter decode(const Tensor& a, const Tensor& b, const Tensor& offsets, std::int64_t arch) {
    const std::string_view op = "_grouped_outer";
    check_offsets(offsets, a, op);
    check_not_scalar(b, "b", op);
    check_alike(b, "b", {a.sym_size(0), b.sym_size(-1)}, a.scalar_type(), a.device(), op);
    return {.a = a, .b = b, .offsets = offsets, .request = decode_request(-1, arch, /*batch_invariant=*/false)};
  }

  [[nodiscard]] auto encode() const { return std::tuple(a, b, offsets, code_of(request.arch)); }
  [[nodiscard]] Tensor meta() const { return a.new_empty_symint({offsets.sym_size(0), a.sym_size(1), b.sym_size(1)}); }

  [[nodiscard]] Tensor reference() const {
    const reference::NoAutocast no_autocast;
    if (offsets.numel() == 0) return meta();
    const std::vector<std::int64_t> sizes = group_sizes(offsets, a.size(0));
    const std::vector<Tensor> of_a = a.split_with_sizes(sizes), of_b = b.split_with_sizes(sizes);
    std::vector<Tensor> products;
    for (std::size_t group = 0; group + 1 < sizes.size(); ++group)
      products.push_back(dispatch<Gemm>(
          Call{.a = of_a[group].mT(), .b = of_b[group].mT(), .out_dtype = a.scalar_type(), .request = request}));
    return at::stack(products);
  }

  [[nodiscard]] Tensor cuda() const {
    const Gpu gpu(a);
    Tensor output = meta();
    if (extent_of(a).rows == 0 || output.numel() == 0) return output.zero_();
    const Tensor ends = offsets.contiguous();
    const Problem problem = grouped_along_k(a, b, ends);
    if (gpu.try_launch(problem, epilogue::Linear<>{.output = batch_of(output)}, problem.a.type, request)) return output;
    output.reset();
    const bool is_atens = vendor::has_grouped_product(gpu, a, ends.size(0), {a.size(1), b.size(1)}, request);
    return is_atens ? vendor::grouped_along_k(a, b, vendor::rising(ends, a.size(0))) : reference();
  }
};

// The weight's gradient has the weight's own layout, so that accumulating it needs no copy.
inline Tensor grouped_weight_gradient(const Tensor& gradient, const Tensor& x, const Tensor& offsets,
                                      bool is_transposed, const plan::Request& request) {
  const Tensor product = dispatch<GroupedOuter>(GroupedOuter{
      .a = is_transposed ? x : gradient, .b = is_transposed ? gradient : x, .offsets = offsets, .request = request});
  return is_transposed ? product.mT() : product;
}

inline Tensor grouped_product(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                              const plan::Request& request) {
  return std::get<0>(dispatch<Grouped>(Grouped{.x = x, .weight = weight, .offsets = offsets, .request = request}));
}

struct GroupedFunction : Function<GroupedFunction> {
  enum Input : std::uint8_t { kX, kWeight, kBias, kOffsets, kCall, kInputs };

  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                               const OptionalTensor& /*bias*/, const Tensor& offsets, const Grouped& call) {
    const auto [output, preactivation] = dispatch_below_autograd<Grouped>(call);
    context->save_for_backward({weight.requires_grad() ? x : Tensor(), x.requires_grad() ? weight : Tensor(), offsets,
                                call.saves ? preactivation : Tensor()});
    context->set_materialize_grads(false);
    save_presence(call.tensors(), *context);
    ProductGradients::save({.a = x, .b = weight, .activation = call.activation, .request = call.request}, *context);
    return {output, preactivation};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& offsets = saved[2];
    const ProductGradients layer(*context);
    Tensor gradient = grad_outputs[0];
    if (gradient.defined() && layer.activation() != Activation::None) {
      gradient =
          std::get<0>(dispatch<EpilogueBackward>(EpilogueBackward{.grad_output = gradient,
                                                                  .preactivation = saved[3],
                                                                  .activation = layer.activation(),
                                                                  .dtype = layer.dtype(),
                                                                  .wants_gradient = true,
                                                                  .batch_invariant = layer.request().batch_invariant}));
    }
    if (saved[3].defined() && grad_outputs[1].defined())
      gradient = gradient.defined() ? gradient + grad_outputs[1] : grad_outputs[1];

    variable_list gradients(kInputs);
    if (!gradient.defined()) return gradients;
    if (is_wanted(*context, kX))
      gradients[kX] = grouped_product(gradient, saved[kWeight].mT(), offsets, layer.request());
    if (is_wanted(*context, kWeight)) {
      gradients[kWeight] =
          grouped_weight_gradient(gradient, saved[kX], offsets, layer.b_is_transposed(), layer.request());
    }
    if (is_wanted(*context, kBias)) {
      const Tensor ones = gradient.new_ones_symint({gradient.sym_size(0), 8});  // whose rows are whole vectors
      gradients[kBias] = grouped_weight_gradient(gradient, ones, offsets, false, layer.request()).select(2, 0);
    }
    return gradients;
  }
};

inline TensorPair Grouped::autograd() const {
  if (any_has_tangent(tensors()) || !any_needs_gradient(tensors())) return differentiate_reference(*this);
  Grouped call = *this;
  call.saves = saves || activation != Activation::None;
  const variable_list outputs = GroupedFunction::apply(x, weight, if_defined(bias), offsets, call);
  return {outputs[0], saves ? outputs[1] : x.new_empty({0})};
}

}  // namespace warpgemm::ops
