// The geometry of a 2D convolution or pooling: its windows, and which pixels each gathers.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <vector>

#include "kernels/common/inline.h"

namespace myop::kernels::conv {

// Sides, with their padding, and options stay below this, so that coordinates need only 32 bits.
constexpr int64_t kMaxCoordinate = int64_t{1} << 30;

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

  // Up to `size` of them, from number `start` on.
  Range slice(int64_t start, int64_t size) const {
    return {static_cast<int>(first + start * step), static_cast<int>(std::min(size, count - start)), step};
  }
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
  int minimum = INT_MIN;
  int maximum = INT_MAX;

  MYOP_INLINE int of(int window) const {
    const int start = window * stride - padding;
    return ((start < minimum ? minimum : start) + (start + span > maximum ? maximum : start + span)) >> 1;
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

  // The numbers are below kMaxCoordinate, and a window fits.
  static Axis of(int64_t size, int64_t kernel, int64_t stride, int64_t padding, int64_t dilation,
                 bool clipped);

  MYOP_INLINE int start(int window) const { return window * stride - padding; }
  MYOP_INLINE int extent() const { return dilation * (kernel - 1) + 1; }

  MYOP_INLINE Centres centres() const {
    return {stride, padding, clipped ? kernel : extent() - 1, clipped ? 0 : INT_MIN,
            clipped ? size : INT_MAX};
  }

  // The lowest tap that lies on `position`, in a window that need not exist. Its index is at least `kernel`
  // if there is none. Pooling has no weights to keep its taps in step with, so with fewer windows than taps
  // on a position it starts at one that exists. Otherwise neighbouring positions read neighbouring windows.
  MYOP_INLINE Tap first_tap_on(int position) const {
    const int padded = position + padding;
    if (clipped && windows * stride < kernel && windows * stride <= padded)
      return {windows - 1, position - start(windows - 1)};
    if (stride == 1) return {padded, 0};
    if (dilation == 1) return {padded / stride, padded % stride};
    for (int index = 0; index < kernel && index < tap_step; ++index) {
      const int distance = padded - index * dilation;
      if (distance % stride == 0) return {distance / stride, index};
    }
    return {0, kernel};
  }

  // Which tap of that window lies on `position`.
  MYOP_INLINE int tap_on(int position, int window) const { return (position - start(window)) / dilation; }

  // The windows whose extent overlaps the input positions from `first` to `last`.
  MYOP_INLINE Range windows_over(int first, int last) const {
    const int min_start = first + padding - (extent() - 1);
    const int begin = min_start > 0 ? (min_start - 1) / stride + 1 : 0;
    const int reached = (last + padding) / stride + 1;
    const int end = reached < windows ? reached : windows;
    return {begin, end > begin ? end - begin : 0};
  }
};

struct Windows {
  Axis y;
  Axis x;

  MYOP_INLINE int64_t taps() const { return int64_t{y.kernel} * x.kernel; }
};

// A pass that computes each pixel of `targets` from the pixels that it gathers, one at each tap. Forward
// (fprop), a target is a window, and gathers the input under its taps. Backward (dgrad), a target is an input
// pixel, and gathers the windows that have a tap on it. So no pass has to scatter.
struct Geometry {
  Windows windows;
  Box targets;
  bool backward;
  int tap_rows;
  int tap_columns;

  // Over all windows.
  static Geometry fprop(const Windows& windows, int64_t images);
  // Turns that into the pass over all input pixels.
  void reverse();

  MYOP_INLINE int64_t taps() const { return int64_t{tap_rows} * tap_columns; }
  int source_size(const Axis& axis) const { return backward ? axis.windows : axis.size; }

  // The pixels that the pass may read.
  Box sources() const;
  // How many targets may be in a part that is to read at most `max_sources`, as far as a window's span
  // allows.
  int64_t pixels_within_sources(int64_t max_sources) const;
};

// The input positions with the same remainder by the stride lie under the same taps.
struct Phase {
  Range positions;
  int first_tap;
};

// Those that lie under any tap.
std::vector<Phase> phases_of(const Axis& axis);

// Of the fewest boxes of at most `max_pixels` that cover `whole`. No other is larger.
Box first_part(const Box& whole, int64_t max_pixels);

// Calls body(part) for those parts of the targets of a Geometry, or of a class derived from it.
template <class AnyGeometry, class Body>
void for_each_part(const AnyGeometry& whole, int64_t max_pixels, const Body& body) {
  const Box& all = whole.targets;
  const Box size = first_part(all, max_pixels);
  AnyGeometry part = whole;
  for (int64_t image = 0; image < all.images; image += size.images) {
    for (int64_t row = 0; row < all.rows.count; row += size.rows.count) {
      for (int64_t column = 0; column < all.columns.count; column += size.columns.count) {
        part.targets = {all.first_image + image, std::min(size.images, all.images - image),
                        all.rows.slice(row, size.rows.count), all.columns.slice(column, size.columns.count)};
        body(part);
      }
    }
  }
}

}  // namespace myop::kernels::conv
