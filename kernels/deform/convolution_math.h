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
MYOP_INLINE Sample<A> sample_beside(const conv::Windows& windows, Pixel window, KernelTap tap, P y, P x,
                                    A scale) {
  return Sample<A>::of(Coordinate<A>::beside(windows.y.start(window.y) + tap.row * windows.y.dilation, y),
                       Coordinate<A>::beside(windows.x.start(window.x) + tap.column * windows.x.dilation, x),
                       scale, windows.y.size, windows.x.size);
}

template <class A>
MYOP_INLINE PlacedSample<A> read_sample(const Pass& pass, int64_t group_channels, int64_t slice, Pixel window,
                                        int64_t group, KernelTap tap) {
  const conv::Geometry& geometry = pass.geometry;
  const Fields fields{pass.offset, pass.mask};
  const Sample<A> sample = fields.arrays().read<A>(
      fields.index(window, group * geometry.taps() + tap.index),
      [&](auto y, auto x, A scale) { return sample_beside(geometry.windows, window, tap, y, x, scale); });
  const int64_t channel = group * group_channels;
  return {sample,
          pass.source.offset({window.image, sample.y, sample.x}) + channel * pass.source.channel_stride,
          (geometry.targets.index(window) * pass.channels + channel) * geometry.taps() + tap.index * slice};
}

}  // namespace myop::kernels::deform
