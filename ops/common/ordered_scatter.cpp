#include "ops/common/ordered_scatter.h"

#include <algorithm>

#include "kernels/common/ordered_scatter.h"
#include "ops/common/launch.h"

namespace myop {

void ordered_scatter(const char* op, const at::Tensor& targets, const at::Tensor& weights,
                     const at::Tensor& rows, const at::Tensor& out) {
  // ATen sorts fewer than 2^31 keys at a time, and takes several times their memory to do so.
  constexpr int64_t kMostEntries = int64_t{1} << 26;
  const int64_t chunk = std::max<int64_t>(kMostEntries / targets.size(1), 1);
  for (int64_t first = 0; first < targets.size(0); first += chunk) {
    const auto part = [&](const at::Tensor& tensor) { return tensor.slice(0, first, first + chunk); };
    const auto [sorted, order] =
        part(targets).flatten().sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
    const at::Tensor dense_rows = part(rows).contiguous();
    const kernels::OrderedScatterArgs args{.dtype = kernel_dtype(rows),
                                           .entries = sorted.numel(),
                                           .entries_per_row = targets.size(1),
                                           .channels = rows.size(1),
                                           .targets = sorted.const_data_ptr<int64_t>(),
                                           .order = order.const_data_ptr<int64_t>(),
                                           .weights = part(weights).const_data_ptr(),
                                           .rows = dense_rows.const_data_ptr(),
                                           .out = out.mutable_data_ptr()};
    launch_cuda(op, out.device(), [&](auto cuda) { kernels::ordered_scatter(cuda, args); });
  }
}

}  // namespace myop
