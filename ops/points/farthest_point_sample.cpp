#include "ops/common/workspace.h"
#include "ops/myop.h"
#include "ops/points/clouds.h"

namespace myop {
namespace {

using Sample =
    Operator<"myop::farthest_point_sample", Tensor(const Tensor&, c10::SymInt, const OptionalTensor&)>;

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor host(const Tensor& points, c10::SymInt count, const OptionalTensor& lengths) {
  const char* op = Sample::kName;
  points::CloudArguments arguments(op, points, lengths);
  TORCH_SYM_CHECK(count.sym_ge(0), op, ": count must not be negative, got ", count);
  Tensor picks = new_output({points.sym_size(0), count}, points.options().dtype(at::kLong));
  if (!arguments.prepare_launch(picks)) return picks;
  with_reals(working_type(points), [&](auto& reals) {
    const auto clouds = arguments.view(reals);
    TensorWorkspace workspace(points.device());
    launch(op, points.device(), [&](auto backend) {
      kernels::farthest_points(backend, clouds, picks.size(1), picks.mutable_data_ptr<int64_t>(), workspace);
    });
  });
  return picks;
}

}  // namespace

Tensor farthest_point_sample(const Tensor& points, int64_t count, const OptionalTensor& lengths) {
  return Sample::call(points, count, lengths);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Sample::define_detached<host>(library, "(Tensor points, SymInt count, Tensor? lengths=None) -> Tensor");
}

}  // namespace myop
