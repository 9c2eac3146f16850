// How threads find their work in a batch of clouds whose sizes only the device knows.
#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/points/clouds.h"

namespace myop::kernels::points {

inline int64_t tune(const char* n, int64_t d) {
  const char* v = getenv(n);
  return v ? atoll(v) : d;
}  // TUNE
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
  Tiles(const Ranges& rows, int shift)
      : rows_(rows), period_(rows.size + (int64_t{1} << shift)), shift_(shift) {}

  MYOP_INLINE int64_t count() const { return (rows_.total >> shift_) + rows_.batch; }
  MYOP_INLINE int shift() const { return shift_; }

  // For a kernel that gives each tile `threads` threads.
  unsigned blocks(int threads, int block_size = kBlockSize) const {
    return blocks_for(count() * threads, block_size);
  }

  // Those from count() on are empty.
  __device__ __forceinline__ Tile operator[](int64_t tile) const {
    int64_t cloud = 0;
    if (rows_.offsets) {
      for (int64_t end = rows_.batch; end - cloud > 1;) {
        const int64_t middle = (cloud + end) >> 1;
        (first_tile(middle, rows_.offsets[middle], shift_) <= tile ? cloud : end) = middle;
      }
    } else {
      cloud = min(period_.divide(((tile + 1) << shift_) - 1), rows_.batch - 1);
    }
    const int64_t start = rows_.start(cloud);
    return {cloud, start, rows_.count(cloud), (tile - first_tile(cloud, start, shift_)) << shift_};
  }

 private:
  Ranges rows_;
  AnyDivisor period_;
  int shift_;
};

}  // namespace myop::kernels::points
