#include "ops/myop.h"
#include "ops/points/clouds.h"

namespace myop::points::sampling {
namespace {

using Sample =
    Operator<"myop::farthest_point_sample", Tensor(const Tensor&, c10::SymInt, const OptionalTensor&,
                                                   const OptionalTensor&, const OptionalTensor&)>;

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor host(const Tensor& points, c10::SymInt count, const OptionalTensor& lengths,
            const OptionalTensor& offsets, const OptionalTensor& sample_offsets) {
  const char* op = Sample::kName;
  CloudArguments arguments(op, points, lengths, offsets, "sample_offsets", sample_offsets);
  TORCH_SYM_CHECK(count.sym_ge(0), op, ": count must not be negative, got ", count);
  const auto options = points.options().dtype(at::kLong);
  Tensor picks =
      is_flat(points) ? new_output({count}, options) : new_output({points.sym_size(0), count}, options);
  if (!arguments.prepare_launch(picks)) return picks;
  dispatch_real(working_type(points), [&]<class Real>() {
    Pointers pointers;
    const auto clouds = arguments.view<Real>(pointers);
    const auto samples = arguments.rows_of(pointers, picks);
    launch(op, points.device(), [&](auto backend) {
      kernels::points::farthest_points(backend, clouds, samples, picks.mutable_data_ptr<int64_t>());
    });
  });
  return picks;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Sample::define_detached<host>(library,
                                "(Tensor points, SymInt count, Tensor? lengths=None, Tensor? offsets=None, "
                                "Tensor? sample_offsets=None) -> Tensor");
}

}  // namespace myop::points::sampling

namespace myop {

Tensor farthest_point_sample(const Tensor& points, int64_t count, const OptionalTensor& lengths,
                             const OptionalTensor& offsets, const OptionalTensor& sample_offsets) {
  return points::sampling::Sample::call(points, count, lengths, offsets, sample_offsets);
}

}  // namespace myop
