#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/indices.h"

namespace myop::kernels {
namespace {

constexpr int kIndicesPerThread = 8;

struct Job {
  IndexCheckArgs args;
  Message message;
};

// With no branch between them, a thread's loads are all in flight at once.
template <class Index>
__device__ __forceinline__ bool indices_are_valid(const IndexCheckArgs& args) {
  const int64_t first = int64_t{blockIdx.x} * kBlockSize * kIndicesPerThread + threadIdx.x;
  if (first >= args.count) return true;
  bool valid = true;
  MYOP_UNROLL
  for (int i = 0; i < kIndicesPerThread; ++i) {
    const Index value =
        static_cast<const Index*>(args.values.data)[min(first + i * kBlockSize, args.count - 1)];
    valid &= value >= args.minimum && value < args.limit;
  }
  return valid;
}

__device__ __forceinline__ bool is_valid(const IndexCheckArgs& args) {
  if (!args.offsets)
    return args.values.wide ? indices_are_valid<int64_t>(args) : indices_are_valid<int32_t>(args);
  return global_thread() >= args.count ||
         offset_is_valid(args.values, global_thread(), args.count, args.limit);
}

__global__ void check_indices_kernel(const __grid_constant__ std::array<Job, 2> jobs) {
  if (!is_valid(jobs[blockIdx.y].args)) fail(jobs[blockIdx.y].message);
}

unsigned blocks_of(const IndexCheckArgs& args) {
  return blocks_for(args.count, args.offsets ? kBlockSize : kBlockSize * kIndicesPerThread);
}

}  // namespace

void check_indices(Cuda cuda, const IndexCheckArgs& args, const IndexCheckArgs* second) {
  const IndexCheckArgs& last = second != nullptr ? *second : args;
  const dim3 blocks(std::max(blocks_of(args), blocks_of(last)), second != nullptr ? 2 : 1);
  check_indices_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(
      {Job{args, Message(args.message)}, Job{last, Message(last.message)}});
}

}  // namespace myop::kernels
