// Index tensors on their way to a kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "ops/common/check.h"

namespace myop {

// These check the values of an int32 or int64 tensor, and return it contiguous. A bad one raises on the CPU,
// and trips a device assertion on CUDA.

// Within [minimum, limit). An undefined tensor passes.
at::Tensor check_range(const char* op, Argument index, int64_t limit, int64_t minimum = 0);

// Rising from 0 to the total, and never falling.
at::Tensor check_offsets(const char* op, Argument offsets, int64_t total);

// Offsets that rise to the length of `order`, and its entries within [0, rows). On CUDA that is one launch.
std::pair<at::Tensor, at::Tensor> check_offsets_and_order(const char* op, Argument offsets, Argument order,
                                                          int64_t rows);

// Checks that `offsets` is a list of at least one index.
void check_offsets_shape(const Check& check, Argument offsets);

}  // namespace myop
