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

// Each pass moves the keys and their order to the other arrays, and swaps the pointers. Index has 32 bits.
template <class Key, class Index>
struct SortArrays {
  Key* keys;
  Key* other_keys;
  Index* order;  // may be null
  Index* other_order;
  Index* histograms;  // [blocks, kSortThreads]
};

inline int64_t sort_blocks(int64_t count) {
  return std::clamp<int64_t>(ceil_div<int64_t>(count, kKeysInFlight * kSortThreads), 1, multiprocessors());
}

MYOP_INLINE int passes_for(int bits) {
  return bits > 0 ? ceil_div(bits, kMaxDigitBits) : 1;
}

// From each warp's counts to where it writes its first key of each digit.
template <class Index>
__device__ __forceinline__ void scan_counts(Index (&counts)[kSortWarps][kSortThreads], Index* histograms,
                                            int digits) {
  using Four = std::conditional_t<std::is_signed_v<Index>, int4, uint4>;
  const unsigned digit = threadIdx.x;
  Index in_block = 0;
  MYOP_UNROLL
  for (int warp = 0; warp < kSortWarps; ++warp) in_block += std::exchange(counts[warp][digit], in_block);
  histograms[blockIdx.x * kSortThreads + digit] = in_block;
  cooperative_groups::this_grid().sync();

  // Each quarter of the threads sums a quarter of the blocks, four digits to a thread.
  constexpr int kPart = kSortThreads / 4;
  constexpr int kLoadsInFlight = 12;
  __shared__ Four sums[4][kPart];
  Four all{};
  Four earlier{};
  for (unsigned first = threadIdx.x / kPart; first < gridDim.x && 4 * (threadIdx.x % kPart) < digits;
       first += 4 * kLoadsInFlight) {
    Four fours[kLoadsInFlight];
    MYOP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const unsigned block = min(first + 4 * i, gridDim.x - 1);
      fours[i] = __ldcg(reinterpret_cast<const Four*>(histograms) + block * kPart + threadIdx.x % kPart);
    }
    MYOP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const Four& four = fours[i];
      if (first + 4 * i < gridDim.x) all = {all.x + four.x, all.y + four.y, all.z + four.z, all.w + four.w};
      if (first + 4 * i < blockIdx.x) earlier = all;
    }
  }
  const auto sum_of_parts = [&](Four own) {
    __syncthreads();
    sums[threadIdx.x / kPart][threadIdx.x % kPart] = own;
    __syncthreads();
    Index sum = 0;
    MYOP_UNROLL
    for (const Four* part : sums) sum += reinterpret_cast<const Index*>(part)[digit];
    return sum;
  };
  const Index total = sum_of_parts(all);
  const Index before = sum_of_parts(earlier);
  const Index start = block_scan(static_cast<int>(total)).start + before;
  MYOP_UNROLL
  for (int warp = 0; warp < kSortWarps; ++warp) counts[warp][digit] += start;
  __syncthreads();
}

// Sorts by `passes` digits from `first_bit` on. Unless `ordered`, the order starts as 0, 1, 2, ... and is not
// read. The grid must synchronise before it reads the results.
template <class Key, class Index>
__device__ __forceinline__ void grid_sort(SortArrays<Key, Index>& arrays, Index count, bool ordered,
                                          int first_bit, int passes, int digit_bits) {
  __shared__ Index counters[kSortWarps][kSortThreads];
  Index* own = counters[warp_id()];
  const Index share = ceil_div<Index>(count, gridDim.x * kSortThreads) * kWarpSize;
  const Index begin = min(count, (static_cast<Index>(blockIdx.x) * kSortWarps + warp_id()) * share);
  const Index end = min(count, begin + share);
  const int digits = 1 << digit_bits;

  for (int pass = 0; pass < passes; ++pass) {
    if (pass > 0) cooperative_groups::this_grid().sync();
    // Calls body(key, its origin, its digit or -1) in order, with the whole warp.
    const auto for_each_key = [&](bool with_origins, const auto& body) {
      for (Index first = begin; first < end; first += kKeysInFlight * kWarpSize) {
        Key keys[kKeysInFlight];
        Index origins[kKeysInFlight];
        MYOP_UNROLL
        for (int j = 0; j < kKeysInFlight; ++j) {
          const Index i = first + j * kWarpSize + lane_id();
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
    for_each_key(false, [&](Key, Index, int digit) {
      if (digit >= 0) atomicAdd(own + digit, 1);
    });
    __syncthreads();
    scan_counts(counters, arrays.histograms, digits);
    for_each_key(arrays.order != nullptr, [&](Key key, Index origin, int digit) {
      const uint32_t peers = __match_any_sync(kFullMask, digit);
      const Index to = digit >= 0 ? own[digit] + rank_among(peers) : 0;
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
