// Gathers of rows with weights, and their two derivatives: a scatter-add and a dot product.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/common/indices.h"

namespace myop::kernels::primitives {

// Each row of the result has `taps` taps into the points of its cloud. A tap of -1 counts for nothing.
struct Taps {
  DType dtype;  // of the features and the rows
  int64_t batch;
  int64_t points;  // of each cloud
  int64_t rows;    // likewise
  int64_t taps;
  int64_t channels;
  Indices index;        // [batch, rows, taps]
  const void* weights;  // likewise, in the accumulator type. Null for a single tap that copies.
};

// From features [batch, points, channels] to rows [batch, rows, channels]. On CUDA it checks the indices,
// and fails with the message `bad_index`.
template <class Backend>
void gather(Backend backend, const Taps& taps, const void* features, void* rows, const char* bad_index);

// Adds the rows, which are `stride` elements apart, to sums [batch, points, channels] of the accumulator
// type.
template <class Backend>
void scatter_add(Backend backend, const Taps& taps, const void* rows, int64_t stride, void* sums,
                 bool deterministic);

// The dot product of each tap's features with its row, as [batch, rows, taps] of the accumulator type.
template <class Backend>
void dot_gathered(Backend backend, const Taps& taps, const void* features, const void* rows, void* dots);

}  // namespace myop::kernels::primitives
