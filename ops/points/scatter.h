// The backward pass of everything that gathers points.
#pragma once

#include "ops/common/indices.h"

namespace myop::points {

// Adds each of rows [B, R, C] to the points that its taps name, and returns the sums [B, points, C] in the
// accumulator type. The checked index has B * R * taps entries. So have the weights, which are contiguous and
// of the accumulator type; without them there is one tap. The rows may be some columns of a contiguous
// tensor.
at::Tensor scatter(const char* op, const at::Tensor& rows, const IndexArray& index, const at::Tensor& weights,
                   int64_t points);

}  // namespace myop::points
