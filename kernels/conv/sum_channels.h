// The gradient to a convolution's bias, on the CPU.
#pragma once

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/conv/geometry.h"

namespace myop::kernels::conv {

struct SumChannelsArgs {
  DType dtype;
  int64_t channels;
  Image grad;  // contiguous or channels-last
  Box box;     // all of it
  void* sums;  // [partials, channels] of the accumulator type, which gain a share of the pixels each
  int64_t partials;
};

template <class Backend>
void sum_channels(Backend, const SumChannelsArgs& args);

}  // namespace myop::kernels::conv
