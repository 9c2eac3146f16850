// How threads find their work in a batch of clouds whose sizes only the device knows.
#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/points/clouds.h"

namespace myop::kernels::points {

constexpr int kWarpShift = 5;

// The first of a cloud's tiles of 2^shift rows. A spare tile for each cloud stands in for a prefix sum.
template <class Integer>
__device__ __forceinline__ Integer first_tile(Integer cloud, Integer start, int shift) {
  return (start >> shift) + cloud;
}

struct Tile {
  int64_t cloud;
  int64_t start;  // the cloud's first row
  int64_t count;  // and its rows
  int64_t first;  // the tile's, within the cloud

  __device__ __forceinline__ bool is_empty() const { return first >= count; }
};

class Tiles {
 public:
  // Numbered by first_tile.
  Tiles(const Ranges& rows, int shift)
      : Tiles(rows, shift, rows.size + (int64_t{1} << shift), (rows.total >> shift) + rows.batch) {}

  // For tiles that index no array. Spare ones would load the multiprocessors unevenly, so padded clouds have
  // none.
  static Tiles to_launch(const Ranges& rows, int shift) {
    if (rows.offsets) return {rows, shift};
    const int64_t each = ceil_div(rows.size, int64_t{1} << shift);
    return {rows, shift, each << shift, each * rows.batch};
  }

  MYOP_INLINE int64_t count() const { return count_; }

  // For a kernel that gives each tile `threads` threads.
  unsigned blocks(int threads, int block_size = kBlockSize) const {
    return blocks_for(count() * threads, block_size);
  }

  // Those from count() on are empty.
  __device__ __forceinline__ Tile operator[](int64_t tile) const {
    if (!rows_.offsets) {
      const int64_t cloud = min(period_.divide(((tile + 1) << shift_) - 1), rows_.batch - 1);
      return {cloud, cloud * rows_.size, rows_.size, (tile - (cloud * period_.value >> shift_)) << shift_};
    }
    int64_t cloud = 0;
    for (int64_t end = rows_.batch; end - cloud > 1;) {
      const int64_t middle = (cloud + end) >> 1;
      (first_tile(middle, rows_.offsets[middle], shift_) <= tile ? cloud : end) = middle;
    }
    const int64_t start = rows_.start(cloud);
    return {cloud, start, rows_.count(cloud), (tile - first_tile(cloud, start, shift_)) << shift_};
  }

 private:
  Tiles(const Ranges& rows, int shift, int64_t period, int64_t count)
      : rows_(rows), period_(period), count_(count), shift_(shift) {}

  Ranges rows_;
  AnyDivisor period_;  // of padded clouds, in rows
  int64_t count_;
  int shift_;
};

}  // namespace myop::kernels::points
