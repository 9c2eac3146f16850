// The magnitude of the Sobel filters, with replicated borders.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"

namespace myop::kernels::image {

// Each array is [planes, height, width].
struct SobelArgs {
  DType dtype;
  int64_t planes;
  int64_t height;
  int64_t width;
  const void* image;
  const void* grad;  // of the result; backward only
  void* out;
};

template <class Backend>
void sobel(Backend backend, const SobelArgs& args);

template <class Backend>
void sobel_backward(Backend backend, const SobelArgs& args);

}  // namespace myop::kernels::image
