// A scatter-add in a fixed order, for backward passes in deterministic mode. CUDA only.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"

namespace myop::kernels {

// Entry e adds weights[e] times row e / entries_per_row of `rows` to its target row of `out`.
struct OrderedScatterArgs {
  DType dtype;  // of rows; weights and out have its accumulator type
  int64_t entries;
  int64_t entries_per_row;
  int64_t channels;
  const int64_t* targets;  // [entries], sorted; a negative target is skipped
  const int64_t* order;    // [entries]: the entry that each sorted target belongs to
  const void* weights;     // [entries]
  const void* rows;        // [entries / entries_per_row, channels]
  void* out;               // [targets, channels]
};

void ordered_scatter(Cuda cuda, const OrderedScatterArgs& args);

}  // namespace myop::kernels
