// The geometry of a depth-aware operator: its windows, and which pixels each joins.
#pragma once

#include <climits>
#include <cstdint>

#include "kernels/common/inline.h"

namespace myop::kernels::depth {

// Sides, with their padding, and options stay below this, so that coordinates need only 32 bits.
constexpr int64_t kMostCoordinate = int64_t{1} << 30;

struct Pixel {
  int64_t image;
  int y;
  int x;
};

// A [B, C, H, W] tensor, with its strides in elements.
struct Image {
  void* data = nullptr;
  int64_t image_stride = 0;
  int64_t channel_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t origin = 0;  // for a tensor that holds only a part of the pixels, the offset of its first

  MYOP_INLINE int64_t offset(Pixel pixel) const {
    return pixel.image * image_stride + pixel.y * row_stride + pixel.x * column_stride - origin;
  }
  template <class T>
  MYOP_INLINE T* channel(int64_t index) const {
    return static_cast<T*>(data) + index * channel_stride;
  }
};

struct Range {
  int first = 0;
  int count = 0;
  int step = 1;
};

// Some rows and columns of some images. Its pixels are numbered row by row.
struct Box {
  int64_t first_image = 0;
  int64_t images = 0;
  Range rows;
  Range columns;

  MYOP_INLINE int64_t pixels() const { return images * rows.count * columns.count; }

  MYOP_INLINE Pixel pixel(int64_t index) const {
    const int64_t line = index / columns.count;
    const int64_t image = line / rows.count;
    return {first_image + image, rows.first + static_cast<int>(line - image * rows.count) * rows.step,
            columns.first + static_cast<int>(index - line * columns.count) * columns.step};
  }

  MYOP_INLINE Pixel after(Pixel pixel) const {
    const auto last = [](Range range) { return range.first + (range.count - 1) * range.step; };
    if (pixel.x < last(columns)) return {pixel.image, pixel.y, pixel.x + columns.step};
    if (pixel.y < last(rows)) return {pixel.image, pixel.y + rows.step, columns.first};
    return {pixel.image + 1, rows.first, columns.first};
  }

  // The inverse of pixel(), for a box without gaps.
  MYOP_INLINE int64_t index(Pixel pixel) const {
    return ((pixel.image - first_image) * rows.count + (pixel.y - rows.first)) * columns.count +
           (pixel.x - columns.first);
  }
};

// One tap of one window, along one axis.
struct Tap {
  int window;
  int index;
};

// From a window to the middle of its span, once that is clipped. By default it changes nothing.
struct Centres {
  int stride = 1;
  int padding = 0;
  int span = 0;
  int least = INT_MIN;
  int most = INT_MAX;

  MYOP_INLINE int of(int window) const {
    const int start = window * stride - padding;
    return ((start < least ? least : start) + (start + span > most ? most : start + span)) >> 1;
  }
};

struct Axis {
  int size;     // of the input
  int windows;  // the size of the output
  int kernel;
  int stride;
  int padding;
  int dilation;
  bool clipped;  // whether the centre is that of the window's part inside the image, as in pooling
  // The taps that lie on one input position follow each other at these distances.
  int tap_step;
  int window_step;

  MYOP_INLINE int start(int window) const { return window * stride - padding; }
  MYOP_INLINE int extent() const { return dilation * (kernel - 1) + 1; }

  MYOP_INLINE Centres centres() const {
    return {stride, padding, clipped ? kernel : extent() - 1, clipped ? 0 : INT_MIN,
            clipped ? size : INT_MAX};
  }

  // The lowest tap that lies on `position`, in a window that need not exist. Its index is at least `kernel`
  // if there is none.
  MYOP_INLINE Tap first_tap_on(int position) const {
    const int padded = position + padding;
    if (stride == 1) return {padded, 0};
    if (dilation == 1) return {padded / stride, padded % stride};
    for (int index = 0; index < kernel && index < tap_step; ++index) {
      const int distance = padded - index * dilation;
      if (distance % stride == 0) return {distance / stride, index};
    }
    return {0, kernel};
  }

  // The windows whose extent overlaps the input positions from `first` to `last`.
  MYOP_INLINE Range windows_over(int first, int last) const {
    const int least_start = first + padding - (extent() - 1);
    const int begin = least_start > 0 ? (least_start - 1) / stride + 1 : 0;
    const int reached = (last + padding) / stride + 1;
    const int end = reached < windows ? reached : windows;
    return {begin, end > begin ? end - begin : 0};
  }
};

struct Windows {
  Axis y;
  Axis x;
  const void* depth;  // contiguous floats or doubles
  bool double_depth;
  double alpha;

  MYOP_INLINE int64_t taps() const { return int64_t{y.kernel} * x.kernel; }
};

// A pass that computes each pixel of `targets` from the pixels that it is linked to, one in each slot.
// Forward, a target is a window, and its slots hold the input under its taps. Backward, a target is an input
// pixel, and its slots hold the windows that have a tap on it. So no pass has to scatter.
struct Sweep {
  Windows windows;
  Box targets;
  bool backward;
  int slot_rows;
  int slot_columns;

  MYOP_INLINE int64_t slots() const { return int64_t{slot_rows} * slot_columns; }
};

}  // namespace myop::kernels::depth
