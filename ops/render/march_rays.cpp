// ray_aabb and march_rays.
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/common/inline.h"
#include "kernels/render/march.h"
#include "ops/common/check.h"
#include "ops/common/reals.h"
#include "ops/myop.h"

namespace myop {
namespace {

using RayAabb = Operator<"myop::ray_aabb", Two(In, In, In)>;
using MarchRays =
    Operator<"myop::march_rays", Four(In, In, In, In, double, double, double, double, const OptionalTensor&)>;

void check_geometry(const Check& check, Argument argument, In origins, std::initializer_list<Extent> shape) {
  check.shape(argument, shape);
  check.floating(argument);
  check.same_device(argument, {"origins", origins});
}

void check_rays(const Check& check, In origins, In directions, In aabb) {
  check_geometry(check, {"origins", origins}, origins, {"R", 3});
  check_geometry(check, {"directions", directions}, origins, {{"R", origins.sym_size(0)}, 3});
  check_geometry(check, {"aabb", aabb}, origins, {6});
}

template <class Real>
kernels::Rays<Real> rays_of(Reals<Real>& reals, In origins, In directions, In aabb) {
  return {origins.size(0), reals.read(origins), reals.read(directions), reals.read(aabb)};
}

Two ray_aabb_host(In origins, In directions, In aabb) {
  check_rays({RayAabb::kName}, origins, directions, aabb);
  const at::ScalarType working = working_type(origins, directions, aabb);
  const Tensor t_near = new_output({origins.sym_size(0)}, origins.options().dtype(working));
  const Tensor t_far = new_output(t_near.sym_sizes(), t_near.options());
  if (!has_elements(t_near)) return {t_near, t_far};
  with_reals(working, [&]<class Real>(Reals<Real>& reals) {
    const kernels::RayAabbArgs<Real> args{rays_of(reals, origins, directions, aabb), reals.write(t_near),
                                          reals.write(t_far)};
    launch(RayAabb::kName, origins.device(), [&](auto backend) { kernels::ray_aabb(backend, args); });
  });
  return {t_near, t_far};
}

// All but the pointers.
kernels::Occupancy checked_grid(const Check& check, In occupancy, In origins) {
  constexpr int64_t kMostCascades = 64;
  constexpr int64_t kLongestSide = 1 << 24;  // float32 still counts its cells
  TORCH_CHECK(occupancy.defined() && (occupancy.dim() == 3 || occupancy.dim() == 4), check.op,
              ": occupancy must be [X, Y, Z] or [K, X, Y, Z], got ", occupancy.sizes());
  check.boolean({"occupancy", occupancy});
  check.same_device({"occupancy", occupancy}, {"origins", origins});
  const int64_t cascades = occupancy.dim() == 4 ? occupancy.size(0) : 1;
  TORCH_CHECK(cascades >= 1 && cascades <= kMostCascades, check.op, ": occupancy must have from 1 to ",
              kMostCascades, " cascades, got ", occupancy.sizes());

  kernels::Occupancy grid{.cascades = static_cast<int>(cascades)};
  int64_t bricks = cascades;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t side = occupancy.size(axis - 3);
    TORCH_CHECK(side >= 1 && side <= kLongestSide, check.op,
                ": occupancy must have from 1 to 2^24 cells on each axis, got ", occupancy.sizes());
    grid.size[axis] = static_cast<int>(side);
    grid.bricks[axis] = kernels::ceil_div(grid.size[axis], kernels::kBrickSide);
    bricks *= grid.bricks[axis];
    TORCH_CHECK(bricks <= std::numeric_limits<int32_t>::max(), check.op,
                ": occupancy must have fewer than 2^31 blocks of 4^3 cells, got ", occupancy.sizes());
  }
  return grid;
}

void check_steps(const char* op, double step, double near, double far, double cone_angle) {
  using Float = std::numeric_limits<float>;
  TORCH_CHECK(step >= Float::min() && step <= Float::max(), op, ": step must be a positive float32, got ",
              step);
  TORCH_CHECK(!std::isnan(near) && !std::isnan(far), op, ": near and far must not be NaN, got ", near,
              " and ", far);
  TORCH_CHECK(cone_angle >= 0 && cone_angle <= Float::max(), op,
              ": cone_angle must be a finite float32 of at least 0, got ", cone_angle);
}

void raise_fault(const char* op, kernels::MarchFault fault, double step) {
  using enum kernels::MarchFault;
  TORCH_CHECK(fault != kAabb, op, ": aabb must be finite, with each minimum below its maximum");
  TORCH_CHECK(fault != kJitter, op, ": jitter must lie in [0, 1]");
  TORCH_CHECK(fault != kStepTooSmall, op, ": step ", step, " is too small to change t on some ray");
  TORCH_CHECK(fault != kTooManySteps, op, ": step ", step, " would take some ray more than 2^20 steps");
}

// `args` lacks the workspace for the rays.
template <class Real>
Four march(kernels::MarchArgs<Real> args, const at::TensorOptions& options) {
  const char* op = MarchRays::kName;
  const int64_t rays = args.rays.count;
  const Tensor plans = new_workspace(rays * sizeof(*args.plans), options.device());
  const Tensor records =
      new_workspace(rays * kernels::kRecordsPerRay * sizeof(*args.records), options.device());
  args.plans = static_cast<kernels::RayPlan<Real>*>(data_or_null(plans));
  args.records = static_cast<kernels::StretchRecord*>(data_or_null(records));

  Tensor offsets = new_output({rays + 2}, options.dtype(at::kLong));
  if (rays == 0) {
    offsets.zero_();
  } else {
    launch(op, options.device(),
           [&](auto backend) { kernels::count_samples(backend, args, offsets.mutable_data_ptr<int64_t>()); });
  }
  // The only synchronisation. The fault has been added to the last of the sums.
  const Tensor totals = offsets.cumsum_(0).narrow(0, rays, 2).cpu();
  const int64_t samples = totals.const_data_ptr<int64_t>()[0];
  raise_fault(op, static_cast<kernels::MarchFault>(totals.const_data_ptr<int64_t>()[1] - samples), args.step);

  const Tensor t_starts = new_output({samples}, options);
  const Tensor t_ends = new_output({samples}, options);
  const Tensor ray_ids = new_output({samples}, offsets.options());
  if (samples > 0) {
    const kernels::Samples<Real> out{offsets.const_data_ptr<int64_t>(), t_starts.mutable_data_ptr<Real>(),
                                     t_ends.mutable_data_ptr<Real>(), ray_ids.mutable_data_ptr<int64_t>()};
    launch(op, options.device(), [&](auto backend) { kernels::write_samples(backend, args, out); });
  }
  return {t_starts, t_ends, ray_ids, offsets.resize_({rays + 1})};
}

Four march_rays_host(In origins, In directions, In occupancy, In aabb, double step, double near, double far,
                     double cone_angle, const OptionalTensor& jitter) {
  const Check check{MarchRays::kName};
  check_rays(check, origins, directions, aabb);
  kernels::Occupancy grid = checked_grid(check, occupancy, origins);
  check_steps(check.op, step, near, far, cone_angle);
  if (jitter.has_value()) check_geometry(check, {"jitter", *jitter}, origins, {{"R", origins.size(0)}});

  const at::Device device = origins.device();
  const Tensor cells = dense(occupancy);
  const Tensor bricks = new_workspace(grid.brick_count(), device);
  grid.cells = static_cast<const uint8_t*>(cells.const_data_ptr());
  grid.filled_bricks = bricks.mutable_data_ptr<uint8_t>();
  Four results;
  const at::ScalarType working = working_type(origins, directions, aabb, jitter);
  with_reals(working, [&]<class Real>(Reals<Real>& reals) {
    results = march<Real>({.rays = rays_of(reals, origins, directions, aabb),
                           .grid = grid,
                           .step = static_cast<Real>(step),
                           .near = saturated<Real>(near),
                           .far = saturated<Real>(far),
                           .cone_angle = static_cast<Real>(cone_angle),
                           .log2_growth = static_cast<Real>(std::log1p(cone_angle) * std::numbers::log2e),
                           .jitter = reals.read(jitter)},
                          origins.options().dtype(working));
  });
  return results;
}

// TorchScript saves the constant 1e10 as an integer, and then loads the call only if an overload takes one.
Four with_whole_far(In origins, In directions, In occupancy, In aabb, double step, double near, int64_t far,
                    double cone_angle, const OptionalTensor& jitter) {
  return MarchRays::call(origins, directions, occupancy, aabb, step, near, static_cast<double>(far),
                         cone_angle, jitter);
}

}  // namespace

