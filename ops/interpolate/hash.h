// The layout of a hash grid, and the host functions of its sample, splat and point_grad.
#pragma once

#include <vector>

#include "kernels/interpolate/hash.h"
#include "ops/common/operator.h"

namespace myop::interpolate {

struct HashLayout {
  int64_t levels;
  int64_t log2_table_size;
  int64_t base_resolution;
  double per_level_scale;
  bool smoothstep = false;

  // Raises unless these describe a grid of that many dimensions.
  std::vector<kernels::interpolate::HashLevel> checked_levels(const char* op, int64_t dims) const;
};

// Checks the arguments of hash_encode, and returns the levels.
std::vector<kernels::interpolate::HashLevel> check_hash_sample(const char* op, const Tensor& table,
                                                               const Tensor& points,
                                                               const HashLayout& layout);

Tensor hash_sample(const char* op, const Tensor& table, const Tensor& points, const OptionalTensor& direction,
                   const HashLayout& layout);
Tensor hash_splat(const char* op, const Tensor& grad, const Tensor& points, const OptionalTensor& direction,
                  c10::SymIntArrayRef size, const HashLayout& layout);
Tensor hash_point_grad(const char* op, const Tensor& grad, const Tensor& table, const Tensor& points,
                       const OptionalTensor& direction, const HashLayout& layout);

}  // namespace myop::interpolate
