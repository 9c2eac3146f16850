#include "kernels/primitives/grid_sort.cuh"
#include "kernels/primitives/sort.h"

namespace myop::kernels::primitives {
namespace {

template <class Key>
struct Job {
  SortArrays<Key, int32_t> arrays;
  const uint32_t* actual;
  uint32_t count;
  const int32_t* leading_bits;
  int key_bits;
};

template <class Key>
__global__ void __launch_bounds__(kSortThreads, 1) argsort_kernel(Job<Key> job) {
  const int count = static_cast<int>(job.actual == nullptr ? job.count : min(*job.actual, job.count));
  const int bits = job.leading_bits == nullptr ? job.key_bits : *job.leading_bits;
  if (count == 0 || (job.leading_bits != nullptr && bits == 0)) return;
  // Passes are left out in pairs, so that the result lies where the host expects it.
  const int passes = passes_for(bits) + (passes_for(job.key_bits) - passes_for(bits)) % 2;
  const int digit_bits = ceil_div(bits, passes);
  grid_sort(job.arrays, count, /*ordered=*/false, max(job.key_bits - passes * digit_bits, 0), passes,
            digit_bits);
}

}  // namespace

template <class Key>
Key* argsort(Cuda cuda, Key* keys, int64_t count, const uint32_t* actual, int key_bits, int32_t* order,
             const int32_t* leading_bits) {
  const bool odd = passes_for(key_bits) % 2 != 0;
  const int64_t blocks = sort_blocks(count);
  // One allocation, since each costs the host a part of this kernel's time.
  constexpr int64_t kKeyWords = sizeof(Key) / sizeof(int32_t);
  auto* histograms =
      cuda.workspace.take<int32_t>(blocks * kSortThreads + count * (kKeyWords + (order == nullptr ? 0 : 1)));
  auto* spare = reinterpret_cast<Key*>(histograms + blocks * kSortThreads);
  SortArrays<Key, int32_t> arrays{
      keys, spare, order, order == nullptr ? nullptr : reinterpret_cast<int32_t*>(spare + count), histograms};
  if (odd) std::swap(arrays.order, arrays.other_order);
  launch_cooperative(cuda, argsort_kernel<Key>, blocks, kSortThreads,
                     Job<Key>{arrays, actual, static_cast<uint32_t>(count), leading_bits, key_bits});
  return odd ? spare : keys;
}

template uint32_t* argsort(Cuda, uint32_t*, int64_t, const uint32_t*, int, int32_t*, const int32_t*);
template uint64_t* argsort(Cuda, uint64_t*, int64_t, const uint32_t*, int, int32_t*, const int32_t*);

}  // namespace myop::kernels::primitives
