// The kernels of deform_conv2d and deform_attention. "Sums" are of the type in which `dtype` is accumulated.
#pragma once

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/common/indices.h"
#include "kernels/conv/geometry.h"
#include "kernels/gemm/gemm.h"

namespace myop::kernels::deform {

using conv::Image;
using conv::Pixel;

// An offset or a mask, or its gradient, in a floating type of its own. Without data it is absent.
struct Field : Image {
  DType dtype = DType::kFloat32;
};

// So that a pixel's address is one multiplication of 32-bit numbers.
constexpr int64_t kMaxPixels = UINT32_MAX;
constexpr int64_t kMaxChannels = int64_t{1} << 28;

// Whole images, aligned: some in channels-last, or one in NCHW.
struct Source {
  const void* data;
  int64_t pixel_stride;
  int64_t channel_stride;
};

// Some windows of a deformable convolution. They are fewer than 2^31, and so are their columns' slices.
struct Pass {
  conv::Geometry geometry;
  DType dtype;
  int64_t channels;  // of the source
  int64_t offset_groups;
  Source source;  // the images of those windows
  Field offset;
  Field mask;

  MYOP_INLINE int64_t group_channels() const { return channels / offset_groups; }
};

// [targets, channels / slice, taps, slice], where `slice` divides a group's channels and an offset group's.
// So the columns of a group lie together, and so do those of an offset group.
struct Columns {
  void* data;
  int64_t slice;
};

template <class Backend>
void im2col(Backend, const Pass& pass, Columns columns);

// The gradients that follow from that of the columns. Whatever has no data is left out.
struct Col2imArgs {
  Pass pass;           // its source needs data only for the gradients to offset and mask, and to `refill`
  Columns columns;     // their gradient
  bool refill;         // whether to overwrite that with the columns, for the weights' gradient
  void* sums;          // in the source's layout. They gain its gradient.
  bool deterministic;  // then the source must be channels-last on CUDA
  Field grad_offset;
  Field grad_mask;
};

template <class Backend>
void col2im(Backend, const Col2imArgs& args);

// The forward pass on tensor cores, without columns. The source is channels-last,
// with whole sectors in a group and whole 16-byte vectors in an offset group. Neither offset nor mask is
// float64.
struct ImplicitGemmArgs {
  Pass pass;
  gemm::Channels channels;
  gemm::Weights filter;
  const void* bias;  // may be null
  Image target;
};

void convolve_implicit_gemm(Cuda, const ImplicitGemmArgs& args);

// A contiguous array in a floating type of its own.
struct Floats {
  void* data;
  DType dtype;
};

// The forward pass checks `shapes`: it throws on the CPU, and trips a device assertion on CUDA.
struct AttentionArgs {
  DType dtype;
  int64_t batch;
  int64_t pixels;  // of all levels: at most 2^30
  int64_t heads;
  int64_t head_size;
  int64_t queries;  // likewise
  int64_t levels;
  int64_t points;     // at most 2^30 with the levels
  const void* value;  // [batch, pixels, heads, head_size]
  Indices shapes;     // [levels, 2]
  Floats locations;   // [batch, queries, heads, levels, points, 2]
  Floats weights;     // [batch, queries, heads, levels, points]
  void* out;          // [batch, queries, heads, head_size], or in backward its gradient
};

template <class Backend>
void attention(Backend, const AttentionArgs& args);

// Whatever has no data is left out.
struct AttentionBackwardArgs {
  AttentionArgs forward;
  void* sums;  // which gain the gradient to the value
  bool deterministic;
  Floats grad_locations;
  Floats grad_weights;
};

template <class Backend>
void attention_backward(Backend, const AttentionBackwardArgs& args);

}  // namespace myop::kernels::deform
