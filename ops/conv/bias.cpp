#include "ops/conv/bias.h"

#include <ATen/ops/sum.h>

#include "kernels/conv/sum_channels.h"
#include "ops/common/partials.h"
#include "ops/conv/geometry.h"

namespace myop::conv {

void bias_gradient(const Tensor& grad, Tensor grad_bias) {
  if (grad.is_cuda()) {
    at::sum_out(grad_bias, grad, {0, 2, 3});
    return;
  }
  // On the CPU, at::sum's order of additions follows the threads.
  const Tensor images = grad.contiguous(format_for(is_channels_last(grad)));
  const Box box = all_pixels(grad);
  const int64_t wanted = std::min<int64_t>(kernels::ceil_div<int64_t>(box.pixels(), 1024), 64);
  const Tensor partials = new_partials(affordable_partials(wanted, grad_bias.numel()), grad_bias);
  launch_cpu([&](auto cpu) {
    sum_channels(cpu, kernels::conv::SumChannelsArgs{kernel_dtype(grad), grad.size(1), image_of(images), box,
                                                     partials.mutable_data_ptr(), partials.size(0)});
  });
  sum_partials(partials, grad_bias);
}

}  // namespace myop::conv
