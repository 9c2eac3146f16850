#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/indices.h"

namespace myop::kernels {
namespace {

constexpr int kValuesPerThread = 8;

__global__ void check_indices_kernel(IndexCheckArgs args, const __grid_constant__ Message message) {
  bool valid = true;
  MYOP_UNROLL
  for (int step = 0; step < kValuesPerThread; ++step) {
    const int64_t i = (int64_t{blockIdx.x} * kValuesPerThread + step) * kBlockSize + threadIdx.x;
    if (i >= args.count) continue;
    valid &= args.offsets ? offset_is_valid(args.values, i, args.count, args.limit)
                          : args.values[i] >= args.minimum && args.values[i] < args.limit;
  }
  if (!valid) fail(message);
}

}  // namespace

void check_indices(Cuda cuda, const IndexCheckArgs& args) {
  const unsigned blocks = blocks_for(args.count, kBlockSize * kValuesPerThread);
  check_indices_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, Message(args.message));
}

}  // namespace myop::kernels
