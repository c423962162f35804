// The op `_packed`: a product with a sparse or quantized weight.
#pragma once

#include "ops/linear/gemm.h"
#include "ops/packed/quantize_rows.h"
#include "ops/packed/unpack.h"
#include "warpgemm/epilogue/scaled.h"

namespace warpgemm::ops {

// A Call whose b is a weight's values. If the scheme quantizes its input, `a` either has 8 bits and a scale, or is
// quantized by rows first. With `saves`, the op also returns the activation's argument; else that is empty.
//
// Make none from nested braces: if a later member's value throws, GCC 12 destroys the tensors in them twice.
struct PackedGemm {
  static constexpr const char* kSchema =
      "_packed(Tensor a, Tensor values, Tensor metadata, int scheme, int group, Tensor? a_scale, Tensor? c, "
      "Tensor? bias, Tensor? residual, int activation, int out_dtype, bool saves, int arch, "
      "bool batch_invariant=False) -> (Tensor, Tensor)";
  static constexpr std::array kProducts = {ProductArguments{.a = "a", .b = "values", .bias = "bias"}};

  Call call;
  PackedWeight weight;
  Tensor a_scale;  // float32, as input_format(weight) says
  bool saves = false;

  // The dtype of the bias and of the activation's argument.
  [[nodiscard]] at::ScalarType results() const { return a_scale.defined() ? call.out_dtype : call.a.scalar_type(); }
  [[nodiscard]] std::array<const Tensor*, 7> tensors() const {
    return {&call.a, &call.b, &call.c, &call.bias, &call.residual, &weight.metadata, &a_scale};
  }

  void check_quantized_input(const Names& names) const {
    const Tensor& a = call.a;
    const Scheme scheme = weight.scheme;
    TORCH_CHECK_TYPE(quantizes_input(scheme) && is_8_bit(a.scalar_type()) &&
                         (a.scalar_type() == at::kChar) == (scheme == Scheme::Int8) &&
                         (scheme != Scheme::Float8Block || a.dtype() == weight.values.dtype()),
                     "warpgemm.", names.op, ": ", names.a, " is ", dtype_name(a.scalar_type()), " and weight is ",
                     dtype_name(weight.values.scalar_type()),
                     ", but both must be int8, or else weight float8_e4m3fn and ", names.a, " that or float8_e5m2");
    TORCH_CHECK_TYPE(is_16_bit(results()) || results() == at::kFloat, "warpgemm.", names.op, ": out_dtype is ",
                     dtype_name(results()), ", but must be float16, bfloat16 or float32");
    check_alike(a_scale, "x_scale", input_format(weight).scale_sizes(a), at::kFloat, a.device(), names.op);
  }

  void check(const Names& names) const {
    // Whatever the values, a sum of this many products of int8 fits int32.
    constexpr std::int64_t kLongestIntegerSum = INT32_MAX / (128 * 128);
    const Tensor& a = call.a;
    check_not_scalar(a, names.a, names.op);
    a_scale.defined() ? check_quantized_input(names) : check_is_real_float(a, names.a, names.op);
    check_weight(weight, a.sym_size(-1), a.scalar_type(), a.device(), names.op);
    TORCH_CHECK_VALUE(
        weight.scheme != Scheme::Int8 || a.sym_size(-1).sym_le(kLongestIntegerSum).expect_true(__FILE__, __LINE__),
        "warpgemm.", names.op, ": ", names.a, " has ", a.sym_size(-1), " features, but int8 sums of more than ",
        kLongestIntegerSum, " could overflow");
    check_epilogue(call, results(), names);
  }

  static PackedGemm decode(const Tensor& a, const Tensor& values, const Tensor& metadata, std::int64_t scheme,
                           std::int64_t group, const OptionalTensor& a_scale, const OptionalTensor& c,
                           const OptionalTensor& bias, const OptionalTensor& residual, std::int64_t activation,
                           std::int64_t out_dtype, bool saves, std::int64_t arch, bool batch_invariant) {
    Call call{.a = a,
              .b = values,
              .c = c.value_or(Tensor()),
              .residual = residual.value_or(Tensor()),
              .bias = bias.value_or(Tensor()),
              .activation = decode_activation(activation),
              .out_dtype = decode_dtype(out_dtype),
              .request = decode_request(-1, arch, batch_invariant)};
    PackedGemm packed{.call = std::move(call),
                      .weight = PackedWeight::decode(values, metadata, scheme, group),
                      .a_scale = a_scale.value_or(Tensor()),
                      .saves = saves};
    packed.check({.op = "_packed"});
    return packed;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple_cat(std::tuple(call.a), weight.encode(),
                          std::tuple(if_defined(a_scale), if_defined(call.c), if_defined(call.bias),
                                     if_defined(call.residual), code_of(call.activation), code_of(call.out_dtype),
                                     saves, code_of(call.request.arch), call.request.batch_invariant));
  }

  [[nodiscard]] TensorPair meta() const {
    return {empty_result(call.a, call.output_sizes(), call.out_dtype),
            empty_result(call.a, call.output_sizes(), results(), saves)};
  }

  [[nodiscard]] Tensor unpacked() const {
    return dispatch<Unpack>(Unpack{.weight = weight, .columns = call.a.sym_size(-1), .dtype = results()});
  }

