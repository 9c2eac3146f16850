// Large windows without tables go to FlashAttention, torch's or cuDNN's, which needs them all equally long.
// Only the device knows whether they are. So it is called as if they were, and myop's kernels then redo the
// windows that are not.
#pragma once

#include "ops/attention/window.h"

namespace myop::attention {

// The length that the windows would have, or 0 if the call does not suit.
int64_t flash_window(const WindowInputs& inputs);

// Like attend().
std::tuple<Tensor, Tensor> flash_attend(const WindowInputs& inputs, int64_t window);

// To q, k and v.
std::array<Tensor, 3> flash_backward(const Tensor& grad, const Tensor& out, const Tensor& lse,
                                     const WindowInputs& inputs, int64_t window);

}  // namespace myop::attention
