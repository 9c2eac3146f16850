// Reductions and copies of segments of rows, and their gradients.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/common/indices.h"

namespace myop::kernels::primitives {

enum class SegmentOp { kSum, kMean, kMax, kMin, kPad };

// Position p of the list stands for row order[p] of the values, and a segment is a range of positions.
struct Segments {
  SegmentOp op;
  DType dtype;
  int64_t rows;  // of the values
  int64_t channels;
  int64_t count;
  int64_t positions;
  Indices
      offsets;    // Without them, all segments are equally long, and negative entries of `order` are skipped.
  Indices order;  // Without it, a position is a row.
  int64_t size;   // of a segment without offsets, or else of a padded one

  MYOP_INLINE int64_t begin(int64_t segment) const { return offsets ? offsets[segment] : segment * size; }
  MYOP_INLINE int64_t row(int64_t position) const { return order ? order[position] : position; }
  MYOP_INLINE int64_t segment_of(int64_t position) const {
    return offsets ? find_segment(offsets, count, position) : position / size;
  }
  MYOP_INLINE bool selects() const { return op == SegmentOp::kMax || op == SegmentOp::kMin; }
  // Whether the gradient needs what segment_reduce found.
  MYOP_INLINE bool needs_marks() const { return selects() || (op == SegmentOp::kMean && !offsets); }
};

// For a maximum. The first NaN is never replaced.
template <class A>
MYOP_INLINE bool exceeds(A value, A best) {
  return !(value <= best) && best == best;  // NOLINT(misc-redundant-expression)
}

// Either result may be null, and both are [count, channels]. A mark is the chosen position within its
// segment, or for a mean the number of rows.
template <class Backend>
void segment_reduce(Backend backend, const Segments& segments, const void* values, void* out, int32_t* marks);

// To [count, size, channels].
template <class Backend>
void segment_pad(Backend backend, const Segments& segments, const void* values, void* out);

// The gradient of either to the values. With an order, `out` is of the accumulator type.
template <class Backend>
void segment_gradient(Backend backend, const Segments& segments, const void* grad, const int32_t* marks,
                      void* out, bool deterministic);

// The same from the values, which are read only if it needs marks.
template <class Backend>
void segment_backward(Backend backend, const Segments& segments, const void* values, const void* grad,
                      void* out, bool deterministic) {
  int32_t* marks = nullptr;
  if (segments.needs_marks()) {
    marks = backend.workspace.template take<int32_t>(segments.count * segments.channels);
    segment_reduce(backend, segments, values, nullptr, marks);
  }
  segment_gradient(backend, segments, grad, marks, out, deterministic);
}

}  // namespace myop::kernels::primitives
