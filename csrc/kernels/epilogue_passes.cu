// Instantiates the epilogues as passes of their own.
#include "kernels/passes.h"
#include "warpgemm/epilogue/expert_backward.h"
#include "warpgemm/epilogue/gated.h"
#include "warpgemm/epilogue/logits.h"
#include "warpgemm/pass/epilogue.cuh"

namespace warpgemm::kernels {
namespace {

using kernel::Queue;

template <class Epilogue, class... Others>
constexpr bool kIsAmong = (std::is_same_v<Epilogue, Others> || ...);

}  // namespace

// The accumulator has the type of the results, or that of their accumulators. Only the forms that ops use are built.
template <class Epilogue>
cudaError_t launch(const pass::StoredAccumulator& acc, const Epilogue& epilogue, DataType results, const Queue& queue) {
  using namespace epilogue;
  return with_float_type(results, [&]<class Element>(Element) {
    if constexpr (kIsAmong<Epilogue, Store, Linear<>, Gated>) {
      if (acc.first.type == ElementTraits<AccOf<Element>>::kType)
        return pass::EpiloguePass<Element, AccOf<Element>, Epilogue>::launch(acc, epilogue, queue);
    }
    if constexpr (!kIsAmong<Epilogue, Store> &&
                  (sizeof(Element) == 2 || !kIsAmong<Epilogue, LogitGradient, ExpertBackward>)) {
      if (acc.first.type == results)
        return pass::EpiloguePass<Element, Element, Epilogue>::launch(acc, epilogue, queue);
    }
    return cudaErrorInvalidValue;
  });
}

template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Store&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Linear<>&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Rescale&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Gated&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::ActivationBackward<false>&, DataType,
                            const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::ActivationBackward<true>&, DataType,
                            const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::ExpertBackward&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::LogitGradient&, DataType, const Queue&);

}  // namespace warpgemm::kernels
