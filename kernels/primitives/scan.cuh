// Prefix sums within a warp and within a block. All their threads must make each call.
#pragma once

#include "kernels/common/cuda/warp.cuh"

namespace myop::kernels::primitives {

__device__ __forceinline__ int warp_inclusive_sum(int value) {
  MYOP_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kFullMask, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

struct BlockScan {
  int start;  // the exclusive sum
  int total;
};

// Of one `count` for each warp.
__device__ __forceinline__ BlockScan block_scan_of_warps(int count) {
  __shared__ int counts[kWarpSize];
  __syncthreads();  // the last call may still be reading
  if (lane_id() == 0) counts[warp_id()] = count;
  __syncthreads();
  const int sum = warp_inclusive_sum(lane_id() < blockDim.x / kWarpSize ? counts[lane_id()] : 0);
  return {shuffle(sum, warp_id()) - count, shuffle(sum, kWarpSize - 1)};
}

// Of one for each thread.
__device__ __forceinline__ BlockScan block_scan(int count) {
  const int sum = warp_inclusive_sum(count);
  const BlockScan warp = block_scan_of_warps(shuffle(sum, kWarpSize - 1));
  return {warp.start + sum - count, warp.total};
}

}  // namespace myop::kernels::primitives
