// The backward pass of everything that gathers rows.
#pragma once

#include <ATen/core/Tensor.h>

namespace myop::primitives {

// Adds each of rows [B, R, C] to the rows of sums [B, N, C] that its taps name, in a fixed order where torch
// asks for deterministic algorithms. The checked index has B * R * taps entries, which are -1 for none. So
// have the weights; without them there is one tap. They and the sums are contiguous and of the rows'
// accumulator type.
void scatter_add(const char* op, const at::Tensor& rows, const at::Tensor& index, const at::Tensor& weights,
                 const at::Tensor& sums);

// The same into zeros with N = `points`, which it returns.
at::Tensor scatter(const char* op, const at::Tensor& rows, const at::Tensor& index, const at::Tensor& weights,
                   int64_t points);

}  // namespace myop::primitives
