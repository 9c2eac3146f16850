// Boxes prepared once for all the pairs that they are in.
#pragma once

#include "kernels/boxes/shapes_math.h"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/primitives/scan.cuh"

namespace myop::kernels::boxes {

template <class Shape>
struct PreparedBoxes {
  Shape* shapes;
  Rectangle<typename Shape::Scalar>* aabbs;
};

template <class Shape>
__global__ void prepare_boxes_kernel(const typename Shape::Scalar* boxes, const int32_t* order, int64_t count,
                                     bool bev, PreparedBoxes<Shape> out) {
  const int64_t i = global_thread();
  if (i >= count) return;
  const Shape shape = Shape::read(boxes + (order == nullptr ? i : order[i]) * Shape::kValues, bev);
  out.shapes[i] = shape;
  out.aabbs[i] = shape.aabb();
}

// In the given order, unless that is null.
template <class Shape, class Real>
PreparedBoxes<Shape> prepare_boxes(Cuda cuda, const Real* boxes, const int32_t* order, int64_t count,
                                   bool bev) {
  const PreparedBoxes<Shape> prepared{cuda.workspace.take<Shape>(count),
                                      cuda.workspace.take<Rectangle<Real>>(count)};
  prepare_boxes_kernel<<<blocks_for(count, kBlockSize), kBlockSize, 0, cuda.stream>>>(boxes, order, count,
                                                                                      bev, prepared);
  return prepared;
}

// Bit i says whether AABBs[first + i * stride], of those before `end`, meets the given one.
template <class Real, class Index>
__device__ __forceinline__ uint32_t near_among(const Rectangle<Real>& aabb, const Rectangle<Real>* aabbs,
                                               Index first, Index stride, Index end) {
  uint32_t near = 0;
  uint32_t bit = 1;
  end = min(end, first + kWarpSize * stride);
#pragma unroll 4
  for (Index i = first; i < end; i += stride, bit <<= 1) {
    if (aabb.meets(Rectangle<Real>(aabbs[i]))) near |= bit;
  }
  return near;
}

// One set bit of some lane's mask.
struct NearPair {
  bool exists;
  int lane;
  int bit;
};

// Few pairs are near, and their IoU costs fifty tests of AABBs. So they are dealt out evenly to the lanes,
// whoever found them: the whole warp calls stop(NearPair) for 32 at a time, until it returns true.
template <class Stop>
__device__ __forceinline__ bool deal_out(uint32_t near, const Stop& stop) {
  const int end = primitives::warp_inclusive_sum(__popc(near));
  const int total = shuffle(end, kWarpSize - 1);
  for (int item = lane_id(); item - lane_id() < total; item += kWarpSize) {
    int lane = 0;
    MYOP_UNROLL
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      lane += shuffle(end, lane + step - 1) <= item ? step : 0;
    uint32_t bits = shuffle(near, lane);
    for (int later = shuffle(end, lane) - 1; later > item; --later) bits &= bits - 1;
    if (stop(NearPair{item < total, lane, lowest_bit(bits)})) return true;
  }
  return false;
}

}  // namespace myop::kernels::boxes
