// Exchanges among the lanes of a warp. The whole warp must make each call.
#pragma once

#include <cstring>

#include "kernels/common/launch.cuh"

namespace myop::kernels {

__device__ __forceinline__ int this_lane() {
  return static_cast<int>(threadIdx.x % kWarpSize);
}

__device__ __forceinline__ int this_warp() {
  return static_cast<int>(threadIdx.x / kWarpSize);
}

__device__ __forceinline__ uint32_t lanes_where(bool holds) {
  return __ballot_sync(kEveryLane, holds);
}

// The position of the lowest set bit, or -1.
__device__ __forceinline__ int lowest_bit(uint32_t bits) {
  return __ffs(static_cast<int>(bits)) - 1;
}

// How many of `lanes` come before this one.
__device__ __forceinline__ int rank_among(uint32_t lanes) {
  return __popc(lanes & ((1U << this_lane()) - 1));
}

// Another lane's copy of any plain value.
template <class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  MYOP_UNROLL
  for (uint32_t& word : words) word = __shfl_sync(kEveryLane, word, lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Every lane gets the result if `combine` is commutative.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, const Combine& combine) {
  MYOP_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, from_lane(value, this_lane() ^ distance));
  }
  return value;
}

__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kEveryLane, value);
#else
  return warp_reduce(value, [](uint32_t a, uint32_t b) { return min(a, b); });
#endif
}

// The sum over this lane and those before it.
__device__ __forceinline__ int warp_running_sum(int value) {
  MYOP_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kEveryLane, value, distance);
    if (this_lane() >= distance) value += before;
  }
  return value;
}

struct Share {
  int start;
  int total;
};

// Where each warp's `count` items start when those of the block are put in a row. The whole block must call.
__device__ __forceinline__ Share share_of_warp(int count) {
  __shared__ int counts[kWarpSize];
  __syncthreads();  // the last call may still be reading
  if (this_lane() == 0) counts[this_warp()] = count;
  __syncthreads();
  const int sum = warp_running_sum(this_lane() < blockDim.x / kWarpSize ? counts[this_lane()] : 0);
  return {from_lane(sum, this_warp()) - count, from_lane(sum, kWarpSize - 1)};
}

// The same for each thread's.
__device__ __forceinline__ Share share_of_thread(int count) {
  const int sum = warp_running_sum(count);
  const Share warp = share_of_warp(from_lane(sum, kWarpSize - 1));
  return {warp.start + sum - count, warp.total};
}

}  // namespace myop::kernels
