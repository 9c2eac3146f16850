#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/indices.h"

namespace myop::kernels {
namespace {

// A thread's loads follow one another, so it takes several only where there are too many for the GPU at once.
constexpr int kValuesPerThread = 8;
constexpr int64_t kMinThreads = 1 << 18;

__global__ void check_indices_kernel(IndexCheckArgs args, const __grid_constant__ Message message) {
  bool valid = true;
  for (int64_t i = global_thread(); i < args.count; i += int64_t{gridDim.x} * kBlockSize) {
    valid &= args.offsets ? offset_is_valid(args.values, i, args.count, args.limit)
                          : args.values[i] >= args.minimum && args.values[i] < args.limit;
  }
  if (!valid) fail(message);
}

}  // namespace

void check_indices(Cuda cuda, const IndexCheckArgs& args) {
  const unsigned blocks = blocks_for(
      std::clamp(kMinThreads, ceil_div<int64_t>(args.count, kValuesPerThread), args.count), kBlockSize);
  check_indices_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, Message(args.message));
}

}  // namespace myop::kernels
