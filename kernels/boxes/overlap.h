// The IoU of 3D boxes, and its gradient.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"

namespace myop::kernels::boxes {

template <class Real>
struct BoxPairs {
  int64_t rows;
  int64_t columns;
  const Real* a;  // [rows, 7]
  const Real* b;  // [columns, 7]
  bool aligned;   // whether each row is paired only with the column of its number
  bool bev;       // whether the boxes are seen from above
};

// `out` is [rows, columns], or [rows] if aligned.
template <class Backend, class Real>
void box_iou(Backend backend, const BoxPairs<Real>& pairs, Real* out);

// The gradient to a, as [rows, 7]. That to b is the same with the roles exchanged, for which `grad` may be
// [columns, rows].
template <class Backend, class Real>
void box_iou_backward(Backend backend, const BoxPairs<Real>& pairs, const Real* grad, bool transposed,
                      Real* out);

}  // namespace myop::kernels::boxes
