// The pairs of a token and one of its slots, sorted by expert: in ATen for the references, and on our kernels.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

#include "ops/experts/products.h"

namespace warpgemm::ops {

// Each pair is a row of the grouped products. Those without an expert come last, and every step gives them zeros.
class ReferenceRouting {
 public:
  ReferenceRouting(const Tensor& index, std::int64_t experts) : is_routed_((index >= 0).logical_and(index < experts)) {
    const auto [keys, pairs] =
        at::where(is_routed_, index, experts).flatten().sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
    pairs_ = pairs;
    rows_ = pairs.argsort();
    ends_ = at::searchsorted(keys, at::arange(experts, keys.options()), /*out_int32=*/true, /*right=*/true);
  }

  [[nodiscard]] const Tensor& ends() const { return ends_; }

  // From [tokens, slots, columns], or from anything that broadcasts to it, to a row for each pair; and back.
  [[nodiscard]] Tensor sorted(const Tensor& values) const {
    return at::where(is_routed_.unsqueeze(2), values, 0)
        .reshape({pairs_.size(0), values.size(-1)})
        .index_select(0, pairs_);
  }
  [[nodiscard]] Tensor unsorted(const Tensor& rows) const {
    const Tensor values = rows.index_select(0, rows_).reshape({is_routed_.size(0), is_routed_.size(1), rows.size(1)});
    return at::where(is_routed_.unsqueeze(2), values, 0);
  }

  // Each token's sum of its rows, in `dtype`. The order is that of the slots, whatever the batch.
  [[nodiscard]] Tensor summed(const Tensor& rows, at::ScalarType dtype) const {
    Tensor sums = rows.new_zeros({is_routed_.size(0), rows.size(1)});
    for (const Tensor& of_slot : unsorted(rows).unbind(1)) sums = sums + of_slot;
    return sums.to(dtype);
  }

 private:
  Tensor is_routed_, pairs_, rows_, ends_;
};

// The same order. Here the rows of the pairs without an expert hold anything, and are never read.
class Routing {
 public:
  Routing(const Tensor& index, std::int64_t experts)
      : gpu_(index),
        pairs_(checked_extent(index.numel(), "pairs of a token and an expert")),
        ends_(gpu_.allocate({experts}, at::kInt)),
        rows_(gpu_.allocate(index.sizes(), at::kInt)),
        tokens_(gpu_.allocate({pairs_, 1}, at::kInt)) {
    const Tensor keys = index.to(at::kLong).contiguous();
    gpu_.launch_pass(pass::SortPairs{.pairs = pairs_,
                                     .slots = static_cast<int>(index.size(1)),
                                     .experts = checked_extent(experts, "experts"),
                                     .index = keys.const_data_ptr<std::int64_t>(),
                                     .ends = ends_.data_ptr<int>(),
                                     .rows = rows_.data_ptr<int>(),
                                     .tokens = tokens_.data_ptr<int>()});
  }

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] const Tensor& ends() const { return ends_; }
  [[nodiscard]] Tensor allocate_rows(std::int64_t columns, at::ScalarType dtype, bool is_wanted = true) const {
    return gpu_.allocate({pairs_, columns}, dtype, is_wanted);
  }

  // Each expert's rows of `a`, times its weight.
  [[nodiscard]] Problem product(const Tensor& a, const Tensor& weight) const {
    return grouped_by_rows(a, weight, ends_, pairs_);
  }

  // The same for an `a` with a row for each token, which must have vector rows.
  [[nodiscard]] Problem gathering_product(const Tensor& a, const Tensor& weight) const {
    Problem problem = product(a, weight);
    problem.groups.gathered_rows = tokens_.const_data_ptr<int>();
    return problem;
  }

  // From a row for each token to one for each pair; and back, with an optional factor for each pair.
  [[nodiscard]] Tensor gather(const Tensor& values) const {
    Tensor rows = allocate_rows(values.size(1), values.scalar_type());
    gpu_.launch_pass(pass::CopyToPairs{between(values, rows)});
    return rows;
  }
  [[nodiscard]] Tensor combine(const Tensor& values, const Tensor& factors = {}) const {
    const bool is_readable = !factors.defined() || factors.scalar_type() == values.scalar_type();
    const Tensor readable = is_readable ? factors : factors.to(at::kFloat);
    Tensor sums = gpu_.allocate({rows_.size(0), values.size(1)}, values.scalar_type());
    gpu_.launch_pass(pass::SumOverPairs{between(sums, values), matrix_of(readable)});
    return sums;
  }

  // Between a number for each pair, as [tokens, slots], and a vector of them in the rows' order.
  [[nodiscard]] Tensor sorted(const Tensor& numbers) const {
    const Tensor places = rows_.flatten().to(at::kLong) + 1;  // the pairs without an expert all land on the first
    return numbers.new_zeros({pairs_ + 1}).scatter_(0, places, numbers.flatten()).narrow(0, 1, pairs_);
  }
  [[nodiscard]] Tensor unsorted(const Tensor& numbers) const {
    return numbers.index_select(0, rows_.flatten().clamp_min(0)).view_as(rows_).masked_fill_(rows_ < 0, 0);
  }

 private:
  [[nodiscard]] pass::TokensAndPairs between(const Tensor& of_tokens, const Tensor& of_pairs) const {
    return {.tokens = static_cast<int>(rows_.size(0)),
            .slots = static_cast<int>(rows_.size(1)),
            .columns = checked_extent(of_tokens.size(1), "columns"),
            .rows = rows_.const_data_ptr<int>(),
            .of_tokens = matrix_of(of_tokens),
            .of_pairs = matrix_of(of_pairs)};
  }

  Gpu gpu_;
  int pairs_;
  Tensor ends_, rows_, tokens_;
};

}  // namespace warpgemm::ops
