// A warp marches one ray. Each lane first tests a chunk against the bricks; then the chunks that remain
// are taken two at a time, with a step in each lane.
#include "kernels/common/cuda/launch.cuh"
#include "kernels/primitives/scan.h"
#include "kernels/render/march_math.h"

namespace myop::kernels::render {
namespace {

static_assert(2 * kChunkSteps == kWarpSize && kRecordsPerRay == kWarpSize);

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

// The whole warp calls visit(chunk, kept) together: each half with a chunk, and each lane for one step of
// it.
template <class Real, class Visit>
__device__ __forceinline__ void march(const Marcher<Real>& ray, const Visit& visit) {
  const int lane = threadIdx.x % kWarpSize;
  for (int first = 0; first < kMaxSteps / kChunkSteps; first += kWarpSize) {
    const Real from = ray.edge((first + lane) * kChunkSteps);
    const bool reached = from < ray.plan.end;
    unsigned left =
        __ballot_sync(kFullMask, reached && ray.may_keep(from, ray.edge((first + lane + 1) * kChunkSteps)));
    while (left != 0) {
      const unsigned rest = left & (left - 1);
      const unsigned mine = lane < kChunkSteps ? left : rest;
      const int chunk = first + __ffs(mine) - 1;
      visit(chunk, mine != 0 && ray.keeps(chunk * kChunkSteps + lane % kChunkSteps));
      left = rest & (rest - 1);
    }
    if (!__all_sync(kFullMask, reached)) return;
  }
}

template <class Real>
__global__ void __launch_bounds__(kMarchThreads)
    count_kernel(const __grid_constant__ MarchArgs<Real> args, int64_t* counts) {
  const int64_t index = global_thread() / kWarpSize;
  if (index >= args.rays.count) return;
  const int lane = threadIdx.x % kWarpSize;
  const Marcher<Real> ray{args, args.plans[index]};
  ChunkRecord* records = args.records + index * kRecordsPerRay;

  int samples = 0;
  int recorded = 0;
  march(ray, [&](int chunk, bool kept) {
    const unsigned both = __ballot_sync(kFullMask, kept);
    const unsigned lower = both & 0xffff;
    const unsigned upper = both >> kChunkSteps;
    const unsigned mine = lane < kChunkSteps ? lower : upper;
    const int slot = recorded + (lane >= kChunkSteps && lower != 0);
    if (lane % kChunkSteps == 0 && mine != 0 && slot < kRecordsPerRay)
      records[slot] = static_cast<unsigned>(chunk) << kChunkSteps | mine;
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
  const auto write = [&](int chunk, bool kept) {
    const unsigned all = __ballot_sync(kFullMask, kept);
    const int64_t sample = written + __popc(all & ((1U << lane) - 1));
    const int step = chunk * kChunkSteps + lane % kChunkSteps;
    if (kept) {
      out.t_starts[sample] = ray.edge(step);
      out.t_ends[sample] = ray.edge(step + 1);
      out.ray_ids[sample] = index;
    }
    written += __popc(all);
  };

  if (ray.plan.records > kRecordsPerRay) return march(ray, write);
  const ChunkRecord held = lane < ray.plan.records ? args.records[index * kRecordsPerRay + lane] : 0;
  for (int first = 0; first < ray.plan.records; first += 2) {
    const ChunkRecord record = __shfl_sync(kFullMask, held, first + lane / kChunkSteps);
    write(record >> kChunkSteps, (record >> lane % kChunkSteps & 1) != 0);
  }
}

}  // namespace

template <class Backend, class Real>
void ray_aabb(Backend cuda, const RayAabbArgs<Real>& args) {
  ray_aabb_kernel<<<blocks_for(args.rays.count, kBlockSize), kBlockSize, 0, cuda.stream>>>(args);
}

template <class Backend, class Real>
void count_samples(Backend cuda, MarchArgs<Real>& args, int64_t* offsets) {
  args.take_scratch(cuda.workspace);
  const int bricks = args.grid.brick_count();
  prepare_kernel<<<blocks_for(std::max<int64_t>(bricks, args.rays.count), kBlockSize), kBlockSize, 0,
                   cuda.stream>>>(args, bricks, offsets);
  count_kernel<<<blocks_for(args.rays.count, kRaysPerBlock), kMarchThreads, 0, cuda.stream>>>(args, offsets);
  check_launches();  // before the host sizes its results by these
  primitives::inclusive_sum(cuda, offsets, args.rays.count + 2);
}

template <class Backend, class Real>
void write_samples(Backend cuda, const MarchArgs<Real>& args, const Samples<Real>& out) {
  write_kernel<<<blocks_for(args.rays.count, kRaysPerBlock), kMarchThreads, 0, cuda.stream>>>(args, out);
}

template void ray_aabb(Cuda, const RayAabbArgs<float>&);
template void ray_aabb(Cuda, const RayAabbArgs<double>&);
template void count_samples(Cuda, MarchArgs<float>&, int64_t*);
template void count_samples(Cuda, MarchArgs<double>&, int64_t*);
template void write_samples(Cuda, const MarchArgs<float>&, const Samples<float>&);
template void write_samples(Cuda, const MarchArgs<double>&, const Samples<double>&);

}  // namespace myop::kernels::render
