// What trilinear and trilinear_grid share: three private operators, sample, splat and slope, which are each
// other's derivatives (see kernels/interpolate/interpolate.h).
#pragma once

#include "ops/common/operator.h"

namespace myop::interpolate {

// Where a point's corners come from. The private operators take it as an integer.
struct Mode {
  bool on_grid = false;  // or else each point has its own
  bool border = false;
  bool align_corners = false;

  static constexpr int64_t kCodes = 8;
  int64_t code() const { return (on_grid ? 1 : 0) | (border ? 2 : 0) | (align_corners ? 4 : 0); }
  static Mode from_code(int64_t code) { return {(code & 1) != 0, (code & 2) != 0, (code & 4) != 0}; }
};

// (values, points, direction, mode)
using Sample = Operator<"myop::_interpolate_sample",
                        Tensor(const Tensor&, const Tensor&, const OptionalTensor&, int64_t)>;
// (grad, points, direction, the size of the values, mode)
using Splat = Operator<"myop::_interpolate_splat", Tensor(const Tensor&, const Tensor&, const OptionalTensor&,
                                                          c10::SymIntArrayRef, int64_t)>;
// (grad, values, points, direction, mode)
using Slope = Operator<"myop::_interpolate_slope",
                       Tensor(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&, int64_t)>;

// Checks the arguments of a public operator.
void check_sample(const char* op, const Tensor& values, const Tensor& points, Mode mode);

// The host functions. `op` is the name for error messages.
Tensor sample(const char* op, const Tensor& values, const Tensor& points, const OptionalTensor& direction,
              Mode mode);
Tensor splat(const char* op, const Tensor& grad, const Tensor& points, const OptionalTensor& direction,
             c10::SymIntArrayRef size, Mode mode);
Tensor slope(const char* op, const Tensor& grad, const Tensor& values, const Tensor& points,
             const OptionalTensor& direction, Mode mode);

// The two halves of sample's autograd function, which the public operators use as their own.
void save_sample(AutogradContext* context, const Tensor& values, const Tensor& points,
                 const OptionalTensor& direction, Mode mode);
variable_list sample_backward(AutogradContext* context, const Tensor& grad);

// sample, from ATen operators.
Tensor sample_decomposition(const char* op, const Tensor& values, const Tensor& points, Mode mode);

}  // namespace myop::interpolate
