// The C++ interface of myop. Each function goes through torch's dispatcher, so it runs on the CPU or CUDA,
// records gradients, and throws c10::Error on a bad argument. docs/operators.md has the details.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#if !defined(_WIN32)
#define MYOP_API __attribute__((visibility("default")))
#elif defined(myop_EXPORTS)
#define MYOP_API __declspec(dllexport)
#else
#define MYOP_API __declspec(dllimport)
#endif

namespace myop {

/// Equals torch::relu.
MYOP_API at::Tensor myrelu(const at::Tensor& self);

/// Equals torch::mul, with broadcasting and type promotion.
MYOP_API at::Tensor mymul(const at::Tensor& self, const at::Tensor& other);

/// Blends each point's own eight corners: feats [N, 8, F] and points [N, 3] in [-1, 1] give [N, F].
MYOP_API at::Tensor trilinear(const at::Tensor& feats, const at::Tensor& points);

/// trilinear under its older name.
MYOP_API at::Tensor trilinear_interpolation(const at::Tensor& feats, const at::Tensor& points);

/// Samples grid [X, Y, Z, F] at points [N, 3], (x, y, z) in [-1, 1], giving [N, F]. The padding is "zeros" or
/// "border".
MYOP_API at::Tensor trilinear_grid(const at::Tensor& grid, const at::Tensor& points,
                                   std::string_view padding = "zeros", bool align_corners = true);

}  // namespace myop
