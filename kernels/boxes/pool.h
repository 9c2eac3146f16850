// The points inside 3D boxes.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"

namespace myop::kernels::boxes {

template <class Real>
struct BoxedClouds {
  int64_t batch;
  int64_t points;      // of each cloud
  int64_t boxes;       // likewise
  const Real* xyz;     // [batch, points, 3]
  const Real* values;  // [batch, boxes, 7]
  Real margin;
};

// `inside` is [batch, boxes, points].
template <class Backend, class Real>
void mark_inside(Backend backend, const BoxedClouds<Real>& clouds, bool* inside);

// `first` [batch, points] gets the lowest box that holds each point, or -1.
template <class Backend, class Real>
void find_first_box(Backend backend, const BoxedClouds<Real>& clouds, int64_t* first);

// `index` [batch, boxes, samples] gets each box's first points, repeated in turn, or else -1. `counts`
// [batch, boxes] gets the number of different ones. There are at most 2^30 points and samples.
template <class Backend, class Real>
void list_inside(Backend backend, const BoxedClouds<Real>& clouds, int32_t samples, int32_t* index,
                 int64_t* counts);

// Each row of `out` is a point's position and then its features, or zeros for the index -1.
struct PoolArgs {
  DType dtype;
  int64_t batch;
  int64_t points;  // of each cloud
  int64_t boxes;   // likewise
  int64_t samples;
  int64_t channels;
  const int32_t* index;  // and counts, from list_inside
  const int64_t* counts;
  const void* xyz;       // [batch, points, 3]
  const void* features;  // [batch, points, channels]
  void* out;             // [batch, boxes, samples, 3 + channels]
};

template <class Backend>
void pool_points(Backend backend, const PoolArgs& args);

}  // namespace myop::kernels::boxes