Two ray_aabb(In origins, In directions, In aabb) {
  return RayAabb::call(origins, directions, aabb);
}

Four march_rays(In origins, In directions, In occupancy, In aabb, double step, double near, double far,
                double cone_angle, const OptionalTensor& jitter) {
  return MarchRays::call(origins, directions, occupancy, aabb, step, near, far, cone_angle, jitter);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  RayAabb::define_detached<ray_aabb_host>(
      library, "(Tensor origins, Tensor directions, Tensor aabb) -> (Tensor t_near, Tensor t_far)");
  MarchRays::define_detached<march_rays_host>(
      library,
      "(Tensor origins, Tensor directions, Tensor occupancy, Tensor aabb, float step, float near=0., "
      "float far=1e10, float cone_angle=0., Tensor? jitter=None) "
      "-> (Tensor t_starts, Tensor t_ends, Tensor ray_ids, Tensor offsets)",
      Sizes::kFromData);
  library.def(
      "march_rays.whole_far(Tensor origins, Tensor directions, Tensor occupancy, Tensor aabb, float step, "
      "float near, int far, float cone_angle=0., Tensor? jitter=None) "
      "-> (Tensor t_starts, Tensor t_ends, Tensor ray_ids, Tensor offsets)",
      with_whole_far, {at::Tag::pt2_compliant_tag});
}

}  // namespace myop
