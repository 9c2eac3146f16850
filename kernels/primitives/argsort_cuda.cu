// A radix sort as one cooperative kernel. Each warp owns a range of the keys, and a counter for each digit.
#include <cooperative_groups.h>

#include <utility>

#include "kernels/primitives/scan.cuh"
#include "kernels/primitives/sort.h"

namespace myop::kernels::primitives {
namespace {

constexpr int kMaxDigitBits = 9;
constexpr int kThreads = 1 << kMaxDigitBits;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kKeysInFlight = 4;

template <class Key>
struct Job {
  Key* keys;
  Key* other_keys;
  int32_t* order;  // the first pass does not read it
  int32_t* other_order;
  int32_t* histograms;  // [blocks, kThreads]
  const uint32_t* actual;
  uint32_t count;
  const int32_t* leading_bits;
  int key_bits;
};

MYOP_INLINE int passes_for(int bits) {
  return bits > 0 ? ceil_div(bits, kMaxDigitBits) : 1;
}

// From each warp's counts to where it writes its first key of each digit.
__device__ __forceinline__ void scan_counts(int32_t (&counts)[kWarps][kThreads], int32_t* histograms,
                                            int digits) {
  const unsigned digit = threadIdx.x;
  int32_t in_block = 0;
  MYOP_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) in_block += std::exchange(counts[warp][digit], in_block);
  histograms[blockIdx.x * kThreads + digit] = in_block;
  cooperative_groups::this_grid().sync();

  // Each quarter of the threads sums a quarter of the blocks, four digits to a thread.
  constexpr int kPart = kThreads / 4;
  constexpr int kLoadsInFlight = 12;
  __shared__ int4 sums[4][kPart];
  int4 all{};
  int4 earlier{};
  for (unsigned first = threadIdx.x / kPart; first < gridDim.x && 4 * (threadIdx.x % kPart) < digits;
       first += 4 * kLoadsInFlight) {
    int4 fours[kLoadsInFlight];
    MYOP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const unsigned block = min(first + 4 * i, gridDim.x - 1);
      fours[i] = __ldcg(reinterpret_cast<const int4*>(histograms) + block * kPart + threadIdx.x % kPart);
    }
    MYOP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int4& four = fours[i];
      if (first + 4 * i < gridDim.x) all = {all.x + four.x, all.y + four.y, all.z + four.z, all.w + four.w};
      if (first + 4 * i < blockIdx.x) earlier = all;
    }
  }
  const auto sum_of_parts = [&](int4 own) {
    __syncthreads();
    sums[threadIdx.x / kPart][threadIdx.x % kPart] = own;
    __syncthreads();
    int32_t sum = 0;
    MYOP_UNROLL
    for (const int4* part : sums) sum += reinterpret_cast<const int32_t*>(part)[digit];
    return sum;
  };
  const int32_t total = sum_of_parts(all);
  const int32_t before = sum_of_parts(earlier);
  const int32_t start = block_scan(total).start + before;
  MYOP_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) counts[warp][digit] += start;
  __syncthreads();
}

