// Which window each point lies in, and where within it.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/indices.h"

namespace myop::kernels::attention {

struct WindowGrid {
  int64_t points;
  const float* xyz;  // [points, 3]
  std::array<float, 3> window_size;
  std::array<float, 3> shift;  // half a window, or 0
  bool from_zero;              // whether the windows start there, or else at the points' minimum corner
};

// The sort counts in 32 bits. This many points already take 200 GB.
constexpr int64_t kMaxCudaPoints = 4'000'000'000;

struct WindowPartitionArgs {
  WindowGrid grid;
  Indices batch;                 // [points] or none
  const double* floating_batch;  // in its place, or null; only CUDA checks that the values are whole
  int64_t* order;                // [points]
  int64_t* offsets;              // [points + 1]
};

struct WindowBinsArgs {
  WindowGrid grid;
  std::array<float, 3> bin_size;
  int32_t* bins;  // [points, 3]
};

template <class Backend>
void window_partition(Backend, const WindowPartitionArgs& args);

template <class Backend>
void window_bins(Backend backend, const WindowBinsArgs& args);

}  // namespace myop::kernels::attention
