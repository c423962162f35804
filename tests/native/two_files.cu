// A program of two .cu files that launch the same kernel, which needs more shared memory than the default limit. This
// file is compiled twice, once with SECOND_FILE.
#include "require.h"
#include "warpgemm/kernel/launch.cuh"

using namespace warpgemm;

struct Count {
  using Params = int*;
  static constexpr int kThreads = 1, kMinBlocks = 1, kSharedBytes = 60 * 1024;

  static __device__ void run(int* counter, char* /*shared*/) { ++*counter; }
};

cudaError_t launch_from_second_file(int* counter);

#ifdef SECOND_FILE
cudaError_t launch_from_second_file(int* counter) { return kernel::launch<Count>(counter, {1}, kernel::Queue{}); }
#else
int main() {
  int* counter = nullptr;
  require(cudaMalloc(&counter, sizeof(int)));
  require(cudaMemset(counter, 0, sizeof(int)));
  require(kernel::launch<Count>(counter, {1}, kernel::Queue{}));
  require(launch_from_second_file(counter));
  int launches = 0;
  require(cudaMemcpy(&launches, counter, sizeof(int), cudaMemcpyDeviceToHost));
  std::printf("%d launches\n", launches);
}
#endif
