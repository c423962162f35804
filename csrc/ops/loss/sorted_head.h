// A Head on the GPU, and the steps that the loss's ops are made of.
//
// The tokens are sorted by their targets. That moves the ignored ones to the end, where the products' limits skip them
// without the host learning how many there are. It also makes the tokens with one target adjacent, so that their rows
// of the weight's gradient can be added without atomics.
//
// Where the products are left to ATen, they cover the ignored tokens too, and a chunk's logits pass through memory.
#pragma once

#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/common/gpu.h"
#include "ops/loss/reference.h"
#include "warpgemm/epilogue/logits.h"

namespace warpgemm::ops {

// Consecutive tokens in sorted order, whose count is a multiple of Problem::kLimitStep.
struct TokenChunk {
  std::int64_t first, count;
  Tensor limit;  // int32, on the device: those up to the last that is not ignored, rounded up in the same way

  [[nodiscard]] Tensor own(const Tensor& of_all) const { return of_all.narrow(0, first, count); }
};

class SortedHead {
 public:
  static constexpr std::int64_t kStep = Problem::kLimitStep;

  // Whether these steps can run, around our products or ATen's. Otherwise the reference definition serves.
  static bool has_kernels(const Head& head) {
    if (!is_16_bit(head.x.scalar_type()) || head.x.numel() == 0) return false;
    const Gpu gpu(head.x);
    return has_own_products(gpu, head) || (gpu.has_code() && !head.request.insists() && !head.request.batch_invariant &&
                                           vendor::has_wide_product(gpu, head.x.scalar_type()));
  }

  explicit SortedHead(Head head)
      : head_(std::move(head)),
        gpu_(head_.x),
        stores_logits_(!has_own_products(gpu_, head_)),
        words_(checked_extent(head_.weight.size(0), "words")),
        width_(checked_extent(head_.weight.size(1), "terms in each sum")),
        x_rows_(rows_of(head_.x).rows()),
        x_(rows_of(head_.x).view(head_.x)) {
    constexpr int kIgnored = pass::SortedTokens::kIgnored;
    const Tensor target = head_.target.reshape(-1);
    const Tensor keys =
        target.clamp(-1, words_).remainder_(words_ + 1).masked_fill_(target == head_.ignore_index, kIgnored);
    std::tie(targets_, rows_) = at::constant_pad_nd(keys.to(at::kInt), {0, tokens() - x_rows_}, kIgnored)
                                    .sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
    is_counted_ = targets_ != kIgnored;
    count_ = is_counted_.sum();
  }

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] bool stores_logits() const { return stores_logits_; }  // since the products are ATen's
  [[nodiscard]] std::int64_t tokens() const { return round_up<std::int64_t>(x_rows_, kStep); }  // with the padding
  [[nodiscard]] const Tensor& is_counted() const { return is_counted_; }
  [[nodiscard]] std::int64_t runs() const { return ceil_div(words_, epilogue::kReducedColumns); }

  // As few equal chunks as keep each within `bytes`.
  [[nodiscard]] std::vector<TokenChunk> chunks(std::int64_t bytes, std::int64_t bytes_a_token) const {
    const std::int64_t steps = tokens() / kStep;
    const std::int64_t most_steps = std::max<std::int64_t>(bytes / bytes_a_token / kStep, 1);
    const std::int64_t each = kStep * ceil_div(steps, ceil_div(steps, most_steps));
    const Tensor end = (count_ + (kStep - 1)).bitwise_and_(-kStep).to(at::kInt);
    std::vector<TokenChunk> all;
    for (std::int64_t first = 0; first < tokens(); first += each) {
      const std::int64_t count = std::min(each, tokens() - first);
      all.push_back({.first = first, .count = count, .limit = (end - first).clamp_(0, count)});
    }
    return all;
  }

  // Between x's order of the tokens and the sorted one, for a matrix with a row for each token. Padding is zero.
  [[nodiscard]] Tensor sorted(const Tensor& rows) const {
    return at::constant_pad_nd(rows, {0, 0, 0, tokens() - x_rows_}).index_select(0, rows_);
  }
  [[nodiscard]] Tensor unsorted(const Tensor& rows) const {  // the sort is stable, so the padding is still last
    return rows.new_empty({x_rows_, rows.size(1)})
        .index_copy_(0, rows_.narrow(0, 0, x_rows_), rows.narrow(0, 0, x_rows_));
  }

  // A matrix of x's dtype whose rows start on cache lines.
  [[nodiscard]] Tensor allocate_padded(std::int64_t rows, std::int64_t columns) const {
    return gpu_.allocate({rows, round_up<std::int64_t>(columns, 64)}, head_.x.scalar_type()).narrow(1, 0, columns);
  }

