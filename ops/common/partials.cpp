#include "ops/common/partials.h"

#include <ATen/ops/sum.h>

#include <algorithm>

#include "ops/common/launch.h"

namespace myop {

int64_t affordable_partials(int64_t wanted, int64_t elements) {
  constexpr int64_t kMaxElements = int64_t{1} << 22;
  return std::max<int64_t>(std::min(wanted, kMaxElements / std::max<int64_t>(elements, 1)), 1);
}

at::Tensor new_partials(int64_t count, const at::Tensor& gradient) {
  if (count == 1 && gradient.scalar_type() == accumulator_type(gradient))
    return gradient.view({1, -1}).zero_();
  return new_output({count, gradient.numel()}, gradient.options().dtype(accumulator_type(gradient))).zero_();
}

void sum_partials(const at::Tensor& partials, at::Tensor gradient) {
  if (partials.is_alias_of(gradient)) return;
  gradient = gradient.view(-1);
  if (partials.is_cuda() && partials.size(0) > 1) {
    if (partials.dtype() == gradient.dtype()) {
      at::sum_out(gradient, partials, 0);
    } else {
      gradient.copy_(partials.sum(0));
    }
    return;
  }
  // On the CPU, at::sum's order of additions follows the threads.
  for (int64_t count = partials.size(0); count > 1; count -= count / 2) {
    partials.narrow(0, 0, count / 2).add_(partials.narrow(0, count - count / 2, count / 2));
  }
  gradient.copy_(partials[0]);
}

}  // namespace myop
