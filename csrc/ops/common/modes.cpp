// Holds the modes, and remembers which of them each autograd node was made under.
#include "ops/common/modes.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "ops/introspection.h"

namespace warpgemm::ops {
namespace {

struct Modes {
  std::int16_t arch = -1;
  std::int16_t batch_invariant = 0;
};

std::atomic<Modes> current_modes;

// A checkpoint runs its function again during backward, after the `with` block has ended, and restores nothing of ours.
// But a thread numbers its autograd nodes in order, so the node that asks for the recomputation tells when it was made.
class History {
 public:
  // For the nodes that this thread makes from now on.
  void record(Modes modes) {
    const Change change{
        .thread = at::RecordFunction::currentThreadId(), .first_node = at::sequence_number::peek(), .modes = modes};
    const std::scoped_lock lock(mutex_);
    const bool was_unused =
        !changes_.empty() && changes_.back().thread == change.thread && changes_.back().first_node == change.first_node;
    if (was_unused) changes_.pop_back();
    if (changes_.size() == kRemembered) changes_.pop_front();
    changes_.push_back(change);
  }

  Modes of(const torch::autograd::Node& node) {
    const std::scoped_lock lock(mutex_);
    const auto last = std::find_if(changes_.rbegin(), changes_.rend(), [&](const Change& change) {
      return change.thread == node.thread_id() && change.first_node <= node.sequence_nr();
    });
    return last == changes_.rend() ? Modes{} : last->modes;
  }

 private:
  static constexpr std::size_t kRemembered = 65536;

  struct Change {
    std::uint64_t thread, first_node;
    Modes modes;
  };

  std::mutex mutex_;
  std::deque<Change> changes_;
};

History& history() {
  static History only;
  return only;
}

}  // namespace

void set_modes(std::optional<std::int64_t> arch, bool batch_invariant) {
  const plan::Request request = decode_request(-1, arch.value_or(-1), batch_invariant);
  const Modes modes{.arch = static_cast<std::int16_t>(code_of(request.arch)),
                    .batch_invariant = static_cast<std::int16_t>(batch_invariant)};
  current_modes = modes;
  history().record(modes);
}

plan::Request request_under_modes(std::optional<std::int64_t> arch, bool batch_invariant) {
  const auto obey = [&](Modes modes) {
    if (!arch && modes.arch != -1) arch = modes.arch;
    batch_invariant = batch_invariant || modes.batch_invariant != 0;
  };
  obey(current_modes.load(std::memory_order_relaxed));
  if (const auto node = torch::autograd::get_current_node()) obey(history().of(*node));
  return decode_request(-1, arch.value_or(-1), batch_invariant);
}

std::pair<std::int64_t, bool> mode_codes() {
  const plan::Request request = request_under_modes(std::nullopt, false);
  return {code_of(request.arch), request.batch_invariant};
}

}  // namespace warpgemm::ops
