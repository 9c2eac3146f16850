// Rays against a box, and against the occupied cells of a grid. Real is float or double.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/backend.h"

namespace myop::kernels {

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

constexpr int kMostSteps = 1 << 20;
constexpr int kBrickSide = 4;  // in cells
constexpr int kStretch = 16;   // the steps that are skipped together

struct Occupancy {
  int cascades;
  std::array<int, 3> size;
  std::array<int, 3> bricks;  // on each axis; there are fewer than 2^31 in all
  const uint8_t* cells;       // [cascades, size...], aligned to 4 bytes
  uint8_t* filled_bricks;     // [cascades, bricks...]: workspace

  int brick_count() const { return cascades * bricks[0] * bricks[1] * bricks[2]; }
};

// Why a call is refused. Of several the last is reported.
enum class MarchFault : int16_t { kNone, kTooManySteps, kStepTooSmall, kJitter, kAabb };

// A stretch's number in the upper half, and a bit for each step that it keeps in the lower.
using StretchRecord = uint32_t;
constexpr int kRecordsPerRay = 32;

template <class Real>
struct alignas(16) RayPlan {
  std::array<Real, 3> origin;  // in units in which the innermost cascade is [-1, 1]^3
  std::array<Real, 3> direction;
  Real start;
  Real end;
  Real bend;         // the edge from which on they grow geometrically
  int32_t straight;  // its number
  int32_t records;   // the stretches that keep a step. If they do not all fit, the ray is marched again.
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

  RayPlan<Real>* plans;    // [count]: workspace
  StretchRecord* records;  // [count, kRecordsPerRay]: workspace
};

// Fills counts [count + 2] with 0, the number of samples of each ray, and a MarchFault.
template <class Backend, class Real>
void count_samples(Backend backend, const MarchArgs<Real>& args, int64_t* counts);

template <class Real>
struct Samples {
  const int64_t* offsets;  // [count + 1]
  Real* t_starts;
  Real* t_ends;
  int64_t* ray_ids;
};

// Goes on from the workspace that count_samples has left.
template <class Backend, class Real>
void write_samples(Backend backend, const MarchArgs<Real>& args, const Samples<Real>& out);

}  // namespace myop::kernels
