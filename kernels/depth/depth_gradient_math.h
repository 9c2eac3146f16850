// The two steps from a loss's derivatives by the similarities to its derivatives by the depth.
#pragma once

#include <algorithm>

#include "kernels/depth/depth.h"
#include "kernels/depth/entries_math.h"

namespace myop::kernels::depth {

// Turns one window's column of the table into derivatives by the depth under each tap, and in the last row,
// by the depth at its centre.
template <class A>
MYOP_INLINE void differentiate_window(const DepthGradientArgs& args, int64_t index) {
  const Geometry& geometry = args.geometry;
  const int64_t count = geometry.targets.pixels();
  const Pixel window = geometry.targets.pixel(index);
  A* column = static_cast<A*>(args.table) + index;

  // In pooling a similarity also enters the divisor.
  A total = 1;
  A mean = 0;
  if (args.pooling) {
    total = window_total<A>(geometry, window);
    for (int64_t tap = 0; tap < geometry.taps(); ++tap) mean += column[tap * count];
    mean /= total;
  }

  const A rate = static_cast<A>(geometry.depth.alpha) / total;
  A by_centre = 0;
  for_each_entry<A>(geometry, window, [&](int64_t tap, const Entry<A>& entry) MYOP_INLINE_LAMBDA {
    A& cell = column[tap * count];
    const A change = args.pooling ? cell - similarity(entry.gap) * mean : cell;
    cell = entry.gap == 0 ? A{0} : (entry.gap > 0 ? -rate : rate) * change;
    by_centre -= cell;
  });
  column[geometry.taps() * count] = by_centre;
}

// Adds to one pixel of the gradient what the table holds for it.
template <class A>
MYOP_INLINE void collect_pixel(const DepthGradientArgs& args, int64_t index) {
  const Windows& windows = args.geometry.windows;
  const Box& box = args.geometry.targets;
  const Pixel pixel = args.reached.pixel(index);
  const auto* table = static_cast<const A*>(args.table);

  // Calls body(window, its tap on the position or else -1, whether the position is its centre).
  const auto for_each_window = [](const Axis& axis, Range own, int position, const auto& body) {
    if (axis.dilation == 1) {
      const Range over = axis.windows_over(position, position);
      const int end = std::min(over.first + over.count, own.first + own.count);
      for (int window = std::max(over.first, own.first); window < end; ++window)
        body(window, position - axis.start(window), axis.centres().of(window) == position);
      return;
    }
    // Most windows over the position have it in a gap. Only their centre may lie there.
    const int middle = (axis.extent() - 1) / 2;
    for (int tap = middle % axis.dilation == 0 ? 0 : -1; tap < axis.kernel; ++tap) {
      const int distance = tap < 0 ? middle : tap * axis.dilation;
      const int start = position + axis.padding - distance;
      const int window = start / axis.stride;
      if (start % axis.stride == 0 && window >= own.first && window < own.first + own.count)
        body(window, tap, distance == middle);
    }
  };

  A sum = 0;
  for_each_window(windows.y, box.rows, pixel.y, [&](int y, int row, bool centre_row) {
    for_each_window(windows.x, box.columns, pixel.x, [&](int x, int column, bool centre_column) {
      const A* cells = table + box.index({pixel.image, y, x});
      if (row >= 0 && column >= 0) sum += cells[(int64_t{row} * windows.x.kernel + column) * box.pixels()];
      if (centre_row && centre_column) sum += cells[windows.taps() * box.pixels()];
    });
  });
  args.gradient.channel<A>(0)[args.gradient.offset(pixel)] += sum;
}

}  // namespace myop::kernels::depth