  // The chunk's rows of x. If `statistics` is defined, it also begins them.
  [[nodiscard]] Tensor gather(const TokenChunk& chunk, const Tensor& statistics = {}) const {
    Tensor gathered = allocate_padded(chunk.count, width_);
    gpu_.launch_pass(pass::GatherTokens{.tokens = describe(chunk),
                                        .x = x_,
                                        .weight = matrix_of(head_.weight),
                                        .bias = matrix_of(head_.bias),
                                        .gathered = matrix_of(gathered),
                                        .function = {head_.scale, head_.softcap},
                                        .statistics = elements<pass::Statistics>(statistics)});
    return gathered;
  }

  // For the words from `first_word` on.
  [[nodiscard]] epilogue::OutputLayer output_layer(const TokenChunk& chunk, std::int64_t first_word = 0) const {
    return {.bias = matrix_of(head_.bias).from(0, static_cast<int>(first_word)),
            .target = column_of(chunk.own(targets_)),
            .first_word = static_cast<int>(first_word),
            .function = {head_.scale, head_.softcap}};
  }

  // Multiplies the chunk's logits up to `limit`, and gives them to the epilogue. With `statistics`, it completes those.
  void reduce_logits(const TokenChunk& chunk, const Tensor& gathered, const Tensor& limit, epilogue::Logits epilogue,
                     const Tensor& statistics, bool wants_sum) const {
    const Tensor summaries = gpu_.allocate({runs(), chunk.count}, at::kDouble).t();  // each is two floats
    const Tensor sums = wants_sum ? gpu_.allocate({runs(), chunk.count}, at::kFloat).t() : Tensor();
    epilogue.summaries = matrix_of(summaries);
    epilogue.sums = matrix_of(sums);
    multiply(gathered, head_.weight, epilogue, limit);
    if (!statistics.defined()) return;
    gpu_.launch_pass(pass::CombineRuns{.tokens = describe(chunk),
                                       .summaries = elements<epilogue::SoftmaxSummary>(summaries),
                                       .sums = elements<float>(sums),
                                       .statistics = elements<pass::Statistics>(statistics)});
  }

  // In the place of reduce_logits, if it stores_logits. It may leave `logits` as the exponentials of epilogue::Logits,
  // with each token's log_sum as the shift.
  void reduce_stored_logits(const TokenChunk& chunk, const Tensor& gathered, Tensor logits, const Tensor& statistics,
                            bool wants_sum, bool stores_exponentials) const {
    head_.bias.defined() ? at::addmm_out(logits, head_.bias, gathered, head_.weight.t())
                         : at::mm_out(logits, gathered, head_.weight.t());
    gpu_.launch_pass(pass::SoftmaxRows{.tokens = describe(chunk),
                                       .logits = matrix_of(logits),
                                       .function = {head_.scale, head_.softcap},
                                       .statistics = elements<pass::Statistics>(statistics),
                                       .wants_sum = wants_sum,
                                       .stores_exponentials = stores_exponentials});
  }

  // Makes the logits of these words again, and stores their gradient, to which the epilogue points.
  void differentiate_logits(const TokenChunk& chunk, const Tensor& gathered, const Tensor& weight,
                            const epilogue::LogitGradient& epilogue, Tensor gradient) const {
    if (!stores_logits_) return multiply(gathered, weight, epilogue, chunk.limit);
    at::mm_out(gradient, gathered, weight.t());
    gpu_.launch_pass(pass::StoredAccumulator{.extent = extent_of(gradient), .first = matrix_of(gradient)}, epilogue,
                     epilogue.gradient.type);
  }

  // total = a @ b.T + earlier + bias, where those two are optional. `earlier` is `total` itself, or is fp32 and may be
  // overwritten. The limits are those of `multiply`.
  struct Accumulation {
    Tensor total, earlier, bias, row_limit, k_limit;
  };

  void accumulate(const Tensor& a, const Tensor& b, const Accumulation& into) const {
    const auto& [total, earlier, bias, row_limit, k_limit] = into;
    if (!stores_logits_) {
      const epilogue::Linear<> epilogue{.bias = matrix_of(bias), .c = matrix_of(earlier), .output = matrix_of(total)};
      return multiply(a, b, epilogue, row_limit, k_limit);
    }
    Tensor sum = earlier.defined() ? earlier : total;
    const bool adds = earlier.defined() || bias.defined();
    if (bias.defined()) earlier.defined() ? sum.add_(bias) : sum.copy_(bias);
    if (sum.scalar_type() == a.scalar_type()) {
      sum.addmm_(a, b.t(), /*beta=*/adds ? 1 : 0);
    } else {
      adds ? at::addmm_out(sum, sum, a, b.t(), at::kFloat) : at::mm_out(sum, a, b.t(), at::kFloat);
    }
    if (!sum.is_same(total)) total.copy_(sum);
  }

