// Launches the passes, with the element types that their arguments name.
#pragma once

#include <cstdint>

#include "warpgemm/kernel/queue.h"
#include "warpgemm/pass/arguments.h"
#include "warpgemm/pass/heads_arguments.h"
#include "warpgemm/pass/loss_arguments.h"
#include "warpgemm/pass/norm_arguments.h"
#include "warpgemm/pass/routing_arguments.h"

namespace warpgemm::kernels {

// For the epilogues that epilogue_passes.cu lists.
template <class Epilogue>
cudaError_t launch(const pass::StoredAccumulator& acc, const Epilogue& epilogue, DataType results,
                   const kernel::Queue& queue);

cudaError_t launch(const pass::Unpacking& args, const kernel::Queue& queue);
cudaError_t launch(const pass::RowQuantization& args, const kernel::Queue& queue);
cudaError_t launch(const pass::Norm& args, const kernel::Queue& queue);
cudaError_t launch(const pass::NormBackward& args, const kernel::Queue& queue);
cudaError_t launch(const pass::SortPairs& args, const kernel::Queue& queue);

// These take 16-bit elements.
cudaError_t launch(const pass::ColumnPermutation& args, const kernel::Queue& queue);
cudaError_t launch(const pass::CopyToPairs& args, const kernel::Queue& queue);
cudaError_t launch(const pass::SumOverPairs& args, const kernel::Queue& queue);
cudaError_t launch(const pass::RotateHeads& args, const kernel::Queue& queue);
cudaError_t launch(const pass::AppendToCache& args, const kernel::Queue& queue);
cudaError_t launch(const pass::GatherTokens& args, const kernel::Queue& queue);
cudaError_t launch(const pass::CombineRuns& args, const kernel::Queue& queue);
cudaError_t launch(const pass::SoftmaxRows& args, const kernel::Queue& queue);
cudaError_t launch(const pass::ScatterInputGradient& args, const kernel::Queue& queue);
cudaError_t launch(const pass::AddTargetRows& args, const kernel::Queue& queue);
cudaError_t launch(const pass::ScaleInPlace& args, const kernel::Queue& queue);

// `scratch` holds scratch_bytes(args).
std::int64_t scratch_bytes(const pass::BiasActivationBackward& args);
cudaError_t launch(const pass::BiasActivationBackward& args, void* scratch, const kernel::Queue& queue);

cudaError_t realign(const Matrix& from, const Matrix& to, Extent extent, const kernel::Queue& queue);

}  // namespace warpgemm::kernels
