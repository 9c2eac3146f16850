#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/indices.h"

namespace myop::kernels {
namespace {

// A thread's loads follow one another, so it takes several only where there are too many for the GPU at once.
constexpr int kValuesPerThread = 8;
constexpr int64_t kMinThreads = 1 << 17;

struct Job {
  IndexCheckArgs args;
  Message message;
};

__global__ void check_indices_kernel(const __grid_constant__ std::array<Job, 2> jobs) {
  const IndexCheckArgs& args = jobs[blockIdx.y].args;
  bool valid = true;
  for (int64_t i = global_thread(); i < args.count; i += int64_t{gridDim.x} * kBlockSize) {
    valid &= args.offsets ? offset_is_valid(args.values, i, args.count, args.limit)
                          : args.values[i] >= args.minimum && args.values[i] < args.limit;
  }
  if (!valid) fail(jobs[blockIdx.y].message);
}

}  // namespace

void check_indices(Cuda cuda, const IndexCheckArgs& args, const IndexCheckArgs* second) {
  const IndexCheckArgs& last = second != nullptr ? *second : args;
  const int64_t count = std::max(args.count, last.count);
  const int64_t threads = std::clamp(kMinThreads, ceil_div<int64_t>(count, kValuesPerThread), count);
  check_indices_kernel<<<dim3(blocks_for(threads, kBlockSize), second != nullptr ? 2 : 1), kBlockSize, 0,
                         cuda.stream>>>({Job{args, Message(args.message)}, Job{last, Message(last.message)}});
}

}  // namespace myop::kernels
