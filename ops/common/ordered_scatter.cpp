#include "ops/common/ordered_scatter.h"

#include "kernels/common/ordered_scatter.h"
#include "ops/common/launch.h"

namespace myop {

void ordered_scatter(const char* op, const at::Tensor& targets, const at::Tensor& weights,
                     const at::Tensor& rows, const at::Tensor& out) {
  const auto [sorted, order] = targets.flatten().sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const at::Tensor dense_rows = rows.contiguous();
  const kernels::OrderedScatterArgs args{.dtype = kernel_dtype(rows),
                                         .entries = targets.numel(),
                                         .entries_per_row = targets.size(1),
                                         .channels = rows.size(1),
                                         .targets = sorted.const_data_ptr<int64_t>(),
                                         .order = order.const_data_ptr<int64_t>(),
                                         .weights = weights.const_data_ptr(),
                                         .rows = dense_rows.const_data_ptr(),
                                         .out = out.mutable_data_ptr()};
  launch_cuda(op, out.device(), [&](auto cuda) { kernels::ordered_scatter(cuda, args); });
}

}  // namespace myop
