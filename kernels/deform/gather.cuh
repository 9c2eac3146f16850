// How the CUDA kernels read a sample's corners.
#pragma once

#include "kernels/common/cuda/vectors.cuh"
#include "kernels/deform/sample_math.h"

namespace myop::kernels::deform {

// Rows at a distance of less than 4 GiB, whose address takes one instruction. The compiler would otherwise
// work the start out again at each use, and these kernels are bound by their instructions.
template <class T>
class Rows {
 public:
  __device__ __forceinline__ Rows(T* first, int64_t stride)
      : first_(__cvta_generic_to_global(first)), bytes_(static_cast<uint32_t>(stride) * uint32_t{sizeof(T)}) {
    ptx::opaque(first_);
  }

  __device__ __forceinline__ T* operator[](uint32_t row) const {
    return static_cast<T*>(__cvta_global_to_generic(first_ + uint64_t{row} * bytes_));
  }

 private:
  uint64_t first_;
  uint32_t bytes_;
};

// A sample as it waits in shared memory for the lanes that take its channels.
template <class A>
struct alignas(16) Entry {
  CornerPixels pixels;
  std::array<A, kCorners> weights;

  __device__ __forceinline__ static Entry of(const Sample<A>& sample, int width) {
    return {sample.corners(width), sample.bilinear.weights()};
  }

  template <class V, class T>
  __device__ __forceinline__ void add_to(typename V::Values& sum, Rows<const T> source,
                                         int64_t channel_stride) const {
    MYOP_UNROLL
    for (int corner = 0; corner < kCorners; ++corner)
      add_scaled(sum, weights[corner],
                 V::load_if(pixels[corner] != kNoPixel, source[pixels[corner]], channel_stride));
  }
};

}  // namespace myop::kernels::deform
