// Boxes prepared once for all the pairs that they are in.
#pragma once

#include "kernels/boxes/shapes_math.h"
#include "kernels/common/warp.cuh"
#include "kernels/common/workspace.h"

namespace myop::kernels {

template <class Shape>
struct PreparedBoxes {
  Shape* shapes;
  Rectangle<typename Shape::Scalar>* outlines;
};

template <class Shape>
__global__ void prepare_boxes_kernel(const typename Shape::Scalar* boxes, const int32_t* order, int64_t count,
                                     bool flat, PreparedBoxes<Shape> out) {
  const int64_t i = global_thread();
  if (i >= count) return;
  const Shape shape = Shape::read(boxes + (order == nullptr ? i : order[i]) * Shape::kValues, flat);
  out.shapes[i] = shape;
  out.outlines[i] = shape.outline();
}

// In the given order, unless that is null.
template <class Shape, class Real>
PreparedBoxes<Shape> prepare_boxes(Cuda cuda, const Real* boxes, const int32_t* order, int64_t count,
                                   bool flat, Workspace& workspace) {
  const PreparedBoxes<Shape> prepared{workspace.take<Shape>(count), workspace.take<Rectangle<Real>>(count)};
  prepare_boxes_kernel<<<blocks_for(count, kBlockSize), kBlockSize, 0, cuda.stream>>>(boxes, order, count,
                                                                                      flat, prepared);
  return prepared;
}

// Bit i says whether outlines[first + i * stride], of those before `end`, meets the given one.
//
// Few pairs are near, and their IoU costs fifty such tests. Lanes that first collect their near pairs then
// compute those side by side, where otherwise the warp would wait for one lane at a time.
template <class Real, class Index>
__device__ __forceinline__ uint32_t near_among(const Rectangle<Real>& outline,
                                               const Rectangle<Real>* outlines, Index first, Index stride,
                                               Index end) {
  uint32_t near = 0;
  uint32_t bit = 1;
  end = min(end, first + kWarpSize * stride);
#pragma unroll 4
  for (Index i = first; i < end; i += stride, bit <<= 1) {
    if (outline.meets(Rectangle<Real>(outlines[i]))) near |= bit;
  }
  return near;
}

}  // namespace myop::kernels
