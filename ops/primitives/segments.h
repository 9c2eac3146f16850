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

// Fills `out`, which has elements.
void apply_segments(const Segments& segments, const at::Tensor& values, const at::Tensor& out);

// The gradient to the values, of which the sum and the padding need only the shape. They have elements.
at::Tensor segments_gradient(const Segments& segments, const at::Tensor& values, const at::Tensor& grad);

}  // namespace myop::primitives
