// Explains which kernel a call of `linear` would run, without running it.
#include "ops/packed/layer.h"

namespace warpgemm::ops {

namespace {

LayerOptions options_of(const LinearArguments& arguments, const plan::Request& request) {
  return {.residual = arguments.residual,
          .activation = parse_activation(arguments.activation, "linear"),
          .out_dtype = arguments.out_dtype,
          .request = request};
}

plan::Explanation off_the_gpu(const Tensor& x) {
  return {.reason = "ATen runs: the tensors are on device " + x.device().str() + ", not on a GPU"};
}

// Raises if the request is refused.
plan::Explanation explain_product(const plan::Machine& machine, const Call& call, const Problem& problem, auto epilogue,
                                  DataType results) {
  alignas(kVectorBytes) static char unread;  // stands for the output that the op would allocate
  epilogue.output = Matrix{.data = &unread,
                           .type = data_type(call.out_dtype),
                           .batch_stride = std::int64_t{problem.m} * problem.n,
                           .row_stride = problem.n,
                           .column_stride = 1};
  const auto summary = plan::EpilogueSummary::of(epilogue, problem.output_extent(), results);
  const plan::Launches chosen =
      plan::choose_launches(problem, summary, machine, with_pytorch_settings(call.request, problem.a.type));
  plan::Explanation explanation = plan::explain(chosen, problem, summary, machine, call.request);
  TORCH_CHECK_VALUE(chosen.first.outcome != plan::Outcome::Refused, "warpgemm: ", explanation.reason);
  return explanation;
}

plan::Explanation explain_call(const plan::Machine& machine, Call call) {
  const Folding folding = folding_for(call);
  return explain_product(machine, call, problem_of(call, folding), linear_epilogue_of(call, folding),
                         data_type(result_dtype(call.a.scalar_type())));
}

}  // namespace

std::map<std::string, std::vector<ProductArguments>>& products_of_ops() {
  static std::map<std::string, std::vector<ProductArguments>> products;
  return products;
}

plan::Explanation explain(const LinearArguments& arguments, const Tensor& weight,
                          std::optional<std::int64_t> op_class) {
  const Tensor& x = arguments.x;
  if (!is_dense(x) || !is_dense(weight)) return {.reason = "ATen runs: F.linear handles sparse and nested tensors"};
  const Call call = linear_call(x, {.weight = weight, .bias = arguments.bias},
                                options_of(arguments, request_for(op_class, std::nullopt, false, "linear")));
  if (!x.is_cuda()) return off_the_gpu(x);
  if (x.is_complex()) return {.reason = "ATen runs: there is no kernel for complex dtypes"};
  return explain_call(Gpu(x).machine(), call);
}

plan::Explanation explain_on(const plan::Machine& machine, const LinearArguments& arguments, const Tensor& weight,
                             const plan::Request& request) {
  return explain_call(
      machine, linear_call(arguments.x, {.weight = weight, .bias = arguments.bias}, options_of(arguments, request)));
}

plan::Explanation explain_packed(const LinearArguments& arguments, const Tensor& values, const Tensor& metadata,
                                 std::int64_t in_features, std::int64_t scheme, std::int64_t group) {
  const PackedGemm packed =
      packed_call(arguments.x, PackedWeight::of_module(values, metadata, scheme, group), in_features, arguments.bias,
                  options_of(arguments, request_under_modes(std::nullopt, false)));
  if (!arguments.x.is_cuda()) return off_the_gpu(arguments.x);
  const std::string instead = "the weight is unpacked for a dense product, since ";
  if (!packed.has_kernels()) {
    const bool is_empty = arguments.x.numel() == 0 || values.numel() == 0;
    return {.reason = instead +
                      (is_empty ? "this one is empty" : "no kernel multiplies it by " + dtype_name(packed.results()))};
  }
  if (packed.unpacks_first()) {
    Call dense = packed.call;
    dense.b = packed.unpacked();
    plan::Explanation explanation = explain_call(Gpu(dense.a).machine(), dense);
    explanation.reason = instead + "there are so many rows; " + explanation.reason;
    return explanation;
  }
  plan::Explanation explanation = packed.with_product([](const Product& product, const auto& epilogue) {
    return explain_product(product.gpu.machine(), product.call, product.problem, epilogue, product.results);
  });
  if (!explanation.kernel) explanation.reason = instead + explanation.reason.substr(explanation.reason.find(": ") + 2);
  return explanation;
}

}  // namespace warpgemm::ops
