// The samples of a deformable convolution: one for each window, offset group and tap.
#pragma once

#include "kernels/deform/sample_math.h"

namespace myop::kernels::deform {

// An offset and a mask, or their gradients.
struct Fields {
  const Field& offset;
  const Field& mask;

  MYOP_INLINE SampleArrays arrays() const { return {{offset.data, offset.dtype}, {mask.data, mask.dtype}}; }

  // `channel` is the mask's: offset group * taps + tap.
  MYOP_INLINE SampleIndex index(Pixel window, int64_t channel) const {
    return index(offset.offset(window), mask.offset(window), channel);
  }

  MYOP_INLINE SampleIndex index(int64_t in_offset, int64_t in_mask, int64_t channel) const {
    const int64_t y = in_offset + 2 * channel * offset.channel_stride;
    return {y, y + offset.channel_stride, in_mask + channel * mask.channel_stride};
  }
};

struct KernelTap {
  int index;
  int row;
  int column;
};

template <class A, class P>
MYOP_INLINE Sample<A> sample_beside(const conv::Geometry& geometry, Pixel window, KernelTap tap, P y, P x,
                                    A scale) {
  const auto& [rows, columns] = geometry.windows;
  return Sample<A>::of(
      Coordinate<A>::beside(rows.start(window.y) + tap.row * rows.dilation, y),
      Coordinate<A>::beside(columns.start(window.x) + tap.column * columns.dilation, x), scale,
      static_cast<uint32_t>(window.image - geometry.targets.first_image) * rows.size * columns.size,
      rows.size, columns.size);
}

// `channel` is the mask's.
template <class A>
MYOP_INLINE Sample<A> read_sample(const Pass& pass, Pixel window, int64_t channel, KernelTap tap) {
  const Fields fields{pass.offset, pass.mask};
  return fields.arrays().read<A>(fields.index(window, channel), [&](auto y, auto x, A scale) {
    return sample_beside(pass.geometry, window, tap, y, x, scale);
  });
}

}  // namespace myop::kernels::deform
