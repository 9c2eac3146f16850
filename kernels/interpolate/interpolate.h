// Trilinear interpolation, of each point's own eight corners (trilinear_*) or of a grid (grid_*). A grid may
// also be a plane, whose points have two coordinates and four corners.
//
// With w_c the weight of corner c at a point, the three kernels are the partial derivatives of
// sum_c w_c (grad . values_c), and so each other's backward:
//
//   sample, by grad:     out[N, F]  = sum_c w_c values_c
//   splat,  by values:   out_c     += w_c grad
//   point_grad,  by points:   out[N, 3]  = sum_c (gradient of w_c) (grad . values_c)
//
// Given a direction, w_c is replaced with its derivative along it, which yields every term of second order.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"

namespace myop::kernels::interpolate {

template <size_t kDims>
constexpr int kCornersIn = 1 << kDims;

constexpr int kCorners = kCornersIn<3>;

// On a longer axis float32 would misplace a point by more than 1/256 of a cell, so float64 is used.
constexpr int64_t kMaxFloatAxis = 1 << 16;

struct GridShape {
  int dims;                     // 2 or 3
  std::array<int64_t, 3> size;  // with a last 1 for a plane
  bool border;                  // or else zeros
  bool align_corners;
};

struct InterpolateArgs {
  DType dtype;        // of values and grad
  DType point_dtype;  // of points, direction and the point_grad
  int64_t count;      // N
  int64_t channels;   // F
  GridShape grid;     // read by grid_* only

  const void* points;     // [N, 3]
  const void* direction;  // [N, 3] or null
  const void* values;     // [N, 8, F] or [X, Y, Z, F]; not read by splat
  const void* grad;       // [N, F]; not read by sample
  int64_t grad_stride;    // F, or 0 if all points share one row
  void* out;
};

template <class Backend>
void trilinear_sample(Backend backend, const InterpolateArgs& args);
template <class Backend>
void trilinear_splat(Backend backend, const InterpolateArgs& args);
template <class Backend>
void trilinear_point_grad(Backend backend, const InterpolateArgs& args);

template <class Backend>
void grid_sample(Backend backend, const InterpolateArgs& args);
// Adds to out, which has the accumulator type of dtype. Only on the CPU is the order of the sums fixed.
template <class Backend>
void grid_splat(Backend backend, const InterpolateArgs& args);
template <class Backend>
void grid_point_grad(Backend backend, const InterpolateArgs& args);

// What grid_splat would add where: vertices [N, 8], -1 outside the grid, and weights [N, 8] in args.out.
void grid_list_corners(Cuda cuda, const InterpolateArgs& args, int64_t* vertices);

}  // namespace myop::kernels::interpolate