template <class Key>
__global__ void __launch_bounds__(kThreads, 1) argsort_kernel(Job<Key> job) {
  __shared__ int32_t counters[kWarps][kThreads];
  int32_t* own = counters[warp_id()];
  const int count = static_cast<int>(job.actual == nullptr ? job.count : min(*job.actual, job.count));
  const int bits = job.leading_bits == nullptr ? job.key_bits : *job.leading_bits;
  if (count == 0 || (job.leading_bits != nullptr && bits == 0)) return;
  // Passes are left out in pairs, so that the result lies where the host expects it.
  const int passes = passes_for(bits) + (passes_for(job.key_bits) - passes_for(bits)) % 2;
  const int digit_bits = ceil_div(bits, passes);
  const int first_bit = max(job.key_bits - passes * digit_bits, 0);
  const int share = ceil_div<int>(count, gridDim.x * kThreads) * kWarpSize;
  const int begin = min(count, (static_cast<int>(blockIdx.x) * kWarps + warp_id()) * share);
  const int end = min(count, begin + share);
  const int digits = 1 << digit_bits;

  for (int pass = 0; pass < passes; ++pass) {
    if (pass > 0) cooperative_groups::this_grid().sync();
    // Calls body(key, its origin, its digit or -1) in order, with the whole warp.
    const auto for_each_key = [&](bool with_origins, const auto& body) {
      for (int first = begin; first < end; first += kKeysInFlight * kWarpSize) {
        Key keys[kKeysInFlight];
        int32_t origins[kKeysInFlight];
        MYOP_UNROLL
        for (int j = 0; j < kKeysInFlight; ++j) {
          const int i = first + j * kWarpSize + lane_id();
          keys[j] = i < end ? job.keys[i] : 0;
          origins[j] = with_origins && pass > 0 && i < end ? job.order[i] : i;
        }
        MYOP_UNROLL
        for (int j = 0; j < kKeysInFlight; ++j) {
          const int digit = static_cast<int>(keys[j] >> (first_bit + pass * digit_bits)) & (digits - 1);
          body(keys[j], origins[j], first + j * kWarpSize + lane_id() < end ? digit : -1);
        }
      }
    };

    for (int digit = lane_id(); digit < kThreads; digit += kWarpSize) own[digit] = 0;
    __syncwarp();
    for_each_key(false, [&](Key, int32_t, int digit) {
      if (digit >= 0) atomicAdd(own + digit, 1);
    });
    __syncthreads();
    scan_counts(counters, job.histograms, digits);
    for_each_key(job.order != nullptr, [&](Key key, int32_t origin, int digit) {
      const uint32_t peers = __match_any_sync(kFullMask, digit);
      const int32_t to = digit >= 0 ? own[digit] + rank_among(peers) : 0;
      __syncwarp();
      if (digit >= 0) {
        if (rank_among(peers) == 0) own[digit] = to + __popc(peers);
        job.other_keys[to] = key;
        if (job.order != nullptr) job.other_order[to] = origin;
      }
      __syncwarp();
    });
    job.keys = std::exchange(job.other_keys, job.keys);
    job.order = std::exchange(job.other_order, job.order);
  }
}

}  // namespace

template <class Key>
Key* argsort(Cuda cuda, Key* keys, int64_t count, const uint32_t* actual, int key_bits, int32_t* order,
             const int32_t* leading_bits) {
  const int passes = passes_for(key_bits);
  const int64_t blocks =
      std::clamp<int64_t>(ceil_div<int64_t>(count, kKeysInFlight * kThreads), 1, multiprocessors());
  // One allocation, since each costs the host a part of this kernel's time.
  constexpr int64_t kKeyWords = sizeof(Key) / sizeof(int32_t);
  auto* histograms =
      cuda.workspace.take<int32_t>(blocks * kThreads + count * (kKeyWords + (order == nullptr ? 0 : 1)));
  auto* spare = reinterpret_cast<Key*>(histograms + blocks * kThreads);
  Job<Key> job{keys,
               spare,
               order,
               order == nullptr ? nullptr : reinterpret_cast<int32_t*>(spare + count),
               histograms,
               actual,
               static_cast<uint32_t>(count),
               leading_bits,
               key_bits};
  if (passes % 2 != 0) std::swap(job.order, job.other_order);
  launch_cooperative(cuda, argsort_kernel<Key>, blocks, kThreads, job);
  return passes % 2 != 0 ? spare : keys;
}

template uint32_t* argsort(Cuda, uint32_t*, int64_t, const uint32_t*, int, int32_t*, const int32_t*);
template uint64_t* argsort(Cuda, uint64_t*, int64_t, const uint32_t*, int, int32_t*, const int32_t*);

}  // namespace myop::kernels::primitives
