// Convolutions as implicit GEMMs. Row m of the result is the sum, over taps t, of the source row that m
// gathers at t times that tap's weights. Which row that is, a gather policy says: see gather.cuh and
// tiles_cpu.h.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/inline.h"

namespace myop::kernels::gemm {

struct Channels {
  int64_t groups;
  int64_t inputs;   // of a group, in the source
  int64_t outputs;  // of a group, in the target
};

// [groups, outputs, inputs, tap rows, tap columns], with strides in elements. Taps count row by row.
struct Weights {
  void* data;
  int64_t group_stride;
  int64_t output_stride;
  int64_t input_stride;
  int64_t tap_row_stride;
  int64_t tap_column_stride;
  int tap_columns;

  template <class Tap>
  MYOP_INLINE int64_t offset(int64_t group, int64_t output, int64_t input, Tap tap) const {
    return group * group_stride + output * output_stride + input * input_stride +
           tap / tap_columns * tap_row_stride + tap % tap_columns * tap_column_stride;
  }
};

enum class TensorCores { kNone, kMmaSync, kWgmma };

// What the code for the current device uses, which may have been compiled for an older one.
TensorCores tensor_cores(Cuda);

// The limits of the kernels on tensor cores. A block holds the gather entries of its rows in shared memory.
constexpr int64_t kMaxTaps = 49;
constexpr int64_t kMaxChannels = int64_t{1} << 24;

}  // namespace myop::kernels::gemm
