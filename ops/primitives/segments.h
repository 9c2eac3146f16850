// The host side of everything that reduces or pads segments of rows.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "kernels/primitives/segments.h"

namespace myop::primitives {

using kernels::primitives::SegmentOp;

// Raises unless `reduce` is one of the four names.
SegmentOp reduction_named(const char* op, std::string_view reduce);

// With checked values. Without offsets, `order` is [segments, size] and its negative entries are skipped.
struct Segments {
  const char* op;
  SegmentOp kind;
  at::Tensor offsets;
  at::Tensor order;  // may be undefined
  int64_t size = 0;  // of a padded segment
};

// Fills `out`, which has elements, and for a maximum or minimum any int32 `marks` of the same shape.
void apply_segments(const Segments& segments, const at::Tensor& values, const at::Tensor& out,
                    const at::Tensor& marks = {});

// The gradient to the values, which have elements. Only their shape is needed, unless a maximum or minimum
// comes without its marks.
at::Tensor segments_gradient(const Segments& segments, const at::Tensor& values, const at::Tensor& grad,
                             const at::Tensor& marks = {});

}  // namespace myop::primitives
