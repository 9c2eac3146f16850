// The similarity of two pixels (Wang and Neumann 2018), and the links of a sweep's targets.
#pragma once

#include <array>
#include <cmath>
#include <type_traits>

#include "kernels/depth/windows.h"

namespace myop::kernels::depth {

template <class A>
struct Link {
  bool exists;
  Pixel source;
  A gap;  // alpha times the difference in depth, or 0 at a hole. In a forward sweep it is tap minus centre.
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

struct AxisLink {
  bool exists;
  bool has_depth;  // false also where the centre lies in the padding
  int source;
  unsigned depth;  // always inside the image
};

// A target's slots along one axis. Each link compares the depth at one fixed position with that at another:
// forward the centre with a tap, and backward the target itself with a window's centre. The constructor turns
// the direction into numbers, so that a link costs no branch.
class AxisLinks {
 public:
  MYOP_INLINE AxisLinks(const Axis& axis, bool backward, int target)
      : size_(axis.size),
        sources_(backward ? axis.windows : axis.size),
        source_step_(backward ? -axis.window_step : axis.dilation),
        tap_step_(backward ? axis.tap_step : 1),
        to_depth_(backward ? axis.centres() : Centres()),
        fixed_(backward ? target : axis.centres().of(target)) {
    const Tap first = backward ? axis.first_tap_on(target) : Tap{axis.start(target), 0};
    first_source_ = first.window;
    taps_left_ = axis.kernel > first.index ? axis.kernel - first.index : 0;
  }

  MYOP_INLINE AxisLink fixed() const { return with_depth(true, 0, fixed_); }

  MYOP_INLINE AxisLink at(unsigned slot) const {
    const unsigned source = first_source_ + slot * source_step_;
    const bool exists = both(source < sources_, slot * tap_step_ < taps_left_);
    const int linked = exists ? static_cast<int>(source) : 0;
    return with_depth(exists, linked, to_depth_.of(linked));
  }

 private:
  MYOP_INLINE AxisLink with_depth(bool exists, int source, unsigned position) const {
    return {exists, both(exists, position < size_), source, position < size_ ? position : size_ - 1};
  }

  unsigned size_;
  unsigned sources_;
  unsigned source_step_;
  unsigned tap_step_;
  Centres to_depth_;
  int fixed_;
  unsigned first_source_;
  unsigned taps_left_;
};

// The links of one target, for a depth of type D.
template <class A, class D>
struct TargetLinks {
  using Wide = std::common_type_t<A, D>;

  int64_t image;
  AxisLinks rows;
  AxisLinks columns;
  uint64_t width;
  const D* depths;
  Wide alpha;
  D fixed;
  bool has_fixed;

  MYOP_INLINE TargetLinks(const Sweep& sweep, Pixel target)
      : image(target.image),
        rows(sweep.windows.y, sweep.backward, target.y),
        columns(sweep.windows.x, sweep.backward, target.x),
        width(static_cast<unsigned>(sweep.windows.x.size)),
        depths(static_cast<const D*>(sweep.windows.depth) + image * sweep.windows.y.size * width),
        alpha(static_cast<Wide>(sweep.windows.alpha)),
        fixed(depth(rows.fixed(), columns.fixed())),
        has_fixed(both(rows.fixed().has_depth, columns.fixed().has_depth)) {}

  MYOP_INLINE D depth(const AxisLink& y, const AxisLink& x) const {
    return (depths + y.depth * width)[x.depth];
  }

  MYOP_INLINE Link<A> join(const AxisLink& y, const AxisLink& x, D other) const {
    const A gap = depth_gap<A, Wide>(alpha, fixed, other, both(has_fixed, both(y.has_depth, x.has_depth)));
    return {both(y.exists, x.exists), {image, y.source, x.source}, gap};
  }

  MYOP_INLINE Link<A> at(int row, int column) const {
    const AxisLink y = rows.at(row);
    const AxisLink x = columns.at(column);
    return join(y, x, depth(y, x));
  }

  // The loads of kBatch columns overlap.
  template <int kBatch, class Body>
  MYOP_INLINE void visit(const Sweep& sweep, int first_row, int row_step, const Body& body) const {
    MYOP_KEEP_LOOP
    for (int first = 0; first < sweep.slot_columns; first += kBatch) {
      std::array<AxisLink, kBatch> xs;
      MYOP_UNROLL
      for (int i = 0; i < kBatch; ++i) xs[i] = columns.at(first + i);
      MYOP_KEEP_LOOP
      for (int row = first_row; row < sweep.slot_rows; row += row_step) {
        const AxisLink y = rows.at(row);
        std::array<D, kBatch> others;
        MYOP_UNROLL
        for (int i = 0; i < kBatch; ++i) others[i] = depth(y, xs[i]);
        MYOP_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (first + i < sweep.slot_columns)
            body(int64_t{row} * sweep.slot_columns + first + i, join(y, xs[i], others[i]));
        }
      }
    }
  }
};

// Calls body(slot, link) for the slots of `target`: in every `row_step`th row of them, from `first_row`.
template <class A, class Body>
MYOP_INLINE void for_each_link(const Sweep& sweep, Pixel target, const Body& body, int first_row = 0,
                               int row_step = 1) {
  if (first_row >= sweep.slot_rows) return;
  if (sweep.windows.double_depth) {
    TargetLinks<A, double>(sweep, target).template visit<1>(sweep, first_row, row_step, body);
  } else {
    TargetLinks<A, float>(sweep, target).template visit<3>(sweep, first_row, row_step, body);
  }
}

template <class A>
MYOP_INLINE Link<A> link_in_slot(const Sweep& sweep, Pixel target, int64_t slot) {
  const auto row = static_cast<int>(slot / sweep.slot_columns);
  const auto column = static_cast<int>(slot % sweep.slot_columns);
  return sweep.windows.double_depth ? TargetLinks<A, double>(sweep, target).at(row, column)
                                    : TargetLinks<A, float>(sweep, target).at(row, column);
}

// What pooling divides a window by: its similarities, and 1 for each cell in the padding.
template <class A>
MYOP_INLINE A window_total(const Sweep& forward, Pixel window) {
  A total = 0;
  for_each_link<A>(forward, window,
                   [&](int64_t, const Link<A>& link) MYOP_INLINE_LAMBDA { total += similarity(link.gap); });
  return total;
}

}  // namespace myop::kernels::depth