  // The dense products in it go to our own ops.
  [[nodiscard]] TensorPair reference() const {
    const reference::NoAutocast no_autocast;
    const auto unsaved = [&] { return call.a.new_empty({0}, results()); };
    if (weight.group != 0) {
      Call dense = call;
      dense.b = unpacked();
      if (quantizes_input(weight.scheme)) {
        dense.a = a_scale.defined() ? dequantized(call.a, a_scale, input_format(weight), results())
                                    : rounded_to(input_format(weight), call.a);
      }
      dense.a = dense.a.contiguous();  // otherwise ATen may round before it adds the bias
      return saves ? dispatch<GemmSaving>(dense) : TensorPair(dispatch<Gemm>(dense), unsaved());
    }
    Tensor acc = unscaled_product() * weight.metadata;
    for (const Tensor& addend : {call.bias, call.c}) acc = addend.defined() ? acc + addend : acc;
    const Tensor activated = reference::activate(acc, call.activation, call.request.batch_invariant);
    const Tensor output = call.residual.defined() ? activated + call.residual : activated;
    return {reference::rounded(output, call.out_dtype), saves ? reference::fresh_copy(acc, results()) : unsaved()};
  }

  // a @ values.mT in the accumulator's dtype, without the weight's scales.
  [[nodiscard]] Tensor unscaled_product() const {
    // Every 8-bit number is a bf16, and a product of two is exact in fp32.
    const auto times_values = [&](const Tensor& a) {
      Call product{.a = a, .b = call.b, .out_dtype = at::kInt, .request = call.request};
      if (a.scalar_type() != at::kChar) {
        const at::ScalarType exact = is_8_bit(a.scalar_type()) ? at::kBFloat16 : a.scalar_type();
        product.a = a.to(exact);
        product.b = call.b.to(exact);
        product.out_dtype = reference::accumulator_dtype(exact);
      }
      return dispatch<Gemm>(product).to(reference::accumulator_dtype(results()));
    };
    if (!quantizes_input(weight.scheme)) return times_values(call.a);
    if (a_scale.defined()) return times_values(call.a) * a_scale;

    const auto [a, scale] = dispatch<QuantizeRows>(QuantizeRows{.x = call.a.detach(), .format = input_format(weight)});
    const Tensor product = times_values(a) * scale;
    const bool is_differentiated =
        is_under_torch_func() || call.a._fw_grad(/*level=*/0).defined() ||
        (call.a.requires_grad() && !c10::impl::tls_is_dispatch_keyset_excluded(c10::autograd_dispatch_keyset));
    // The second term is zero, and passes the gradient straight through the rounding.
    return is_differentiated ? product + times_values(call.a - call.a.detach()) : product;
  }

  // For other dtypes, and for empty products, the weight is unpacked first.
  [[nodiscard]] bool has_kernels() const {
    const bool is_empty = (call.a.numel() == 0 && call.a.size(-1) > 0) || call.b.size(0) == 0;
    return !is_empty &&
           (is_16_bit(results()) || (results() == at::kFloat && quantizes_input(weight.scheme) && weight.group == 0));
  }

  // A packed product unpacks the weight anew for each tile of rows. With so many, it is faster to do that once, in
  // memory. The weight has the same bits either way, but the order of the sum may differ.
  [[nodiscard]] bool unpacks_first() const {
    constexpr std::int64_t kManyRows = 8192;
    const std::int64_t rows = c10::multiply_integers(leading_sizes(call.a));
    return packed::has_zero_points(packing_of(weight.scheme)) && rows >= kManyRows && rows <= kMaxExtent &&
           !call.request.batch_invariant && !is_forcing_kernel();
  }

  // Quantizes the input if need be, and calls `use` with the Product and its epilogue, which has no outputs yet.
  [[nodiscard]] auto with_product(auto use) const {
    PackedGemm own = *this;
    if (quantizes_input(weight.scheme) && !a_scale.defined())
      std::tie(own.call.a, own.a_scale) = QuantizeRows{.x = call.a, .format = input_format(weight)}.cuda();
    Product product(std::move(own.call));
    product.results = results() == at::kHalf ? DataType::Float16 : DataType::BFloat16;
    const Matrix b_scale = describe_weight(product.problem, own.weight);
    Tensor a_scales;  // which must outlive the launch
    if (weight.scheme == Scheme::Float8Block) {
      a_scales = input_format(weight).by_rows(own.a_scale.contiguous());
      product.problem.a_scales = product.folding.view(a_scales);
    } else if (quantizes_input(weight.scheme)) {
      auto epilogue = linear_epilogue_of<epilogue::RowScaled>(product.call, product.folding);
      a_scales = input_format(weight).by_rows(own.a_scale);
      epilogue.a_scale = product.folding.view(a_scales);
      epilogue.b_scale = b_scale;
      return use(product, epilogue);
    }
    const auto linear = linear_epilogue_of(product.call, product.folding);
    return weight.group == 0 ? use(product, epilogue::WeightScaled{linear, b_scale}) : use(product, linear);
  }

  [[nodiscard]] TensorPair cuda() const {
    if (!has_kernels() || unpacks_first()) return reference();
    return with_product([&](const Product& product, auto epilogue) {
      const TensorPair outputs(product.allocate(epilogue.output, call.out_dtype),
                               product.allocate(epilogue.preactivation, results(), saves));
      return product.launch(epilogue) ? outputs : reference();
    });
  }

  [[nodiscard]] TensorPair autograd() const;  // in gradients.h
};

}  // namespace warpgemm::ops
