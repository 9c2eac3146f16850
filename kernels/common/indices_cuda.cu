#include <cstring>

#include "kernels/common/fail.cuh"
#include "kernels/common/indices.h"
#include "kernels/common/launch.cuh"

namespace myop::kernels {
namespace {

constexpr int kValuesPerThread = 8;

// Passed by value, because the device cannot read the host's string.
using Message = std::array<char, 160>;
__device__ Message last_message;

__global__ void check_indices_kernel(IndexCheckArgs args, const __grid_constant__ Message message) {
  bool valid = true;
  MYOP_UNROLL
  for (int step = 0; step < kValuesPerThread; ++step) {
    const int64_t i = (int64_t{blockIdx.x} * kValuesPerThread + step) * kBlockSize + threadIdx.x;
    if (i >= args.count) continue;
    valid &= args.offsets ? offset_is_valid(args.values, i, args.count, args.limit)
                          : args.values[i] >= args.least && args.values[i] < args.limit;
  }
  if (valid) return;
  last_message = message;
  __threadfence_system();
  fail(last_message.data());
}

}  // namespace

void check_indices(Cuda cuda, const IndexCheckArgs& args) {
  Message message{};
  std::strncpy(message.data(), args.message, message.size() - 1);
  const unsigned blocks = blocks_for(args.count, kBlockSize * kValuesPerThread);
  check_indices_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, message);
}

}  // namespace myop::kernels
