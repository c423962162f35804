// Remembers recent plans. Estimating every kernel takes microseconds, and a model repeats a few shapes at every step.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "warpgemm/plan/last_wave.h"

namespace warpgemm::plan {

// A direct-mapped cache for one thread and one table of kernels.
class PlanCache {
 public:
  const Launches& choose(const Problem& problem, const EpilogueSummary& epilogue, const Machine& machine,
                         const Request& request) {
    const Key key{.problem = without_addresses(problem),
                  .epilogue = epilogue,
                  .device = machine.device,
                  .measured = machine.measured,
                  .request = request};
    Entry& entry = entries_.at(slot(problem));
    // The planner is given only what the key holds, so a cached plan cannot differ from a new one.
    if (entry.key != key) entry = {.key = key, .launches = choose_launches(key.problem, epilogue, machine, request)};
    return entry.launches;
  }

 private:
  static constexpr unsigned kSlotBits = 8;

  struct Key {
    Problem problem;
    EpilogueSummary epilogue;
    Device device;
    const Measurements* measured;  // which never change
    Request request;

    bool operator==(const Key&) const = default;
  };

  struct Entry {
    Key key;
    Launches launches;
  };

  // Of each address, it keeps only whether it is null, and its alignment.
  static Problem without_addresses(Problem problem) {
    alignas(kVectorBytes) static std::array<char, kVectorBytes> stand_in;
    const auto forget = [](auto&... matrices) {
      for (Matrix* matrix : {&matrices...}) {
        if (*matrix) matrix->data = &stand_in.at(std::bit_cast<std::uintptr_t>(matrix->data) % kVectorBytes);
      }
    };
    forget(problem.a, problem.b, problem.a2, problem.b2, problem.row_sums, problem.metadata, problem.a_scales);
    for (Term& term : problem.terms) forget(term.a, term.b, term.b2);
    for (Matrix& weight : problem.stack.below) forget(weight);
    for (Matrix& metadata : problem.stack.metadata) forget(metadata);
    static const int kLimit = 0;
    for (const int** limit :
         {&problem.row_limit, &problem.k_limit, &problem.groups.ends, &problem.groups.gathered_rows})
      *limit = *limit != nullptr ? &kLimit : nullptr;
    return problem;
  }

  static std::size_t slot(const Problem& problem) {
    std::uint64_t hash = problem.b.column_stride;  // a square layer's forward and backward products differ only in this
    for (const int size : {problem.m, problem.n, problem.k, problem.terms[0].k})
      hash = (hash + size) * 0x9e3779b97f4a7c15;
    return hash >> (64 - kSlotBits);
  }

  std::vector<Entry> entries_ = std::vector<Entry>(1U << kSlotBits);
};

}  // namespace warpgemm::plan
