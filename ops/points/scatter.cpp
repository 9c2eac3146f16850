#include "ops/points/scatter.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include "kernels/points/gather.h"
#include "ops/common/launch.h"
#include "ops/common/ordered_scatter.h"

namespace myop::points {

at::Tensor scatter(const char* op, const at::Tensor& rows, const IndexArray& index, const at::Tensor& weights,
                   int64_t points) {
  const int64_t batch = rows.size(0);
  const int64_t channels = rows.size(2);
  at::Tensor sums =
      new_output({batch, points, channels}, rows.options().dtype(accumulator_type(rows))).zero_();
  if (!has_elements(sums) || !index.view()) return sums;
  const at::Tensor flat = rows.view({-1, channels});
  const int64_t taps = index.tensor().numel() / flat.size(0);

  if (rows.is_cuda() && at::globalContext().deterministicAlgorithms()) {
    const at::Tensor within = index.tensor().view({batch, -1});
    const at::Tensor starts = at::arange(0, batch * points, points, within.options().dtype(at::kLong));
    const at::Tensor targets =
        within.add(starts.unsqueeze(1)).masked_fill_(within.lt(0), -1).view({-1, taps});
    ordered_scatter(op, targets,
                    weights.defined() ? weights.view({-1, taps}) : at::ones(targets.sizes(), sums.options()),
                    flat, sums);
    return sums;
  }
  const kernels::Taps args{.dtype = kernel_dtype(rows),
                           .batch = batch,
                           .points = points,
                           .rows = rows.size(1),
                           .taps = taps,
                           .channels = channels,
                           .index = index.view(),
                           .weights = data_or_null(weights)};
  launch(op, rows.device(), [&](auto backend) {
    kernels::scatter_points(backend, args, flat.const_data_ptr(), flat.stride(0), sums.mutable_data_ptr());
  });
  return sums;
}

}  // namespace myop::points
