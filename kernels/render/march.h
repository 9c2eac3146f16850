// Rays against a box, and against the occupied cells of a grid. Real is float or double.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/backend.h"

namespace myop::kernels::render {

template <class Real>
struct Rays {
  int64_t count;
  const Real* origins;     // [count, 3]
  const Real* directions;  // [count, 3]
  const Real* aabb;        // [6]
};

template <class Real>
struct RayAabbArgs {
  Rays<Real> rays;
  Real* t_near;  // [count]
  Real* t_far;   // [count]
};

template <class Backend, class Real>
void ray_aabb(Backend backend, const RayAabbArgs<Real>& args);

constexpr int kMaxSteps = 1 << 20;
constexpr int kBrickSide = 4;    // in cells
constexpr int kChunkSteps = 16;  // the steps that are skipped together

struct Occupancy {
  int cascades;
  std::array<int, 3> size;
  std::array<int, 3> bricks;  // on each axis; there are fewer than 2^31 in all
  const uint8_t* cells;       // [cascades, size...], aligned to 4 bytes
  uint8_t* filled_bricks;     // [cascades, bricks...]: scratch memory

  int brick_count() const { return cascades * bricks[0] * bricks[1] * bricks[2]; }
};

// Why a call is refused. Of several the last is reported.
enum class MarchFault : int16_t { kNone, kTooManySteps, kStepTooSmall, kJitter, kAabb };

// A chunk's number in the upper half, and a bit for each step that it keeps in the lower.
using ChunkRecord = uint32_t;
constexpr int kRecordsPerRay = 32;

template <class Real>
struct alignas(16) RayPlan {
  std::array<Real, 3> origin;  // in units in which the innermost cascade is [-1, 1]^3
  std::array<Real, 3> direction;
  Real start;
  Real end;
  Real bend;         // the edge from which on they grow geometrically
  int32_t straight;  // its number
  int32_t records;   // the chunks that keep a step. If they do not all fit, the ray is marched again.
  MarchFault fault;
};

template <class Real>
struct MarchArgs {
  Rays<Real> rays;
  Occupancy grid;
  Real step;
  Real near;
  Real far;
  Real cone_angle;
  Real log2_growth;    // of 1 + cone_angle
  const Real* jitter;  // [count] or null
  const Real* t_min;   // likewise
  const Real* t_max;

  RayPlan<Real>* plans;  // [count]
  ChunkRecord* records;  // [count, kRecordsPerRay]

  // One block, since each allocation shows in a small call.
  void take_scratch(Workspace& workspace) {
    const int64_t plan_bytes = rays.count * sizeof(*plans);
    const int64_t record_bytes = rays.count * kRecordsPerRay * sizeof(*records);
    auto* block = workspace.take<uint8_t>(plan_bytes + record_bytes + grid.brick_count());
    plans = reinterpret_cast<RayPlan<Real>*>(block);
    records = reinterpret_cast<ChunkRecord*>(block + plan_bytes);
    grid.filled_bricks = block + plan_bytes + record_bytes;
  }
};

// Fills offsets [count + 2], of which the last is the total plus a MarchFault. It leaves scratch memory in
// `args`, for write_samples.
template <class Backend, class Real>
void count_samples(Backend backend, MarchArgs<Real>& args, int64_t* offsets);

template <class Real>
struct Samples {
  const int64_t* offsets;  // [count + 1]
  Real* t_starts;
  Real* t_ends;
  int64_t* ray_ids;
};

template <class Backend, class Real>
void write_samples(Backend backend, const MarchArgs<Real>& args, const Samples<Real>& out);

}  // namespace myop::kernels::render
