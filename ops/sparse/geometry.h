// From the arguments of a kernel map to its grids and its window.
#pragma once

#include "kernels/sparse/sites_math.h"
#include "ops/common/check.h"

namespace myop::sparse {

constexpr int64_t kMaxTaps = int64_t{1} << 20;

// The number of axes. On Meta that is all that is checked of the sites.
int checked_dims(const Check& check, const at::Tensor& indices, c10::SymIntArrayRef shape);

// Each list has one number, or one for each axis. An absent one changes nothing.
struct WindowArguments {
  at::IntArrayRef kernel_size;
  at::OptionalIntArrayRef stride;
  at::OptionalIntArrayRef padding;
  at::OptionalIntArrayRef dilation;
  at::OptionalIntArrayRef output_padding;
  bool transposed;
};

struct Geometry {
  kernels::sparse::Window window;
  kernels::sparse::Coordinates output_padding;
};

Geometry checked_geometry(const Check& check, int dims, const WindowArguments& arguments);

kernels::sparse::Grid checked_grid(const Check& check, c10::SymIntArrayRef shape,
                                   const c10::SymInt& batch_size);

// That of the dense layer's result.
kernels::sparse::Grid output_grid(const Check& check, const kernels::sparse::Grid& input,
                                  const Geometry& geometry);

// For the CPU. CUDA's kernels check the sites as they read them.
void check_sites(const Check& check, const kernels::sparse::Sites& sites, const at::Tensor& indices);

}  // namespace myop::sparse
