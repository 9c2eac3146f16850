// A warp marches one ray. Each lane first tests a stretch against the bricks; then the stretches that remain
// are taken two at a time, with a step in each lane.
#include "kernels/common/launch.cuh"
#include "kernels/render/march_math.h"

namespace myop::kernels {
namespace {

static_assert(2 * kStretch == kWarpSize && kRecordsPerRay == kWarpSize);

// Few, since a block keeps its place until its longest ray is done.
constexpr int kRaysPerBlock = 4;
constexpr int kMarchThreads = kRaysPerBlock * kWarpSize;

template <class Real>
__global__ void ray_aabb_kernel(RayAabbArgs<Real> args) {
  const Rays<Real>& rays = args.rays;
  const int64_t ray = global_thread();
  if (ray >= rays.count) return;
  const auto inside = clip_ray(load_vector(rays.origins + 3 * ray), load_vector(rays.directions + 3 * ray),
                               load_vector(rays.aabb), load_vector(rays.aabb + 3));
  args.t_near[ray] = inside.from;
  args.t_far[ray] = inside.to;
}

template <class Real>
__global__ void prepare_kernel(const __grid_constant__ MarchArgs<Real> args, int bricks, int64_t* counts) {
  const int64_t i = global_thread();
  if (i == 0) counts[0] = counts[args.rays.count + 1] = 0;
  if (i < bricks) fill_brick(args.grid, static_cast<int>(i));
  if (i < args.rays.count) args.plans[i] = plan_ray(args, i);
}

// The whole warp calls visit(stretch, kept) together: each half with a stretch, and each lane for one step of
// it.
template <class Real, class Visit>
__device__ __forceinline__ void march(const Marcher<Real>& ray, const Visit& visit) {
  const int lane = threadIdx.x % kWarpSize;
  for (int first = 0; first < kMostSteps / kStretch; first += kWarpSize) {
    const Real from = ray.edge((first + lane) * kStretch);
    const bool reached = from < ray.plan.end;
    unsigned left =
        __ballot_sync(kEveryLane, reached && ray.may_keep(from, ray.edge((first + lane + 1) * kStretch)));
    while (left != 0) {
      const unsigned rest = left & (left - 1);
      const unsigned mine = lane < kStretch ? left : rest;
      const int stretch = first + __ffs(mine) - 1;
      visit(stretch, mine != 0 && ray.keeps(stretch * kStretch + lane % kStretch));
      left = rest & (rest - 1);
    }
    if (!__all_sync(kEveryLane, reached)) return;
  }
}

template <class Real>
__global__ void __launch_bounds__(kMarchThreads)
    count_kernel(const __grid_constant__ MarchArgs<Real> args, int64_t* counts) {
  const int64_t index = global_thread() / kWarpSize;
  if (index >= args.rays.count) return;
  const int lane = threadIdx.x % kWarpSize;
  const Marcher<Real> ray{args, args.plans[index]};
  StretchRecord* records = args.records + index * kRecordsPerRay;

  int samples = 0;
  int recorded = 0;
  march(ray, [&](int stretch, bool kept) {
    const unsigned both = __ballot_sync(kEveryLane, kept);
    const unsigned lower = both & 0xffff;
    const unsigned upper = both >> kStretch;
    const unsigned mine = lane < kStretch ? lower : upper;
    const int slot = recorded + (lane >= kStretch && lower != 0);
    if (lane % kStretch == 0 && mine != 0 && slot < kRecordsPerRay)
      records[slot] = static_cast<unsigned>(stretch) << kStretch | mine;
    recorded += (lower != 0) + (upper != 0);
    samples += __popc(both);
  });

  if (lane != 0) return;
  args.plans[index].records = recorded;
  counts[index + 1] = samples;
  if (ray.plan.fault != MarchFault::kNone)
    atomicMax(reinterpret_cast<long long*>(counts + args.rays.count + 1),
              static_cast<long long>(ray.plan.fault));
}

template <class Real>
__global__ void __launch_bounds__(kMarchThreads)
    write_kernel(const __grid_constant__ MarchArgs<Real> args, Samples<Real> out) {
  const int64_t index = global_thread() / kWarpSize;
  if (index >= args.rays.count) return;
  const int lane = threadIdx.x % kWarpSize;
  const Marcher<Real> ray{args, args.plans[index]};

  int64_t written = out.offsets[index];
  const auto write = [&](int stretch, bool kept) {
    const unsigned all = __ballot_sync(kEveryLane, kept);
    const int64_t sample = written + __popc(all & ((1U << lane) - 1));
    const int step = stretch * kStretch + lane % kStretch;
    if (kept) {
      out.t_starts[sample] = ray.edge(step);
      out.t_ends[sample] = ray.edge(step + 1);
      out.ray_ids[sample] = index;
    }
    written += __popc(all);
  };

  if (ray.plan.records > kRecordsPerRay) return march(ray, write);
  const StretchRecord held = lane < ray.plan.records ? args.records[index * kRecordsPerRay + lane] : 0;
  for (int first = 0; first < ray.plan.records; first += 2) {
    const StretchRecord record = __shfl_sync(kEveryLane, held, first + lane / kStretch);
    write(record >> kStretch, (record >> lane % kStretch & 1) != 0);
  }
}

}  // namespace

template <class Backend, class Real>
void ray_aabb(Backend cuda, const RayAabbArgs<Real>& args) {
  ray_aabb_kernel<<<blocks_for(args.rays.count, kBlockSize), kBlockSize, 0, cuda.stream>>>(args);
}

template <class Backend, class Real>
void count_samples(Backend cuda, const MarchArgs<Real>& args, int64_t* counts) {
  const int bricks = args.grid.brick_count();
  prepare_kernel<<<blocks_for(std::max<int64_t>(bricks, args.rays.count), kBlockSize), kBlockSize, 0,
                   cuda.stream>>>(args, bricks, counts);
  count_kernel<<<blocks_for(args.rays.count, kRaysPerBlock), kMarchThreads, 0, cuda.stream>>>(args, counts);
}

template <class Backend, class Real>
void write_samples(Backend cuda, const MarchArgs<Real>& args, const Samples<Real>& out) {
  write_kernel<<<blocks_for(args.rays.count, kRaysPerBlock), kMarchThreads, 0, cuda.stream>>>(args, out);
}

template void ray_aabb(Cuda, const RayAabbArgs<float>&);
template void ray_aabb(Cuda, const RayAabbArgs<double>&);
template void count_samples(Cuda, const MarchArgs<float>&, int64_t*);
template void count_samples(Cuda, const MarchArgs<double>&, int64_t*);
template void write_samples(Cuda, const MarchArgs<float>&, const Samples<float>&);
template void write_samples(Cuda, const MarchArgs<double>&, const Samples<double>&);

}  // namespace myop::kernels
