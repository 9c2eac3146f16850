#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "kernels/attention/pairs.h"
#include "ops/common/check.h"
#include "ops/common/launch.h"
#include "ops/common/operator.h"
#include "ops/myop.h"

namespace myop::attention::precompute {
namespace {

using PrecomputeAll =
    Operator<"myop::precompute_all", std::tuple<Tensor, Tensor, Tensor, Tensor>(const Tensor&)>;

std::tuple<Tensor, Tensor, Tensor, Tensor> host(const Tensor& counts) {
  const Check check{PrecomputeAll::kName};
  check.shape({"counts", counts}, {"W"});
  check.index({"counts", counts});

  const Tensor sizes = at::constant_pad_nd(counts.to(at::kLong), {1, 0});
  const Tensor first_points = sizes.cumsum(0);
  const Tensor first_pairs = sizes.square().cumsum(0);
  // The only synchronisation. The sum in floating point shows whether the exact one has overflowed.
  const Tensor too_many = sizes.to(at::kDouble).square().sum().gt(0x1p59).to(at::kLong);
  const Tensor totals = at::stack({first_points[-1], first_pairs[-1], sizes.min(), too_many}).cpu();
  const auto* values = totals.const_data_ptr<int64_t>();
  const auto [points, pairs, minimum, overflowed] = std::tie(values[0], values[1], values[2], values[3]);
  TORCH_CHECK(minimum >= 0, check.op, ": counts must not be negative, got ", minimum);
  TORCH_CHECK(overflowed == 0, check.op, ": counts must give at most 2^59 pairs");

  const Tensor queries = new_output({pairs}, sizes.options());
  const Tensor keys = new_output({pairs}, sizes.options());
  const Tensor row_starts = new_output({points + 1}, sizes.options());
  const Tensor column_starts = new_output({points}, sizes.options());
  if (points == 0) return {row_starts.zero_(), column_starts, queries, keys};
  const kernels::attention::ListPairsArgs args{.windows = counts.size(0),
                                               .points = points,
                                               .pairs = pairs,
                                               .first_points = first_points.const_data_ptr<int64_t>(),
                                               .first_pairs = first_pairs.const_data_ptr<int64_t>(),
                                               .row_starts = row_starts.mutable_data_ptr<int64_t>(),
                                               .column_starts = column_starts.mutable_data_ptr<int64_t>(),
                                               .queries = queries.mutable_data_ptr<int64_t>(),
                                               .keys = keys.mutable_data_ptr<int64_t>()};
  launch(check.op, counts.device(), [&](auto backend) { kernels::attention::list_pairs(backend, args); });
  return {row_starts, column_starts, queries, keys};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  PrecomputeAll::define_without_gradient<host>(
      library,
      "(Tensor counts) -> (Tensor index_0_offsets, Tensor index_1_offsets, Tensor index_0, Tensor index_1)",
      Sizes::kFromData);
}

}  // namespace myop::attention::precompute

namespace myop {

std::tuple<Tensor, Tensor, Tensor, Tensor> precompute_all(const Tensor& counts) {
  return attention::precompute::PrecomputeAll::call(counts);
}

}  // namespace myop
