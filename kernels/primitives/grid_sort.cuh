// A stable radix sort by all the blocks of a cooperative kernel. Each warp owns a range of the keys, and a
// counter for each digit.
#pragma once

#include <cooperative_groups.h>

#include <utility>

#include "kernels/primitives/scan.cuh"

namespace myop::kernels::primitives {

constexpr int kMaxDigitBits = 9;
constexpr int kSortThreads = 1 << kMaxDigitBits;
constexpr int kSortWarps = kSortThreads / kWarpSize;
constexpr int kKeysInFlight = 4;

// Each pass moves the keys and their order to the other arrays, and swaps the pointers.
template <class Key>
struct SortArrays {
  Key* keys;
  Key* other_keys;
  uint32_t* order;  // may be null
  uint32_t* other_order;
  uint32_t* histograms;  // [blocks, kSortThreads]
};

inline int64_t sort_blocks(int64_t count) {
  return std::clamp<int64_t>(ceil_div<int64_t>(count, kKeysInFlight * kSortThreads), 1, multiprocessors());
}

MYOP_INLINE int passes_for(int bits) {
  return bits > 0 ? ceil_div(bits, kMaxDigitBits) : 1;
}

// From each warp's counts to where it writes its first key of each digit.
__device__ __forceinline__ void scan_counts(uint32_t (&counts)[kSortWarps][kSortThreads],
                                            uint32_t* histograms, int digits) {
  const unsigned digit = threadIdx.x;
  uint32_t in_block = 0;
  MYOP_UNROLL
  for (int warp = 0; warp < kSortWarps; ++warp) in_block += std::exchange(counts[warp][digit], in_block);
  histograms[blockIdx.x * kSortThreads + digit] = in_block;
  cooperative_groups::this_grid().sync();

  // Each quarter of the threads sums a quarter of the blocks, four digits to a thread.
  constexpr int kPart = kSortThreads / 4;
  constexpr int kLoadsInFlight = 12;
  __shared__ uint4 sums[4][kPart];
  uint4 all{};
  uint4 earlier{};
  for (unsigned first = threadIdx.x / kPart; first < gridDim.x && 4 * (threadIdx.x % kPart) < digits;
       first += 4 * kLoadsInFlight) {
    uint4 fours[kLoadsInFlight];
    MYOP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const unsigned block = min(first + 4 * i, gridDim.x - 1);
      fours[i] = __ldcg(reinterpret_cast<const uint4*>(histograms) + block * kPart + threadIdx.x % kPart);
    }
    MYOP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint4& four = fours[i];
      if (first + 4 * i < gridDim.x) all = {all.x + four.x, all.y + four.y, all.z + four.z, all.w + four.w};
      if (first + 4 * i < blockIdx.x) earlier = all;
    }
  }
  const auto sum_of_parts = [&](uint4 own) {
    __syncthreads();
    sums[threadIdx.x / kPart][threadIdx.x % kPart] = own;
    __syncthreads();
    uint32_t sum = 0;
    MYOP_UNROLL
    for (const uint4* part : sums) sum += reinterpret_cast<const uint32_t*>(part)[digit];
    return sum;
  };
  const uint32_t total = sum_of_parts(all);
  const uint32_t before = sum_of_parts(earlier);
  const uint32_t start = block_scan(static_cast<int>(total)).start + before;
  MYOP_UNROLL
  for (int warp = 0; warp < kSortWarps; ++warp) counts[warp][digit] += start;
  __syncthreads();
}

// Sorts by `passes` digits from `first_bit` on. Unless `ordered`, the order starts as 0, 1, 2, ... and is not
// read. The grid must synchronise before it reads the results.
template <class Key>
__device__ __forceinline__ void grid_sort(SortArrays<Key>& arrays, uint32_t count, bool ordered,
                                          int first_bit, int passes, int digit_bits) {
  __shared__ uint32_t counters[kSortWarps][kSortThreads];
  uint32_t* own = counters[warp_id()];
  const uint32_t share = ceil_div<uint32_t>(count, gridDim.x * kSortThreads) * kWarpSize;
  const uint32_t begin = min(count, (blockIdx.x * kSortWarps + warp_id()) * share);
  const uint32_t end = min(count, begin + share);
  const int digits = 1 << digit_bits;

  for (int pass = 0; pass < passes; ++pass) {
    if (pass > 0) cooperative_groups::this_grid().sync();
    // Calls body(key, its origin, its digit or -1) in order, with the whole warp.
    const auto for_each_key = [&](bool with_origins, const auto& body) {
      for (uint32_t first = begin; first < end; first += kKeysInFlight * kWarpSize) {
        Key keys[kKeysInFlight];
        uint32_t origins[kKeysInFlight];
        MYOP_UNROLL
        for (int j = 0; j < kKeysInFlight; ++j) {
          const uint32_t i = first + j * kWarpSize + lane_id();
          keys[j] = i < end ? arrays.keys[i] : 0;
          origins[j] = with_origins && (ordered || pass > 0) && i < end ? arrays.order[i] : i;
        }
        MYOP_UNROLL
        for (int j = 0; j < kKeysInFlight; ++j) {
          const int digit = static_cast<int>(keys[j] >> (first_bit + pass * digit_bits)) & (digits - 1);
          body(keys[j], origins[j], first + j * kWarpSize + lane_id() < end ? digit : -1);
        }
      }
    };

    for (int digit = lane_id(); digit < kSortThreads; digit += kWarpSize) own[digit] = 0;
    __syncwarp();
    for_each_key(false, [&](Key, uint32_t, int digit) {
      if (digit >= 0) atomicAdd(own + digit, 1);
    });
    __syncthreads();
    scan_counts(counters, arrays.histograms, digits);
    for_each_key(arrays.order != nullptr, [&](Key key, uint32_t origin, int digit) {
      const uint32_t peers = __match_any_sync(kFullMask, digit);
      const uint32_t to = digit >= 0 ? own[digit] + rank_among(peers) : 0;
      __syncwarp();
      if (digit >= 0) {
        if (rank_among(peers) == 0) own[digit] = to + __popc(peers);
        arrays.other_keys[to] = key;
        if (arrays.order != nullptr) arrays.other_order[to] = origin;
      }
      __syncwarp();
    });
    arrays.keys = std::exchange(arrays.other_keys, arrays.keys);
    arrays.order = std::exchange(arrays.other_order, arrays.order);
  }
}

}  // namespace myop::kernels::primitives
