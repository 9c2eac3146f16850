// The similarity of two pixels (Wang and Neumann 2018), and the gather entries of a pass's targets.
#pragma once

#include <array>
#include <cmath>
#include <type_traits>

#include "kernels/depth/depth.h"

namespace myop::kernels::depth {

template <class A>
struct Entry {
  bool exists;
  Pixel source;
  A gap;  // alpha times the difference in depth, or 0 at a hole. In a forward pass it is tap minus centre.
};

template <class A>
MYOP_INLINE A similarity(A gap) {
  return std::exp(-std::abs(gap));
}

// Unlike &&, this leaves the compiler no branch to make.
MYOP_INLINE bool both(bool first, bool second) {
  return (static_cast<int>(first) & static_cast<int>(second)) != 0;
}

// Two finite depths may differ by infinity, which an alpha of 0 must not turn into NaN.
template <class A, class Wide>
MYOP_INLINE A depth_gap(Wide alpha, Wide fixed, Wide other, bool both_exist) {
  const bool known = both(both(both_exist, alpha > 0), both(std::isfinite(fixed), std::isfinite(other)));
  return known ? static_cast<A>(alpha * (other - fixed)) : A{0};
}

struct AxisEntry {
  bool exists;
  bool has_depth;  // false also where the centre lies in the padding
  int source;
  unsigned depth;  // always inside the image
};

// A target's taps along one axis. Each entry compares the depth at one fixed position with that at another:
// forward the centre with a tap, and backward the target itself with a window's centre. The constructor turns
// the direction into numbers, so that an entry costs no branch.
class AxisEntries {
 public:
  MYOP_INLINE AxisEntries(const Axis& axis, bool backward, int target)
      : size_(axis.size),
        sources_(backward ? axis.windows : axis.size),
        source_step_(backward ? -axis.window_step : axis.dilation),
        tap_step_(backward ? axis.tap_step : 1),
        to_depth_(backward ? axis.centres() : conv::Centres()),
        fixed_(backward ? target : axis.centres().of(target)) {
    const conv::Tap first = backward ? axis.first_tap_on(target) : conv::Tap{axis.start(target), 0};
    first_source_ = first.window;
    taps_left_ = axis.kernel > first.index ? axis.kernel - first.index : 0;
  }

  MYOP_INLINE AxisEntry fixed() const { return with_depth(true, 0, fixed_); }

  MYOP_INLINE AxisEntry at(unsigned tap) const {
    const unsigned source = first_source_ + tap * source_step_;
    const bool exists = both(source < sources_, tap * tap_step_ < taps_left_);
    const int gathered = exists ? static_cast<int>(source) : 0;
    return with_depth(exists, gathered, to_depth_.of(gathered));
  }

 private:
  MYOP_INLINE AxisEntry with_depth(bool exists, int source, unsigned position) const {
    return {exists, both(exists, position < size_), source, position < size_ ? position : size_ - 1};
  }

  unsigned size_;
  unsigned sources_;
  unsigned source_step_;
  unsigned tap_step_;
  conv::Centres to_depth_;
  int fixed_;
  unsigned first_source_;
  unsigned taps_left_;
};

// The entries of one target, for a depth of type D.
template <class A, class D>
struct TargetEntries {
  using Wide = std::common_type_t<A, D>;

  int64_t image;
  AxisEntries rows;
  AxisEntries columns;
  uint64_t width;
  const D* depths;
  Wide alpha;
  D fixed;
  bool has_fixed;

  MYOP_INLINE TargetEntries(const Geometry& geometry, Pixel target)
      : image(target.image),
        rows(geometry.windows.y, geometry.backward, target.y),
        columns(geometry.windows.x, geometry.backward, target.x),
        width(static_cast<unsigned>(geometry.windows.x.size)),
        depths(static_cast<const D*>(geometry.depth.data) + image * geometry.windows.y.size * width),
        alpha(static_cast<Wide>(geometry.depth.alpha)),
        fixed(depth(rows.fixed(), columns.fixed())),
        has_fixed(both(rows.fixed().has_depth, columns.fixed().has_depth)) {}

  MYOP_INLINE D depth(const AxisEntry& y, const AxisEntry& x) const {
    return (depths + y.depth * width)[x.depth];
  }

  MYOP_INLINE Entry<A> join(const AxisEntry& y, const AxisEntry& x, D other) const {
    const A gap = depth_gap<A, Wide>(alpha, fixed, other, both(has_fixed, both(y.has_depth, x.has_depth)));
    return {both(y.exists, x.exists), {image, y.source, x.source}, gap};
  }

  MYOP_INLINE Entry<A> at(int row, int column) const {
    const AxisEntry y = rows.at(row);
    const AxisEntry x = columns.at(column);
    return join(y, x, depth(y, x));
  }

  // The loads of kBatch columns overlap.
  template <int kBatch, class Body>
  MYOP_INLINE void visit(const Geometry& geometry, int first_row, int row_step, const Body& body) const {
    MYOP_KEEP_LOOP
    for (int first = 0; first < geometry.tap_columns; first += kBatch) {
      std::array<AxisEntry, kBatch> xs;
      MYOP_UNROLL
      for (int i = 0; i < kBatch; ++i) xs[i] = columns.at(first + i);
      MYOP_KEEP_LOOP
      for (int row = first_row; row < geometry.tap_rows; row += row_step) {
        const AxisEntry y = rows.at(row);
        std::array<D, kBatch> others;
        MYOP_UNROLL
        for (int i = 0; i < kBatch; ++i) others[i] = depth(y, xs[i]);
        MYOP_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (first + i < geometry.tap_columns)
            body(int64_t{row} * geometry.tap_columns + first + i, join(y, xs[i], others[i]));
        }
      }
    }
  }
};

// Calls body(tap, entry) for the taps of `target`: in every `row_step`th row of them, from `first_row`.
template <class A, class Body>
MYOP_INLINE void for_each_entry(const Geometry& geometry, Pixel target, const Body& body, int first_row = 0,
                                int row_step = 1) {
  if (first_row >= geometry.tap_rows) return;
  if (geometry.depth.is_double) {
    TargetEntries<A, double>(geometry, target).template visit<1>(geometry, first_row, row_step, body);
  } else {
    TargetEntries<A, float>(geometry, target).template visit<3>(geometry, first_row, row_step, body);
  }
}

template <class A>
MYOP_INLINE Entry<A> entry_at_tap(const Geometry& geometry, Pixel target, int64_t tap) {
  const auto row = static_cast<int>(tap / geometry.tap_columns);
  const auto column = static_cast<int>(tap % geometry.tap_columns);
  return geometry.depth.is_double ? TargetEntries<A, double>(geometry, target).at(row, column)
                                  : TargetEntries<A, float>(geometry, target).at(row, column);
}

// What pooling divides a window by: its similarities, and 1 for each cell in the padding.
template <class A>
MYOP_INLINE A window_total(const Geometry& forward, Pixel window) {
  A total = 0;
  for_each_entry<A>(forward, window, [&](int64_t, const Entry<A>& entry) MYOP_INLINE_LAMBDA {
    total += similarity(entry.gap);
  });
  return total;
}

}  // namespace myop::kernels::depth
