// Candidates as unsigned words that sort like them, so that a warp finds its best in one instruction a word.
#pragma once

#include <array>

#include "kernels/common/cuda/warp.cuh"

namespace myop::kernels::points {

// The minimum comes first, and the first word counts most.
template <int kWords>
struct Rank {
  std::array<uint32_t, kWords> words;

  static __device__ __forceinline__ Rank last() {
    Rank rank;
    MYOP_UNROLL
    for (uint32_t& word : rank.words) word = UINT32_MAX;
    return rank;
  }

  __device__ __forceinline__ int32_t index() const { return static_cast<int32_t>(words[kWords - 1]); }

  __device__ __forceinline__ bool operator<(const Rank& other) const {
    if constexpr (kWords == 1) {
      return words[0] < other.words[0];
    } else if constexpr (kWords == 2) {
      return head() < other.head();
    } else {
      return head() < other.head() || (head() == other.head() && words[2] < other.words[2]);
    }
  }

  __device__ __forceinline__ uint64_t head() const { return uint64_t{words[0]} << 32 | words[1]; }
};

template <class Real>
using DistanceRank = Rank<sizeof(Real) / 4 + 1>;

// By rising distance, which is not negative, and then by index. NaN comes after infinity.
__device__ __forceinline__ Rank<2> nearest_first(float dist2, int32_t index) {
  return {{__float_as_uint(dist2), static_cast<uint32_t>(index)}};
}

__device__ __forceinline__ Rank<3> nearest_first(double dist2, int32_t index) {
  return {{static_cast<uint32_t>(__double2hiint(dist2)), static_cast<uint32_t>(__double2loint(dist2)),
           static_cast<uint32_t>(index)}};
}

__device__ __forceinline__ float distance_in(const Rank<2>& rank) {
  return __uint_as_float(rank.words[0]);
}

__device__ __forceinline__ double distance_in(const Rank<3>& rank) {
  return __hiloint2double(static_cast<int>(rank.words[0]), static_cast<int>(rank.words[1]));
}

// By falling distance, and then by index. Negative distances come last.
template <class Real>
__device__ __forceinline__ DistanceRank<Real> farthest_first(Real dist2, int32_t index) {
  DistanceRank<Real> rank = nearest_first(dist2, index);
  rank.words[0] ^= INT32_MAX;
  if constexpr (sizeof(Real) == 8) rank.words[1] = ~rank.words[1];
  return rank;
}

template <int kWords>
struct Winner {
  Rank<kWords> rank;
  bool here;  // whether this lane holds it
};

template <int kWords>
__device__ __forceinline__ Winner<kWords> warp_first(const Rank<kWords>& rank) {
  Winner<kWords> winner{.here = true};
  MYOP_UNROLL
  for (int i = 0; i < kWords; ++i) {
    winner.rank.words[i] = warp_min(winner.here ? rank.words[i] : UINT32_MAX);
    winner.here &= rank.words[i] == winner.rank.words[i];
  }
  return winner;
}

}  // namespace myop::kernels::points
