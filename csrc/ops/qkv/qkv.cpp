// The public op `qkv_linear`.
#include "ops/linear/layer.h"
#include "ops/qkv/cache.h"
#include "ops/qkv/training.h"

namespace warpgemm::ops {

namespace {

TensorTriple qkv_linear(const Tensor& x, const Tensor& q_weight, const Tensor& k_weight, const Tensor& v_weight,
                        const OptionalTensor& q_bias, const OptionalTensor& k_bias, const OptionalTensor& v_bias,
                        const OptionalTensor& q_norm_weight, const OptionalTensor& k_norm_weight,
                        const OptionalTensor& cos, const OptionalTensor& sin, std::optional<std::int64_t> head_dim,
                        double eps, double weight_offset, bool is_interleaved, std::optional<std::int64_t> arch,
                        bool batch_invariant) {
  const std::string_view op = "qkv_linear";
  TORCH_CHECK_TYPE(is_dense(x) && is_dense(q_weight) && is_dense(k_weight) && is_dense(v_weight),
                   "warpgemm.qkv_linear: x and the weights must be dense tensors");
  TORCH_CHECK_VALUE(head_dim != 0, "warpgemm.qkv_linear: head_dim must be positive");
  check_not_scalar(x, "x", op);
  const plan::Request request = request_under_modes(arch, batch_invariant);
  const Tensor input = as_saved(as_saved(as_saved(autocast(x), q_weight), k_weight), v_weight);
  const auto layer = [&](const Tensor& weight, const OptionalTensor& bias) {
    return Call{.a = input, .b = autocast(weight), .bias = autocast(bias), .request = request};
  };
  Qkv call{.layers = {layer(q_weight, q_bias), layer(k_weight, k_bias), layer(v_weight, v_bias)},
           .rotation = Rotation::decode(q_norm_weight, k_norm_weight, cos, sin, eps, weight_offset, is_interleaved),
           .head_dim = head_dim.value_or(0)};
  call.check(op);
  const Qkv::Results results = dispatch<Qkv>(call);
  return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<Qkv>(library);
  define_private<RotateHeads>(library);
  define_private<RotateHeadsBackward>(library);
  library.def(AppendToCache::kSchema);
  library.impl("_append_to_cache", c10::DispatchKey::CUDA, TORCH_FN(AppendToCache::cuda));
  library.impl("_append_to_cache", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(AppendToCache::reference));
  define_public<qkv_linear>(
      library,
      "qkv_linear(Tensor x, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor? q_bias=None, Tensor? "
      "k_bias=None, "
      "Tensor? v_bias=None, Tensor? q_norm_weight=None, Tensor? k_norm_weight=None, Tensor? cos=None, Tensor? "
      "sin=None, "
      "*, int? head_dim=None, float eps=1e-06, float weight_offset=0., bool interleaved=False, int? arch=None, "
      "bool batch_invariant=False) -> (Tensor, Tensor, Tensor)");
}

}  // namespace warpgemm::ops
