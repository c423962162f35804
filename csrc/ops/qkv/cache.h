// The op `_append_to_cache`: a static cache's update in one launch, where ATen takes five.
#pragma once

#include <ATen/ops/arange.h>

#include "ops/qkv/rotate_heads.h"

namespace warpgemm::ops {

// The caches are [sequences, heads, capacity, head_dim], and the new entries [sequences, heads, tokens, head_dim]. They
// are written from the token at `length` on, which then grows by `tokens`. Nothing here is differentiable.
struct AppendToCache {
  static constexpr const char* kSchema =
      "_append_to_cache(Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor(c!) length, Tensor keys, Tensor values) "
      "-> ()";
  static constexpr std::int64_t kMostElements = 131072;  // that one block copies faster than ATen's launches take

  static void check(const Tensor& key_cache, const Tensor& value_cache, const Tensor& length, const Tensor& keys,
                    const Tensor& values) {
    const std::string_view op = "_append_to_cache";
    TORCH_CHECK_VALUE(key_cache.dim() == 4 && keys.dim() == 4, "warpgemm.", op,
                      ": key_cache and keys must have 4 dimensions");
    c10::SymDimVector sizes(key_cache.sym_sizes());
    sizes[2] = keys.sym_size(2);
    check_is_real_float(key_cache, "key_cache", op);
    check_alike(keys, "keys", sizes, key_cache.scalar_type(), key_cache.device(), op);
    check_alike(value_cache, "value_cache", key_cache, op);
    check_alike(values, "values", keys, op);
    check_device(length, "length", keys, "keys", op);
    TORCH_CHECK_TYPE(length.scalar_type() == at::kLong && length.sym_numel() == 1, "warpgemm.", op,
                     ": length must be one int64");
  }

  static void reference(const Tensor& key_cache, const Tensor& value_cache, const Tensor& length, const Tensor& keys,
                        const Tensor& values) {
    check(key_cache, value_cache, length, keys, values);
    const Tensor positions = at::arange(keys.sym_size(2), length.options()) + length.reshape({1});
    key_cache.index_copy_(2, positions, keys);
    value_cache.index_copy_(2, positions, values);
    length.add_(keys.sym_size(2));
  }

  static void cuda(const Tensor& key_cache, const Tensor& value_cache, const Tensor& length, const Tensor& keys,
                   const Tensor& values) {
    check(key_cache, value_cache, length, keys, values);
    const Gpu gpu(keys);
    const auto is_in_vectors = [](const Tensor& cache) { return with_vector_rows(cache).is_same(cache); };
    if (!gpu.has_code() || !is_16_bit(keys.scalar_type()) || keys.numel() == 0 || keys.numel() > kMostElements ||
        keys.size(3) % 8 != 0 || key_cache.size(2) > kMaxExtent || !is_in_vectors(key_cache) ||
        !is_in_vectors(value_cache))
      return reference(key_cache, value_cache, length, keys, values);
    const auto view = [](const Tensor& heads, void* data) {
      return pass::Heads{
          .first = {.data = data, .batch_stride = heads.stride(0), .row_stride = heads.stride(2), .column_stride = 1},
          .head_stride = heads.stride(1)};
    };
    const QueriesAndKeys entries{with_vector_rows(keys), with_vector_rows(values)};
    gpu.launch_pass(pass::AppendToCache{
        .sequences = static_cast<int>(keys.size(0)),
        .tokens = static_cast<int>(keys.size(2)),
        .heads = static_cast<int>(keys.size(1)),
        .head_dim = static_cast<int>(keys.size(3)),
        .capacity = static_cast<int>(key_cache.size(2)),
        .entries = {view(entries[0], entries[0].data_ptr()), view(entries[1], entries[1].data_ptr())},
        .caches = {view(key_cache, key_cache.data_ptr()), view(value_cache, value_cache.data_ptr())},
        .length = length.data_ptr<std::int64_t>()});
  }
};

}  // namespace warpgemm::ops
