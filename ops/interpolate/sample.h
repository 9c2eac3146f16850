// What the interpolation operators share: three private operators, sample, splat and point_grad, which are
// each other's derivatives (see kernels/interpolate/interpolate.h).
#pragma once

#include "ops/common/operator.h"
#include "ops/interpolate/hash.h"

namespace myop::interpolate {

// Where a point's corners come from. The private operators take it as a list of integers.
struct Mode {
  int grid_dims = 0;  // 2 or 3; or 0 if each point has corners of its own
  bool border = false;
  bool align_corners = false;
  std::optional<HashLayout> hash;  // if so, the flags mean nothing

  bool on_grid() const { return grid_dims > 0; }
  std::vector<int64_t> code() const;
  static Mode from_code(const char* op, at::IntArrayRef code);
};

// (values, points, direction, mode)
using Sample = Operator<"myop::_interpolate_sample",
                        Tensor(const Tensor&, const Tensor&, const OptionalTensor&, at::IntArrayRef)>;
// (grad, points, direction, the size of the values, mode)
using Splat = Operator<"myop::_interpolate_splat", Tensor(const Tensor&, const Tensor&, const OptionalTensor&,
                                                          c10::SymIntArrayRef, at::IntArrayRef)>;
// (grad, values, points, direction, mode). Users' caches of torch.compile hold the operator's name.
using PointGrad = Operator<"myop::_interpolate_slope", Tensor(const Tensor&, const Tensor&, const Tensor&,
                                                              const OptionalTensor&, at::IntArrayRef)>;

// Checks the arguments of a public operator.
void check_sample(const char* op, const Tensor& values, const Tensor& points, const Mode& mode);

// The host functions, but for those of a hash grid. `op` is the name for error messages.
Tensor sample(const char* op, const Tensor& values, const Tensor& points, const OptionalTensor& direction,
              const Mode& mode);
Tensor splat(const char* op, const Tensor& grad, const Tensor& points, const OptionalTensor& direction,
             c10::SymIntArrayRef size, const Mode& mode);
Tensor point_grad(const char* op, const Tensor& grad, const Tensor& values, const Tensor& points,
                  const OptionalTensor& direction, const Mode& mode);

// The two halves of sample's autograd function, which the public operators use as their own.
void save_sample(AutogradContext* context, const Tensor& values, const Tensor& points,
                 const OptionalTensor& direction, const Mode& mode);
variable_list sample_backward(AutogradContext* context, const Tensor& grad);

// sample, from ATen operators.
Tensor sample_decomposition(const char* op, const Tensor& values, const Tensor& points, const Mode& mode);
Tensor hash_decomposition(const char* op, const Tensor& table, const Tensor& points,
                          const HashLayout& layout);

}  // namespace myop::interpolate
