// Transposes between any layout and channels-last on CUDA, for all floating types but float64. Doing so first
// is faster than gathering from NCHW for every tap.
#pragma once

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/conv/geometry.h"

namespace myop::kernels::conv {

// Some pixels of an image with `groups` times `channels` channels.
struct Patch {
  DType dtype;
  int64_t groups;
  int64_t channels;
  Image image;
  Box box;
};

// Writes [pixels, groups, group_vectors] of 16 bytes, with zeros after each group's channels.
void to_channels_last(Cuda cuda, const Patch& patch, int group_vectors, void* rows);

// Reads [pixels, channels] of `rows_dtype`, which is the patch's or float32. There is one group, of whole
// 16-byte vectors.
void from_channels_last(Cuda cuda, const Patch& patch, DType rows_dtype, const void* rows);

}  // namespace myop::kernels::conv
