#include <cfloat>

#include "kernels/attention/partition_math.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::attention::partition {
namespace {

using Origin = std::optional<at::ArrayRef<double>>;
using WindowPartition =
    Operator<"myop::window_partition", std::tuple<Tensor, Tensor>(const Tensor&, const OptionalTensor&,
                                                                  at::ArrayRef<double>, bool, Origin)>;
using WindowBins = Operator<"myop::window_bins",
                            Tensor(const Tensor&, at::ArrayRef<double>, at::ArrayRef<double>, bool, Origin)>;

std::array<float, 3> three_lengths(const char* op, const char* name, at::ArrayRef<double> lengths) {
  const auto usable = [](double length) { return length >= FLT_MIN && length <= FLT_MAX; };
  TORCH_CHECK(lengths.size() == 3 && std::all_of(lengths.begin(), lengths.end(), usable), op, ": ", name,
              " must be three positive float32 numbers, got ", lengths);
  return {static_cast<float>(lengths[0]), static_cast<float>(lengths[1]), static_cast<float>(lengths[2])};
}

// The points are for the caller to fill in.
kernels::attention::WindowGrid checked_grid(const Check& check, const Tensor& xyz,
                                            at::ArrayRef<double> window_size, bool shift, Origin origin) {
  check.shape({"xyz", xyz}, {"N", 3});
  check.number({"xyz", xyz});
  const auto is_finite = [](double value) { return std::isfinite(value); };
  TORCH_CHECK(!origin || (origin->size() == 3 && std::all_of(origin->begin(), origin->end(), is_finite)),
              check.op, ": origin must be three finite numbers, got ", *origin);
  kernels::attention::WindowGrid grid{.window_size = three_lengths(check.op, "window_size", window_size),
                                      .from_zero = origin.has_value()};
  for (int axis = 0; shift && axis < 3; ++axis) grid.shift[axis] = grid.window_size[axis] / 2;
  return grid;
}

// In float32, and counted from the origin if there is one.
Tensor as_points(const Tensor& xyz, Origin origin) {
  if (!origin) return xyz.to(at::kFloat).contiguous();
  const at::ScalarType exact = xyz.is_floating_point() ? accumulator_type(xyz) : at::kDouble;
  const Tensor points = new_output(xyz.sym_sizes(), xyz.options().dtype(exact)).copy_(xyz);
  for (int axis = 0; axis < 3; ++axis) {
    if ((*origin)[axis] != 0) points.select(1, axis).sub_((*origin)[axis]);
  }
  return points.to(at::kFloat);
}

Tensor as_batch(const Tensor& batch) {
  if (!batch.defined() || batch.scalar_type() == at::kInt) return dense(batch);
  Tensor converted = batch.to(batch.is_floating_point() ? at::kDouble : at::kLong).contiguous();
  if (converted.is_cpu() && converted.is_floating_point()) {
    for (const double value : at::ArrayRef(converted.const_data_ptr<double>(), converted.numel())) {
      TORCH_CHECK(kernels::attention::is_batch_number(value), WindowPartition::kName,
                  ": batch must hold whole numbers, got ", value);
    }
  }
  return converted;
}

std::tuple<Tensor, Tensor> partition(const Tensor& xyz, const OptionalTensor& optional_batch,
                                     at::ArrayRef<double> window_size, bool shift, Origin origin) {
  const Check check{WindowPartition::kName};
  kernels::attention::WindowPartitionArgs args{.grid = checked_grid(check, xyz, window_size, shift, origin)};
  const Tensor given_batch = or_undefined(optional_batch);
  if (given_batch.defined()) {
    check.shape({"batch", given_batch}, {{"N", xyz.sym_size(0)}});
    check.number({"batch", given_batch});
    check.same_device({"batch", given_batch}, {"xyz", xyz});
  }
  const Tensor order = new_output({xyz.sym_size(0)}, xyz.options().dtype(at::kLong));
  const Tensor offsets = new_output({xyz.sym_size(0) + 1}, order.options());
  if (xyz.is_meta()) return {order, offsets};
  if (order.numel() == 0) return {order, offsets.zero_()};
  TORCH_CHECK(order.numel() >> kernels::attention::WindowKey::kPointBits == 0, check.op,
              ": xyz must have fewer than 2^35 points");
  TORCH_CHECK(!xyz.is_cuda() || order.numel() <= kernels::attention::kMaxCudaPoints, check.op,
              ": on CUDA, xyz must have at most ", kernels::attention::kMaxCudaPoints, " points");

  const Tensor points = as_points(xyz, origin);
  Pointers pointers;
  const Tensor batch = as_batch(given_batch);
  args.grid.points = points.size(0);
  args.grid.xyz = points.const_data_ptr<float>();
  if (batch.defined() && batch.is_floating_point()) {
    args.floating_batch = batch.const_data_ptr<double>();
  } else {
    args.batch = pointers.indices(batch);
  }
  args.order = order.mutable_data_ptr<int64_t>();
  args.offsets = offsets.mutable_data_ptr<int64_t>();
  launch(check.op, xyz.device(), [&](auto backend) { kernels::attention::window_partition(backend, args); });
  return {order, offsets};
}

Tensor find_bins(const Tensor& xyz, at::ArrayRef<double> window_size, at::ArrayRef<double> bin_size,
                 bool shift, Origin origin) {
  const Check check{WindowBins::kName};
  kernels::attention::WindowBinsArgs args{.grid = checked_grid(check, xyz, window_size, shift, origin),
                                          .bin_size = three_lengths(check.op, "bin_size", bin_size)};
  for (int axis = 0; axis < 3; ++axis) {
    TORCH_CHECK(window_size[axis] / bin_size[axis] <= 0x1p30, check.op,
                ": bin_size must give a window at most 2^30 bins on an axis, got ", bin_size);
  }
  Tensor bins = new_output(xyz.sym_sizes(), xyz.options().dtype(at::kInt));
  if (!has_elements(bins)) return bins;

  const Tensor points = as_points(xyz, origin);
  args.grid.points = points.size(0);
  args.grid.xyz = points.const_data_ptr<float>();
  args.bins = bins.mutable_data_ptr<int32_t>();
  launch(check.op, xyz.device(), [&](auto backend) { kernels::attention::window_bins(backend, args); });
  return bins;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  WindowPartition::define_without_gradient<partition>(
      library,
      "(Tensor xyz, Tensor? batch, float[] window_size, bool shift=False, float[]? origin=None) -> (Tensor "
      "order, Tensor offsets)");
  WindowBins::define_without_gradient<find_bins>(library,
                                                 "(Tensor xyz, float[] window_size, float[] bin_size, bool "
                                                 "shift=False, float[]? origin=None) -> Tensor");
}

}  // namespace myop::attention::partition

namespace myop {

std::tuple<Tensor, Tensor> window_partition(const Tensor& xyz, const OptionalTensor& batch,
                                            at::ArrayRef<double> window_size, bool shift,
                                            std::optional<at::ArrayRef<double>> origin) {
  return attention::partition::WindowPartition::call(xyz, batch, window_size, shift, origin);
}

Tensor window_bins(const Tensor& xyz, at::ArrayRef<double> window_size, at::ArrayRef<double> bin_size,
                   bool shift, std::optional<at::ArrayRef<double>> origin) {
  return attention::partition::WindowBins::call(xyz, window_size, bin_size, shift, origin);
}

}  // namespace myop
