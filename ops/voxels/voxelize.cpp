#include "kernels/voxels/voxelize.h"

#include <ATen/ops/sub.h>

#include <cmath>

#include "ops/common/indices.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"
#include "ops/primitives/segments.h"

namespace myop::voxels::grouping {
namespace {

using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Voxelize = Operator<"myop::voxelize", Results(const Tensor&, at::ArrayRef<double>, at::ArrayRef<double>,
                                                    const OptionalTensor&, std::optional<int64_t>)>;
using Padded = Operator<"myop::_padded_voxels",
                        Results(const Tensor&, at::ArrayRef<double>, at::ArrayRef<double>, int64_t, int64_t)>;
constexpr Check kCheck{Voxelize::kName};

template <class Real>
kernels::voxels::VoxelizeArgs<Real> checked_grid(at::ArrayRef<double> voxel_size, at::ArrayRef<double> bounds,
                                                 int64_t clouds) {
  const auto is_finite = [](double value) { return std::abs(value) <= std::numeric_limits<Real>::max(); };
  const auto is_length = [&](double value) {
    return is_finite(value) && value >= std::numeric_limits<Real>::min();
  };
  TORCH_CHECK(voxel_size.size() == 3 && std::all_of(voxel_size.begin(), voxel_size.end(), is_length),
              kCheck.op, ": voxel_size must be three positive numbers, got ", voxel_size);
  TORCH_CHECK(bounds.size() == 6 && std::all_of(bounds.begin(), bounds.end(), is_finite), kCheck.op,
              ": bounds must be six finite numbers, the minimum corner and then the maximum, got ", bounds);
  kernels::voxels::VoxelizeArgs<Real> args{.clouds = clouds};
  auto total = static_cast<double>(std::max<int64_t>(clouds, 1));
  for (size_t axis = 0; axis < 3; ++axis) {
    const double cells = std::nearbyint((bounds[axis + 3] - bounds[axis]) / voxel_size[axis]);
    total *= cells;
    TORCH_CHECK(
        cells >= 1 && cells < 0x1p31 && total < 0x1p63, kCheck.op,
        ": bounds must hold from 1 to 2^31 - 1 voxels on each axis, and fewer than 2^63 in all clouds, got ",
        bounds, " for voxel_size ", voxel_size);
    args.minimum[axis] = static_cast<Real>(bounds[axis]);
    args.voxel_size[axis] = static_cast<Real>(voxel_size[axis]);
    args.cells[axis] = static_cast<int64_t>(cells);
  }
  return args;
}

Results host(const Tensor& points, at::ArrayRef<double> voxel_size, at::ArrayRef<double> bounds,
             const OptionalTensor& optional_offsets, std::optional<int64_t> max_voxels) {
  kCheck.shape({"points", points}, {"N", "3 or more"});
  TORCH_CHECK(points.size(1) >= 3, kCheck.op, ": points must be [N, 3 or more], got ", points.sizes());
  kCheck.floating({"points", points});
  kCheck.countable({"points", points}, 0, "points");
  TORCH_CHECK(max_voxels.value_or(0) >= 0, kCheck.op, ": max_voxels must not be negative, got ",
              max_voxels.value_or(0));
  const int64_t count = points.size(0);
  Tensor offsets = or_undefined(optional_offsets);
  if (offsets.defined()) {
    check_offsets_shape(kCheck, {"offsets", offsets});
    kCheck.countable({"offsets", offsets}, 0, "entries");
    kCheck.same_device({"offsets", offsets}, {"points", points});
    offsets = check_offsets(kCheck.op, {"offsets", offsets}, count);
  }

  const auto longs = points.options().dtype(at::kLong);
  const Tensor indices = new_output({count, 4}, longs.dtype(at::kInt));
  const Tensor point_voxel = new_output({count}, longs);
  const Tensor order = new_output({count}, longs);
  const Tensor voxel_offsets = new_output({count + 1}, longs);
  kernels::voxels::VoxelCounts counts{};
  dispatch_real(working_type(points), [&]<class Real>() {
    auto args = checked_grid<Real>(voxel_size, bounds, offsets.defined() ? offsets.size(0) - 1 : 1);
    if (count == 0) return static_cast<void>(voxel_offsets.zero_());
    const bool in_place = points.scalar_type() == working_type(points) && points.stride(1) == 1;
    const Tensor xyz = in_place ? points : points.narrow(1, 0, 3).to(working_type(points)).contiguous();
    Pointers pointers;
    args.points = xyz.const_data_ptr<Real>();
    args.count = count;
    args.stride = xyz.stride(0);
    args.offsets = pointers.indices(offsets);
    args.max_voxels = std::min(max_voxels.value_or(count), count);
    args.indices = data_as<int32_t>(indices);
    args.point_voxel = data_as<int64_t>(point_voxel);
    args.order = data_as<int64_t>(order);
    args.voxel_offsets = data_as<int64_t>(voxel_offsets);
    launch(kCheck.op, points.device(),
           [&](auto backend) { counts = kernels::voxels::voxelize(backend, args); });
  });
  // They keep their storage, so nothing has to be launched after the wait.
  return {indices.resize_({counts.voxels, 4}), point_voxel, order.resize_({counts.points}),
          voxel_offsets.resize_({counts.voxels + 1})};
}

// voxelize and segment_pad for one cloud. After the wait nothing hides the host, whose time through Python
// and with the checks of segment_pad is twice the kernels'.
Results padded_host(const Tensor& points, at::ArrayRef<double> voxel_size, at::ArrayRef<double> bounds,
                    int64_t max_voxels, int64_t size) {
  TORCH_CHECK(size >= 0 && size <= INT32_MAX, kCheck.op,
              ": a voxel must keep from 0 to 2^31 - 1 points, got ", size);
  const auto [indices, point_voxel, order, offsets] =
      host(points, voxel_size, bounds, std::nullopt, max_voxels);
  const int64_t count = indices.size(0);
  const Tensor voxels = new_output({count, size, points.size(1)}, points.options());
  if (has_elements(voxels))
    primitives::apply_segments({kCheck.op, primitives::SegmentOp::kPad, offsets, order, size}, points,
                               voxels);
  Tensor lengths = new_output({count}, indices.options());
  at::sub_out(lengths, offsets.narrow(0, 1, count), offsets.narrow(0, 0, count)).clamp_max_(size);
  return {voxels, indices.narrow(1, 1, 3).contiguous(), lengths, point_voxel};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Voxelize::define_detached<host>(
      library,
      "(Tensor points, float[] voxel_size, float[] bounds, Tensor? offsets=None, int? max_voxels=None) -> "
      "(Tensor indices, Tensor point_voxel, Tensor order, Tensor voxel_offsets)",
      Sizes::kFromData);
  Padded::define_detached<padded_host>(library,
                                       "(Tensor points, float[] voxel_size, float[] bounds, int max_voxels, "
                                       "int size) -> (Tensor, Tensor, Tensor, Tensor)",
                                       Sizes::kFromData);
}

}  // namespace myop::voxels::grouping

namespace myop {

std::tuple<Tensor, Tensor, Tensor, Tensor> voxelize(const Tensor& points, at::ArrayRef<double> voxel_size,
                                                    at::ArrayRef<double> bounds,
                                                    const OptionalTensor& offsets,
                                                    std::optional<int64_t> max_voxels) {
  return voxels::grouping::Voxelize::call(points, voxel_size, bounds, offsets, max_voxels);
}

}  // namespace myop
