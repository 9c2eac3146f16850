// Sites on a grid of one to four axes, and the windows that join two grids. All have four axes here, of which
// the leading ones may have size 1. Sizes, strides, paddings and a window's extent are at most 2^29.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/indices.h"

namespace myop::kernels::sparse {

constexpr int kAxes = 4;
using Coordinates = std::array<int32_t, kAxes>;

struct Site {
  static constexpr int32_t kPadding = -1;
  static constexpr int32_t kOffGrid = -2;

  int32_t batch;  // or one of those
  Coordinates at;
};

struct Grid {
  int dims;
  int32_t batch_size;
  Coordinates shape;

  MYOP_INLINE uint64_t cells() const { return key({batch_size, {}}); }

  // Keys sort as the sites do.
  MYOP_INLINE uint64_t key(const Site& site) const {
    uint64_t key = site.batch;
    MYOP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) key = key * shape[axis] + site.at[axis];
    return key;
  }

  MYOP_INLINE Site site(uint64_t key) const {
    Site site{};
    MYOP_UNROLL
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const uint64_t rest = key >> 32 == 0 ? static_cast<uint32_t>(key) / shape[axis] : key / shape[axis];
      site.at[axis] = static_cast<int32_t>(key - rest * shape[axis]);
      key = rest;
    }
    site.batch = static_cast<int32_t>(key);
    return site;
  }

  // As a row of indices [rows, 1 + dims].
  MYOP_INLINE void store(const Site& site, int32_t* indices, int64_t row) const {
    int32_t* to = indices + row * (1 + dims);
    to[0] = site.batch;
    MYOP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis >= kAxes - dims) to[1 + axis - (kAxes - dims)] = site.at[axis];
    }
  }
};

struct Sites {
  Grid grid;
  Indices indices;  // [count, 1 + dims]
  int64_t count;

  MYOP_INLINE Site operator[](int64_t row) const {
    const int64_t first = row * (1 + grid.dims);
    const int64_t batch = indices[first];
    bool inside = batch >= 0 && batch < grid.batch_size;
    Site site{};
    MYOP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t at = axis >= kAxes - grid.dims ? indices[first + 1 + axis - (kAxes - grid.dims)] : 0;
      inside &= static_cast<uint64_t>(at) < static_cast<uint64_t>(grid.shape[axis]);
      site.at[axis] = static_cast<int32_t>(at);
    }
    site.batch = batch == -1 ? Site::kPadding : Site::kOffGrid;
    if (inside) site.batch = static_cast<int32_t>(batch);
    return site;
  }
};

// A fine coordinate x meets a coarse one y at tap k where x = y * stride - padding + k * dilation. The input
// is the fine side, unless the layer is transposed.
struct Window {
  Coordinates size;
  Coordinates stride;
  Coordinates padding;
  Coordinates dilation;
  Coordinates period;  // of the taps that one input reaches
  Coordinates step;    // from one of its outputs to the next
  bool transposed;

  MYOP_INLINE int taps() const { return size[0] * size[1] * size[2] * size[3]; }

  // The most outputs that one input has.
  MYOP_INLINE int64_t max_outputs() const {
    int64_t outputs = 1;
    for (int axis = 0; axis < kAxes; ++axis) outputs *= ceil_div(size[axis], period[axis]);
    return outputs;
  }

  // From a site of a submanifold layer to its neighbour.
  MYOP_INLINE Coordinates offset(int tap) const {
    Coordinates offset{};
    MYOP_UNROLL
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      offset[axis] = (tap % size[axis] - size[axis] / 2) * dilation[axis];
      tap /= size[axis];
    }
    return offset;
  }

  // The taps from `first` on, a period apart, reach the outputs from `output` on, a step apart.
  struct Reach {
    int32_t first;
    int32_t output;
  };

  MYOP_INLINE Reach reach(int axis, int32_t at) const {
    if (transposed) return {0, at * stride[axis] - padding[axis]};
    for (int32_t tap = 0; tap < period[axis] && tap < size[axis]; ++tap) {
      const int32_t rest = at + padding[axis] - tap * dilation[axis];
      const int32_t output = rest / stride[axis];
      if (output * stride[axis] == rest) return {tap, output};
    }
    return {size[axis], 0};
  }

  // Calls body(tap, key) for each site of `grid` that the input reaches, by rising tap.
  template <class Body>
  MYOP_INLINE void for_each_output(const Site& input, const Grid& grid, const Body& body) const {
    std::array<Reach, kAxes> reaches;
    MYOP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) reaches[axis] = reach(axis, input.at[axis]);
    walk<0>(reaches, grid, 0, input.batch, body);
  }

 private:
  template <int kAxis, class Body>
  MYOP_INLINE void walk(const std::array<Reach, kAxes>& reaches, const Grid& grid, int tap, uint64_t key,
                        const Body& body) const {
    if constexpr (kAxis == kAxes) {
      body(tap, key);
    } else {
      int64_t output = reaches[kAxis].output;
      const int32_t end = size[kAxis];
      MYOP_KEEP_LOOP
      for (int32_t own = reaches[kAxis].first; own < end; own += period[kAxis], output += step[kAxis]) {
        if (output >= 0 && output < grid.shape[kAxis])
          walk<kAxis + 1>(reaches, grid, tap * size[kAxis] + own, key * grid.shape[kAxis] + output, body);
      }
    }
  }
};

// Whether the site, moved by `offset`, is still on the grid.
MYOP_INLINE bool stays_inside(const Site& site, const Coordinates& offset, const Grid& grid) {
  bool inside = true;
  MYOP_UNROLL
  for (int axis = 0; axis < kAxes; ++axis)
    inside &= static_cast<uint32_t>(site.at[axis] + offset[axis]) < static_cast<uint32_t>(grid.shape[axis]);
  return inside;
}

}  // namespace myop::kernels::sparse