  // a @ b.T, of a's rows up to `row_limit`, and of K up to `k_limit`. A sum over tokens has nothing to keep invariant.
  void multiply(const Tensor& a, const Tensor& b, const epilogue::Epilogue auto& epilogue, const Tensor& row_limit,
                const Tensor& k_limit = {}) const {
    const Problem problem{.m = static_cast<int>(a.size(0)),
                          .n = static_cast<int>(b.size(0)),
                          .k = static_cast<int>(a.size(1)),
                          .a = matrix_of(a),
                          .b = matrix_of(b),
                          .row_limit = elements<int>(row_limit),
                          .k_limit = elements<int>(k_limit)};
    plan::Request request = head_.request;
    request.op_class = OpClass::TensorOp;  // has_own_products has decided for every product of the loss
    request.batch_invariant = request.batch_invariant && !k_limit.defined();
    const auto summary = plan::EpilogueSummary::of(epilogue, problem.output_extent(), problem.a.type);
    const plan::Launches launches = gpu_.plan(problem, summary, request, /*has_alternative=*/false);
    TORCH_INTERNAL_ASSERT(launches.first.kernel != nullptr, "the loss's kernels are built together");
    gpu_.launch(launches, problem, epilogue);
  }

  // The sum of `rows`' rows, each times its factor. It is a product, so that it too stops at the limit.
  [[nodiscard]] Tensor weighted_sum(const TokenChunk& chunk, const Tensor& rows, const Tensor& factors) const {
    const Tensor wide = at::constant_pad_nd(factors.to(rows.scalar_type()).unsqueeze(1), {0, 7});  // a whole vector
    const Tensor sums = gpu_.allocate({rows.size(1), wide.size(1)}, at::kFloat);
    accumulate(rows.t(), wide.t(), {.total = sums, .k_limit = chunk.limit});
    return sums.select(1, 0);
  }

  // See pass::ScatterInputGradient and pass::AddTargetRows.
  void scatter(const TokenChunk& chunk, const Tensor& products, const Tensor& grad_x, const Tensor& factors = {},
               const Tensor& weight_sums = {}) const {
    gpu_.launch_pass(pass::ScatterInputGradient{.tokens = describe(chunk),
                                                .products = matrix_of(products),
                                                .grad_x = matrix_of(grad_x),
                                                .factors = elements<pass::TokenFactors>(factors),
                                                .weight = matrix_of(head_.weight),
                                                .weight_sums = matrix_of(weight_sums)});
  }

  void add_target_rows(const Tensor& factors, const Tensor& grad_weight, const Tensor& grad_bias) const {
    gpu_.launch_pass(pass::AddTargetRows{.tokens = describe({.first = 0, .count = tokens()}),
                                         .factors = elements<pass::TokenFactors>(factors),
                                         .x = x_,
                                         .grad_weight = matrix_of(grad_weight),
                                         .grad_bias = matrix_of(grad_bias)});
  }

 private:
  static bool has_own_products(const Gpu& gpu, const Head& head) {
    static const int kLimit = 0;
    const Matrix operand{.type = data_type(head.x.scalar_type()), .row_stride = kStep, .column_stride = 1};
    const Problem any{.m = kStep, .n = kStep, .k = kStep, .a = operand, .b = operand, .row_limit = &kLimit};
    const plan::EpilogueSummary logits{.name = epilogue::Logits::kName, .results = operand.type};
    return gpu.plan(any, logits, head.request, /*has_alternative=*/true).first.kernel != nullptr;
  }

  template <class Element>
  static Element* elements(const Tensor& tensor) {
    return tensor.defined() ? static_cast<Element*>(tensor.data_ptr()) : nullptr;
  }

  [[nodiscard]] pass::SortedTokens describe(const TokenChunk& chunk) const {
    return {.count = static_cast<int>(chunk.count),
            .targets = elements<int>(chunk.own(targets_)),
            .rows = elements<std::int64_t>(chunk.own(rows_)),
            .words = words_,
            .x_rows = x_rows_,
            .width = width_};
  }

  Head head_;  // whose x may have been replaced by a copy
  Gpu gpu_;
  bool stores_logits_;
  int words_, width_, x_rows_;
  Matrix x_;
  Tensor targets_, rows_, is_counted_, count_;
};

}  // namespace warpgemm::ops
