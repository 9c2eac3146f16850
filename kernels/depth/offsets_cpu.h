// Vectors across the pixels of a plane, which take one access wherever those pixels are consecutive.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/common/cpu/simd.h"

namespace myop::kernels::depth {
inline namespace CPU_CAPABILITY {

// Rows of offsets into an image, one for each pixel of a tile, or -1.
template <class A>
class Offsets {
 public:
  static constexpr int kLanes = Vec<A>::size();

  void resize(int64_t rows, int64_t padded_pixels) {
    stride_ = padded_pixels;
    offsets_.assign(rows * stride_, -1);
    starts_.resize(rows * stride_ / kLanes);
  }

  MYOP_INLINE int64_t* operator[](int64_t row) { return offsets_.data() + row * stride_; }
  MYOP_INLINE const int64_t* operator[](int64_t row) const { return offsets_.data() + row * stride_; }

  // Finds the vectors that one access covers. It may pass over lanes without an offset, but only up to `end`.
  void find_runs(int64_t end) {
    for (size_t vector = 0; vector < starts_.size(); ++vector) {
      const int64_t* lanes = offsets_.data() + vector * kLanes;
      const int64_t* first = std::find_if(lanes, lanes + kLanes, [](int64_t offset) { return offset >= 0; });
      const int64_t start = first == lanes + kLanes ? 0 : *first - (first - lanes);
      int strays = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        strays += static_cast<int>(lanes[lane] >= 0) & static_cast<int>(lanes[lane] != start + lane);
      starts_[vector] = strays == 0 && start + kLanes <= end ? start : -1;
      if (strays == kLanes - 1 && std::count(lanes, lanes + kLanes, lanes[0]) == kLanes)
        starts_[vector] = kRepeated;
    }
  }

  MYOP_INLINE int64_t start(int64_t row, int64_t pixel) const {
    return starts_[static_cast<size_t>(row * stride_ + pixel) / kLanes];
  }

  // The vector of pixels from `pixel` on. A lane without an offset holds anything.
  template <class T>
  MYOP_INLINE Vec<A> load(const T* plane, int64_t row, int64_t pixel) const {
    const int64_t first = start(row, pixel);
    if (first == kRepeated) return Vec<A>(cast<A>(plane[(*this)[row][pixel]]));
    return first >= 0 ? AllLanes<A>().load(plane + first) : gather(plane, (*this)[row] + pixel);
  }

  // For a single row, in which only the last pixels lack an offset.
  template <class T>
  MYOP_INLINE void store(T* plane, int64_t pixel, const Vec<A>& values) const {
    const int64_t first = start(0, pixel);
    const int64_t* offsets = offsets_.data() + pixel;
    if (first >= 0 && offsets[kLanes - 1] >= 0) return AllLanes<A>().store(plane + first, values);
    std::array<A, kLanes> lanes;
    values.store(lanes.data());
    for (int lane = 0; lane < kLanes && offsets[lane] >= 0; ++lane)
      plane[offsets[lane]] = cast<T>(lanes[lane]);
  }

 private:
  // The start of a vector whose lanes all have one offset, as under a wide window.
  static constexpr int64_t kRepeated = INT64_MIN;

  template <class T>
  static Vec<A> gather(const T* plane, const int64_t* offsets) {
    std::array<A, kLanes> lanes;
    MYOP_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] = cast<A>(plane[std::max<int64_t>(offsets[lane], 0)]);
    return Vec<A>::loadu(lanes.data());
  }

  std::vector<int64_t> offsets_;
  std::vector<int64_t> starts_;  // negative for a vector that has to be gathered
  int64_t stride_ = 0;
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::depth
