// The scatter-add that CUDA backward passes use in deterministic mode, in place of atomics.
#pragma once

#include <ATen/core/Tensor.h>

namespace myop {

// Adds to out[t] the sum of weights[n, k] * rows[n] over all targets[n, k] = t, in the order of n and k.
// targets is int64 [N, K] and negative for none; weights [N, K] and out [T, F] are contiguous and have the
// accumulator type of rows [N, F].
void ordered_scatter(const char* op, const at::Tensor& targets, const at::Tensor& weights,
                     const at::Tensor& rows, const at::Tensor& out);

}  // namespace myop
