// ray_aabb and march_rays.
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/common/inline.h"
#include "kernels/render/march.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::render::marching {
namespace {

using RayAabb =
    Operator<"myop::ray_aabb", std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&)>;
using MarchRays = Operator<"myop::march_rays", std::tuple<Tensor, Tensor, Tensor, Tensor>(
                                                   const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                                   double, double, double, double, const OptionalTensor&,
                                                   const OptionalTensor&, const OptionalTensor&)>;

void check_rays(const Check& check, const Tensor& origins, const Tensor& directions, const Tensor& aabb) {
  const Argument first{"origins", origins};
  check.floating_beside(first, first, {"R", 3});
  check.floating_beside({"directions", directions}, first, {{"R", origins.sym_size(0)}, 3});
  check.floating_beside({"aabb", aabb}, first, {6});
}

template <class Real>
kernels::render::Rays<Real> rays_of(Pointers& pointers, const Tensor& origins, const Tensor& directions,
                                    const Tensor& aabb) {
  return {origins.size(0), pointers.as<Real>(origins), pointers.as<Real>(directions),
          pointers.as<Real>(aabb)};
}

std::tuple<Tensor, Tensor> ray_aabb_host(const Tensor& origins, const Tensor& directions,
                                         const Tensor& aabb) {
  check_rays({RayAabb::kName}, origins, directions, aabb);
  const at::ScalarType working = working_type(origins, directions, aabb);
  const Tensor t_near = new_output({origins.sym_size(0)}, origins.options().dtype(working));
  const Tensor t_far = new_output(t_near.sym_sizes(), t_near.options());
  if (!has_elements(t_near)) return {t_near, t_far};
  dispatch_real(working, [&]<class Real>() {
    Pointers pointers;
    const kernels::render::RayAabbArgs<Real> args{rays_of<Real>(pointers, origins, directions, aabb),
                                                  data_as<Real>(t_near), data_as<Real>(t_far)};
    launch(RayAabb::kName, origins.device(), [&](auto backend) { kernels::render::ray_aabb(backend, args); });
  });
  return {t_near, t_far};
}

