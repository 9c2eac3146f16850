// A thread marches one ray at a time. It tests a chunk against the bricks, and then locates all the steps
// of one that remains together, with a step in each vector lane.
#include <bit>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/primitives/scan.h"
#include "kernels/render/march_math.h"

namespace myop::kernels::render {
namespace {

template <class Real>
using Edges = std::array<Real, kChunkSteps + 1>;

template <class Real>
MYOP_INLINE Edges<Real> edges_of(const Marcher<Real>& ray, int chunk) {
  const int first = chunk * kChunkSteps;
  Edges<Real> edges;
  if (first + kChunkSteps <= ray.plan.straight) {
    MYOP_KEEP_LOOP
    for (int i = 0; i < kChunkSteps; ++i) edges[i] = ray.straight_edge(first + i);
    edges[kChunkSteps] = ray.straight_edge(first + kChunkSteps);
  } else {
    for (int i = 0; i <= kChunkSteps; ++i) edges[i] = ray.edge(first + i);
  }
  return edges;
}

// Calls visit(record) for each chunk that keeps a step.
template <class Real, class Visit>
void march(const Marcher<Real>& ray, const Visit& visit) {
  Real to = ray.edge(0);
  for (int chunk = 0; chunk < kMaxSteps / kChunkSteps && to < ray.plan.end; ++chunk) {
    const Real from = std::exchange(to, ray.edge((chunk + 1) * kChunkSteps));
    if (!ray.may_keep(from, to)) continue;
    const Edges<Real> edges = edges_of(ray, chunk);
    std::array<int64_t, kChunkSteps> cells{};
    uint32_t reached = 0;
    MYOP_KEEP_LOOP
    for (int i = 0; i < kChunkSteps; ++i) {
      const Real t = ray.midpoint(edges[i], edges[i + 1]);
      cells[i] = ray.cell_index(t);
      reached += t < ray.plan.end ? 1 : 0;
    }
    uint32_t kept = 0;
    MYOP_UNROLL
    for (int i = 0; i < kChunkSteps; ++i)
      kept |= ((ray.args.grid.cells[cells[i]] != 0 ? 1U : 0U) & (edges[i] < edges[i + 1] ? 1U : 0U)) << i;
    kept &= (1U << reached) - 1;
    if (kept != 0) visit(static_cast<uint32_t>(chunk) << kChunkSteps | kept);
  }
}

// Neighbouring rays are often alike in length, so threads take them from a queue.
template <class Body>
void for_each_ray(int64_t rays, int64_t elements, const Body& body) {
  constexpr int64_t kRaysPerTask = 64;
  parallel_queue(ceil_div(rays, kRaysPerTask), elements, [&](int64_t task) {
    for (int64_t ray = task * kRaysPerTask; ray < std::min((task + 1) * kRaysPerTask, rays); ++ray) body(ray);
  });
}

}  // namespace

template <class Backend, class Real>
void ray_aabb(Backend, const RayAabbArgs<Real>& args) {
  parallel_for(args.rays.count, 8, [&](int64_t begin, int64_t end) {
    const Vector<Real> low = load_vector(args.rays.aabb);
    const Vector<Real> high = load_vector(args.rays.aabb + 3);
    const Real* origins = args.rays.origins;
    const Real* directions = args.rays.directions;
    Real* __restrict t_near = args.t_near;
    Real* __restrict t_far = args.t_far;
    for (int64_t ray = begin; ray < end; ++ray) {
      const auto inside =
          clip_ray(load_vector(origins + 3 * ray), load_vector(directions + 3 * ray), low, high);
      t_near[ray] = inside.from;
      t_far[ray] = inside.to;
    }
  });
}

template <class Backend, class Real>
void count_samples(Backend backend, MarchArgs<Real>& args, int64_t* offsets) {
  args.take_scratch(backend.workspace);
  constexpr int64_t kTypicalSteps = 512;
  parallel_for(args.grid.brick_count(), kBrickSide * int64_t{kBrickSide}, [&](int64_t begin, int64_t end) {
    for (int64_t brick = begin; brick < end; ++brick) fill_brick(args.grid, static_cast<int>(brick));
  });
  for_each_ray(args.rays.count, args.rays.count * kTypicalSteps, [&](int64_t index) {
    RayPlan<Real>& plan = args.plans[index] = plan_ray(args, index);
    int64_t samples = 0;
    march(Marcher<Real>{args, plan}, [&](ChunkRecord record) {
      if (plan.records < kRecordsPerRay) args.records[index * kRecordsPerRay + plan.records] = record;
      ++plan.records;
      samples += std::popcount(static_cast<uint16_t>(record));
    });
    offsets[index + 1] = samples;
  });
  MarchFault fault = MarchFault::kNone;
  for (int64_t index = 0; index < args.rays.count; ++index) fault = std::max(fault, args.plans[index].fault);
  offsets[0] = 0;
  offsets[args.rays.count + 1] = static_cast<int64_t>(fault);
  primitives::inclusive_sum(backend, offsets, args.rays.count + 2);
}

template <class Backend, class Real>
void write_samples(Backend, const MarchArgs<Real>& args, const Samples<Real>& out) {
  for_each_ray(args.rays.count, args.rays.count + 4 * out.offsets[args.rays.count], [&](int64_t index) {
    const Marcher<Real> ray{args, args.plans[index]};
    int64_t sample = out.offsets[index];
    std::fill(out.ray_ids + sample, out.ray_ids + out.offsets[index + 1], index);
    const auto write = [&](ChunkRecord record) {
      const Edges<Real> edges = edges_of(ray, static_cast<int>(record >> kChunkSteps));
      for (uint32_t kept = static_cast<uint16_t>(record); kept != 0; kept &= kept - 1, ++sample) {
        out.t_starts[sample] = edges[std::countr_zero(kept)];
        out.t_ends[sample] = edges[std::countr_zero(kept) + 1];
      }
    };
    if (ray.plan.records > kRecordsPerRay) return march(ray, write);
    std::for_each_n(args.records + index * kRecordsPerRay, ray.plan.records, write);
  });
}

template void ray_aabb(ThisCpu, const RayAabbArgs<float>&);
template void ray_aabb(ThisCpu, const RayAabbArgs<double>&);
template void count_samples(ThisCpu, MarchArgs<float>&, int64_t*);
template void count_samples(ThisCpu, MarchArgs<double>&, int64_t*);
template void write_samples(ThisCpu, const MarchArgs<float>&, const Samples<float>&);
template void write_samples(ThisCpu, const MarchArgs<double>&, const Samples<double>&);

}  // namespace myop::kernels::render
