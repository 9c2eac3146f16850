// What the two kinds of map share on CUDA: the hash table, and the order of the rows.
#pragma once

#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/primitives/hash_table.h"
#include "kernels/sparse/map.h"

namespace myop::kernels::sparse {

using primitives::HashTable;

// An empty one, with `extra` words of scratch memory after it, which it returns.
inline uint32_t* take_table(Cuda cuda, HashTable& table, int64_t extra) {
  auto* slots = cuda.workspace.take<uint64_t>(table.size() + ceil_div<int64_t>(extra, 2));
  check(cudaMemsetAsync(slots, 0xff, table.size() * sizeof(uint64_t), cuda.stream));
  table.use(slots);
  return reinterpret_cast<uint32_t*>(slots + table.size());
}

// A tile of rows multiplies every tap that any of them has. Sorting the rows' masks in Gray order, with the
// rarest taps as the top bits, makes that 1.7 times the useful work on a sweep, where unsorted rows take 5.3
// times.
class TapMask {
 public:
  static constexpr int kMaxBits = 27;  // three passes of the sort

  explicit TapMask(const Window& window) : taps_(window.taps()) {
    if (taps_ > kMaxBits) return;
    // The further from the centre, the rarer.
    const auto distance = [&](int tap) {
      int sum = 0;
      for (int axis = kAxes - 1; axis >= 0; tap /= window.size[axis--])
        sum += std::abs(2 * (tap % window.size[axis]) + 1 - window.size[axis]);
      return sum;
    };
    std::array<std::pair<int, int>, kMaxBits> ranked;
    for (int tap = 0; tap < taps_; ++tap) ranked[tap] = {distance(tap), tap};
    std::sort(ranked.begin(), ranked.begin() + taps_);
    for (int bit = 0; bit < taps_; ++bit) bits_[ranked[bit].second] = static_cast<uint8_t>(bit);
  }

  MYOP_INLINE int bits() const { return taps_ < kMaxBits ? taps_ : kMaxBits; }

  // In a larger window, neighbouring taps share one.
  __device__ __forceinline__ uint32_t bit(int tap) const {
    if (tap >= taps_) return 0;
    return 1U << (taps_ > kMaxBits ? tap * kMaxBits / taps_ : bits_[tap]);
  }

  // Rows with rare taps come first. They have the most taps, and their tiles should not start last.
  __device__ __forceinline__ uint32_t sort_key(uint32_t mask) const {
    MYOP_UNROLL
    for (int shift = 1; shift < kMaxBits; shift *= 2) mask ^= mask >> shift;
    return ~mask & ((1U << bits()) - 1);
  }

 private:
  int taps_;
  std::array<uint8_t, kMaxBits> bits_{};
};

}  // namespace myop::kernels::sparse
