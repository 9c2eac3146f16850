// The best candidates that a warp has seen, sorted across its lanes.
#pragma once

#include "kernels/points/rank.cuh"

namespace myop::kernels::points {

// Every lane must make each call, with a candidate of its own.
template <class Key>
class TopK {
 public:
  // It keeps the `size` <= 32 first of the candidates that come before `none`, and is padded with that.
  __device__ TopK(int size, const Key& none) : size_(size), own_(none), threshold_(none) {}

  // This lane's entry.
  __device__ const Key& own() const { return own_; }
  // What a candidate has to come before.
  __device__ const Key& threshold() const { return threshold_; }

  __device__ __forceinline__ void offer(Key candidate) {
    constexpr int kMaxInsertions = 6;  // they cost as much as sorting
    uint32_t may_qualify = ballot(candidate < threshold_);
    if (min(__popc(may_qualify), size_) > kMaxInsertions) return merge(candidate);
    for (; may_qualify != 0; may_qualify = ballot(candidate < threshold_)) {
      // The best goes in first, which raises the threshold for the others.
      const auto [best, here] = warp_first(candidate);
      if (here) candidate = Key::last();
      const Key before = shuffle(own_, lane_id() - 1);
      if (best < own_) own_ = lane_id() > 0 && best < before ? before : best;
      threshold_ = shuffle(own_, size_ - 1);
    }
  }

 private:
  // The last steps of a bitonic sort (Batcher 1968), on runs of `span` lanes.
  static __device__ __forceinline__ void finish_runs(Key& key, int span, bool rising) {
    MYOP_UNROLL
    for (int distance = span / 2; distance > 0; distance /= 2) {
      const Key other = shuffle(key, lane_id() ^ distance);
      if ((other < key) == (((lane_id() & distance) == 0) == rising)) key = other;
    }
  }

  __device__ __forceinline__ void merge(Key candidate) {
    MYOP_UNROLL
    for (int span = 2; span <= kWarpSize; span *= 2) finish_runs(candidate, span, (lane_id() & span) != 0);
    // The candidates now fall while the list rises, so the lesser of each pair are the first 32 of both.
    if (candidate < own_) own_ = candidate;
    finish_runs(own_, kWarpSize, /*rising=*/true);
    threshold_ = shuffle(own_, size_ - 1);
  }

  int size_;
  Key own_;
  Key threshold_;
};

}  // namespace myop::kernels::points
