// The order in which the CUDA kernels take a convolution's windows: in strips of a few columns, so that
// consecutive windows form a patch whose samples overlap.
#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/deform/convolution_math.h"

namespace myop::kernels::deform {

class WindowOrder {
 public:
  explicit WindowOrder(const conv::Geometry& geometry)
      : box_(geometry.targets),
        count_(static_cast<int>(box_.pixels())),
        image_(box_.pixels() / box_.images),
        strip_(int64_t{box_.rows.count} * std::min(kStripWidth, box_.columns.count)),
        last_width_((box_.columns.count - 1) % kStripWidth + 1),
        tap_columns_(geometry.tap_columns) {}

  __host__ __device__ __forceinline__ int count() const { return count_; }

  __device__ __forceinline__ Pixel window(int index) const {
    const int image = image_.divide(index);
    index -= image * image_.value;
    const int strip = strip_.divide(index);
    index -= strip * strip_.value;
    const bool is_last = (strip + 1) * kStripWidth >= box_.columns.count;
    const int row = is_last ? last_width_.divide(index) : index / kStripWidth;
    const int column = strip * kStripWidth + index - row * (is_last ? last_width_.value : kStripWidth);
    return {box_.first_image + image, box_.rows.first + row, box_.columns.first + column};
  }

  // Its place among the windows in their ordinary order.
  __device__ __forceinline__ int row(Pixel window) const {
    return static_cast<int>(window.image - box_.first_image) * image_.value +
           (window.y - box_.rows.first) * box_.columns.count + (window.x - box_.columns.first);
  }

  __device__ __forceinline__ KernelTap tap(int index) const {
    const int row = tap_columns_.divide(index);
    return {index, row, index - row * tap_columns_.value};
  }

 private:
  static constexpr int kStripWidth = 8;  // a sector of float32 in NCHW

  conv::Box box_;
  int count_;
  Divisor<int32_t> image_;
  Divisor<int32_t> strip_;
  Divisor<int32_t> last_width_;
  Divisor<int32_t> tap_columns_;
};

}  // namespace myop::kernels::deform
