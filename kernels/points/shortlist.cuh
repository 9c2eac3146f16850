// The best candidates that a warp has seen, sorted across its lanes.
#pragma once

#include "kernels/points/rank.cuh"

namespace myop::kernels {

// Every lane must make each call, with a candidate of its own.
template <class Key>
class Shortlist {
 public:
  // It keeps the `size` <= 32 first of the candidates that come before `none`, and is padded with that.
  __device__ Shortlist(int size, const Key& none) : size_(size), own_(none), bar_(none) {}

  // This lane's entry.
  __device__ const Key& own() const { return own_; }
  // What a candidate has to come before.
  __device__ const Key& bar() const { return bar_; }

  __device__ __forceinline__ void offer(Key candidate) {
    constexpr int kMostInsertions = 6;  // they cost as much as sorting
    uint32_t hopeful = lanes_where(candidate < bar_);
    if (min(__popc(hopeful), size_) > kMostInsertions) return merge(candidate);
    for (; hopeful != 0; hopeful = lanes_where(candidate < bar_)) {
      // The best goes in first, which raises the bar for the others.
      const auto [best, here] = warp_first(candidate);
      if (here) candidate = Key::last();
      const Key before = from_lane(own_, this_lane() - 1);
      if (best < own_) own_ = this_lane() > 0 && best < before ? before : best;
      bar_ = from_lane(own_, size_ - 1);
    }
  }

 private:
  // The last steps of a bitonic sort (Batcher 1968), on runs of `span` lanes.
  static __device__ __forceinline__ void finish_runs(Key& key, int span, bool rising) {
    MYOP_UNROLL
    for (int distance = span / 2; distance > 0; distance /= 2) {
      const Key other = from_lane(key, this_lane() ^ distance);
      if ((other < key) == (((this_lane() & distance) == 0) == rising)) key = other;
    }
  }

  __device__ __forceinline__ void merge(Key candidate) {
    MYOP_UNROLL
    for (int span = 2; span <= kWarpSize; span *= 2) finish_runs(candidate, span, (this_lane() & span) != 0);
    // The candidates now fall while the list rises, so the lesser of each pair are the first 32 of both.
    if (candidate < own_) own_ = candidate;
    finish_runs(own_, kWarpSize, /*rising=*/true);
    bar_ = from_lane(own_, size_ - 1);
  }

  int size_;
  Key own_;
  Key bar_;
};

}  // namespace myop::kernels