// All but the pointers.
kernels::render::Occupancy checked_grid(const Check& check, const Tensor& occupancy, const Tensor& origins) {
  constexpr int64_t kMaxCascades = 64;
  constexpr int64_t kMaxSide = 1 << 24;  // float32 still counts its cells
  TORCH_CHECK(occupancy.defined() && (occupancy.dim() == 3 || occupancy.dim() == 4), check.op,
              ": occupancy must be [X, Y, Z] or [K, X, Y, Z], got ", occupancy.sizes());
  check.boolean({"occupancy", occupancy});
  check.same_device({"occupancy", occupancy}, {"origins", origins});
  const int64_t cascades = occupancy.dim() == 4 ? occupancy.size(0) : 1;
  TORCH_CHECK(cascades >= 1 && cascades <= kMaxCascades, check.op, ": occupancy must have from 1 to ",
              kMaxCascades, " cascades, got ", occupancy.sizes());

  kernels::render::Occupancy grid{.cascades = static_cast<int>(cascades)};
  int64_t bricks = cascades;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t side = occupancy.size(axis - 3);
    TORCH_CHECK(side >= 1 && side <= kMaxSide, check.op,
                ": occupancy must have from 1 to 2^24 cells on each axis, got ", occupancy.sizes());
    grid.size[axis] = static_cast<int>(side);
    grid.bricks[axis] = kernels::ceil_div(grid.size[axis], kernels::render::kBrickSide);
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

void raise_fault(const char* op, kernels::render::MarchFault fault, double step) {
  using enum kernels::render::MarchFault;
  TORCH_CHECK(fault != kAabb, op, ": aabb must be finite, with each minimum below its maximum");
  TORCH_CHECK(fault != kJitter, op, ": jitter must lie in [0, 1]");
  TORCH_CHECK(fault != kStepTooSmall, op, ": step ", step, " is too small to change t on some ray");
  TORCH_CHECK(fault != kTooManySteps, op, ": step ", step, " would take some ray more than 2^20 steps");
}

// `args` lacks its scratch memory.
template <class Real>
std::tuple<Tensor, Tensor, Tensor, Tensor> march(kernels::render::MarchArgs<Real> args,
                                                 const at::TensorOptions& options) {
  const char* op = MarchRays::kName;
  const int64_t rays = args.rays.count;
  const Tensor offsets = new_output({rays + 2}, options.dtype(at::kLong));
  Tensor t_starts;
  Tensor t_ends;
  Tensor ray_ids;
  const auto allocate = [&](int64_t samples) {
    t_starts = new_output({samples}, options);
    t_ends = new_output({samples}, options);
    ray_ids = new_output({samples}, offsets.options());
  };
  if (rays == 0) {
    allocate(0);
    return {t_starts, t_ends, ray_ids, offsets.zero_().resize_({1})};
  }
  launch(op, options.device(), [&](auto backend) {
    kernels::render::count_samples(backend, args, offsets.mutable_data_ptr<int64_t>());
    const Tensor totals = offsets.narrow(0, rays, 2).cpu();  // the only synchronisation
    const int64_t samples = totals.const_data_ptr<int64_t>()[0];
    raise_fault(op, static_cast<kernels::render::MarchFault>(totals.const_data_ptr<int64_t>()[1] - samples),
                args.step);
    allocate(samples);
    if (samples == 0) return;
    const kernels::render::Samples<Real> out{offsets.const_data_ptr<int64_t>(), data_as<Real>(t_starts),
                                             data_as<Real>(t_ends), data_as<int64_t>(ray_ids)};
    kernels::render::write_samples(backend, args, out);
  });
  return {t_starts, t_ends, ray_ids, offsets.resize_({rays + 1})};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> march_rays_host(const Tensor& origins, const Tensor& directions,
                                                           const Tensor& occupancy, const Tensor& aabb,
                                                           double step, double near, double far,
                                                           double cone_angle, const OptionalTensor& jitter,
                                                           const OptionalTensor& t_min,
                                                           const OptionalTensor& t_max) {
  const Check check{MarchRays::kName};
  check_rays(check, origins, directions, aabb);
  kernels::render::Occupancy grid = checked_grid(check, occupancy, origins);
  check_steps(check.op, step, near, far, cone_angle);
  const auto check_per_ray = [&](const char* name, const OptionalTensor& values) {
    if (values.has_value())
      check.floating_beside({name, *values}, {"origins", origins}, {{"R", origins.size(0)}});
  };
  check_per_ray("jitter", jitter);
  check_per_ray("t_min", t_min);
  check_per_ray("t_max", t_max);

  std::tuple<Tensor, Tensor, Tensor, Tensor> results;
  const at::ScalarType working = working_type(origins, directions, aabb, jitter, t_min, t_max);
  dispatch_real(working, [&]<class Real>() {
    Pointers pointers;
    grid.cells = static_cast<const uint8_t*>(pointers.dense(occupancy));
    results = march<Real>({.rays = rays_of<Real>(pointers, origins, directions, aabb),
                           .grid = grid,
                           .step = static_cast<Real>(step),
                           .near = saturated<Real>(near),
                           .far = saturated<Real>(far),
                           .cone_angle = static_cast<Real>(cone_angle),
                           .log2_growth = static_cast<Real>(std::log1p(cone_angle) * std::numbers::log2e),
                           .jitter = pointers.as<Real>(jitter),
                           .t_min = pointers.as<Real>(t_min),
                           .t_max = pointers.as<Real>(t_max)},
                          origins.options().dtype(working));
  });
  return results;
}

// TorchScript saves the constant 1e10 as an integer, and then loads the call only if an overload takes one.
std::tuple<Tensor, Tensor, Tensor, Tensor> with_whole_far(const Tensor& origins, const Tensor& directions,
                                                          const Tensor& occupancy, const Tensor& aabb,
                                                          double step, double near, int64_t far,
                                                          double cone_angle, const OptionalTensor& jitter,
                                                          const OptionalTensor& t_min,
                                                          const OptionalTensor& t_max) {
  return MarchRays::call(origins, directions, occupancy, aabb, step, near, static_cast<double>(far),
                         cone_angle, jitter, t_min, t_max);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  RayAabb::define_detached<ray_aabb_host>(
      library, "(Tensor origins, Tensor directions, Tensor aabb) -> (Tensor t_near, Tensor t_far)");
  MarchRays::define_detached<march_rays_host>(
      library,
      "(Tensor origins, Tensor directions, Tensor occupancy, Tensor aabb, float step, float near=0., "
      "float far=1e10, float cone_angle=0., Tensor? jitter=None, Tensor? t_min=None, Tensor? t_max=None) "
      "-> (Tensor t_starts, Tensor t_ends, Tensor ray_ids, Tensor offsets)",
      Sizes::kFromData);
  library.def(
      "march_rays.whole_far(Tensor origins, Tensor directions, Tensor occupancy, Tensor aabb, float step, "
      "float near, int far, float cone_angle=0., Tensor? jitter=None, Tensor? t_min=None, Tensor? "
      "t_max=None) "
      "-> (Tensor t_starts, Tensor t_ends, Tensor ray_ids, Tensor offsets)",
      with_whole_far, {at::Tag::pt2_compliant_tag});
}

}  // namespace myop::render::marching

namespace myop {

std::tuple<Tensor, Tensor> ray_aabb(const Tensor& origins, const Tensor& directions, const Tensor& aabb) {
  return render::marching::RayAabb::call(origins, directions, aabb);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> march_rays(const Tensor& origins, const Tensor& directions,
                                                      const Tensor& occupancy, const Tensor& aabb,
                                                      double step, double near, double far, double cone_angle,
                                                      const OptionalTensor& jitter,
                                                      const OptionalTensor& t_min,
                                                      const OptionalTensor& t_max) {
  return render::marching::MarchRays::call(origins, directions, occupancy, aabb, step, near, far, cone_angle,
                                           jitter, t_min, t_max);
}

}  // namespace myop
