// Interpolation in ATen operators, for torch.func and forward-mode differentiation only. It follows
// grid_math.h and hash_math.h step by step, so that both treat edges and non-finite points alike.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "kernels/interpolate/interpolate.h"
#include "ops/common/launch.h"
#include "ops/interpolate/sample.h"

namespace myop::interpolate {
namespace {

// Pairs each entry of so_far [N, K] with both ends [N, 2] of the next axis, giving [N, 2K].
template <class Combine>
Tensor extend(const Tensor& so_far, const Tensor& low, const Tensor& high, const Combine& combine) {
  const Tensor ends = at::stack({low, high}, 1);
  return so_far.defined() ? combine(so_far.unsqueeze(2), ends.unsqueeze(1)).flatten(1) : ends;
}

// Blends corners [N, 2^D, F], given the weights [N, D] of the two ends of each axis.
Tensor blend(const Tensor& corners, const Tensor& low, const Tensor& high) {
  Tensor weights;
  for (int axis = 0; axis < low.sym_size(1); ++axis) {
    weights = extend(weights, low.select(1, axis), high.select(1, axis), std::multiplies());
  }
  const auto accumulator = at::toOpMathType(corners.scalar_type());
  return (corners.to(accumulator) * weights.to(accumulator).unsqueeze(2)).sum(1).to(corners.scalar_type());
}

Tensor sample_grid(const Tensor& grid, const Tensor& points, const Mode& mode) {
  // A tensor, because a symbolic size that is used as a number gets fixed.
  variable_list sizes;
  for (int axis = 0; axis < mode.grid_dims; ++axis)
    sizes.push_back(at::scalar_tensor(grid.sym_size(axis), points.options().dtype(at::kLong)));
  const Tensor size = at::stack(sizes);
  const Tensor extent = size.to(points.scalar_type());

  const Tensor scaled =
      mode.align_corners ? (points + 1) * ((extent - 1) / 2) : (points + 1) * (extent / 2) - 0.5;
  const Tensor unclamped = at::where(points.isinf(), points, scaled);
  const double outside = -2;
  const double minimum = mode.border ? 0 : outside;
  const Tensor maximum = mode.border ? extent - 1 : extent;
  const Tensor position =
      at::where(unclamped <= minimum, minimum, at::where(unclamped >= maximum, maximum, unclamped));
  const Tensor start = position.detach().nan_to_num(outside).floor();

  const Tensor low_vertex = start.to(at::kLong);
  Tensor rows;
  Tensor inside;
  for (int axis = 0; axis < mode.grid_dims; ++axis) {
    const Tensor low = low_vertex.select(1, axis);
    const Tensor high = low + 1;
    const Tensor count = size.select(0, axis);
    rows = extend(rows, low, high,
                  [&](const Tensor& outer, const Tensor& inner) { return outer * count + inner; });
    inside = extend(inside, (low >= 0) & (low < count), (high >= 0) & (high < count), std::bit_and());
  }
  // Gathering from the accumulator type makes the gradient sum in it.
  const Tensor table = grid.flatten(0, -2).to(at::toOpMathType(grid.scalar_type()));
  const Tensor corners = at::where(inside.unsqueeze(2), table.index({at::where(inside, rows, 0)}), 0);
  return blend(corners, start + 1 - position, position - start).to(grid.scalar_type());
}

// `unit` is float64, in which the position of a float32 point is exact.
Tensor sample_level(const Tensor& table, const Tensor& unit, const kernels::interpolate::HashLevel& level,
                    bool smoothstep) {
  const Tensor position = unit * level.scale + 0.5;
  const Tensor start = position.detach().nan_to_num(0).floor();
  const auto combine = [&](const Tensor& a, const Tensor& b) { return level.hashed ? a ^ b : a + b; };
  Tensor rows;
  for (int axis = 0; axis < unit.sym_size(1); ++axis) {
    const Tensor low = start.select(1, axis).to(at::kLong);
    const int64_t factor = axis == 0 ? 1 : level.factors[axis - 1];
    rows = extend(rows, low * factor, (low + 1) * factor, combine);
  }
  const Tensor corners = table.index({rows % int64_t{level.rows} + level.first_row});
  const Tensor is_nan = unit.isnan().any(1, /*keepdim=*/true).unsqueeze(2);
  const auto weight = [&](const Tensor& linear) {
    return smoothstep ? linear * linear * (3 - 2 * linear) : linear;
  };
  return blend(at::where(is_nan, 0, corners), weight(start + 1 - position), weight(position - start));
}

at::ScalarType position_type(const Tensor& values, const Tensor& points, const Mode& mode) {
  for (int axis = 0; axis < mode.grid_dims; ++axis) {
    if (TORCH_GUARD_OR_FALSE(values.sym_size(axis).sym_gt(kernels::interpolate::kMaxFloatAxis)))
      return at::kDouble;
  }
  return at::promoteTypes(at::toOpMathType(values.scalar_type()), points.scalar_type());
}

}  // namespace

Tensor sample_decomposition(const char* op, const Tensor& values, const Tensor& points, const Mode& mode) {
  check_sample(op, values, points, mode);
  const Tensor real = points.to(position_type(values, points, mode));
  if (!mode.on_grid()) return blend(values, (1 - real) / 2, (1 + real) / 2);
  return sample_grid(values, real.reshape({-1, mode.grid_dims}), mode)
      .view_symint(with_last_size(points, values.sym_size(-1)));
}

Tensor hash_decomposition(const char* op, const Tensor& table, const Tensor& points,
                          const HashLayout& layout) {
  const std::vector<kernels::interpolate::HashLevel> levels = check_hash_sample(op, table, points, layout);
  const Tensor wide_table = table.to(at::toOpMathType(table.scalar_type()));
  // The gradient passes at 0 and 1. Whether clamp's does depends on the version of torch.
  const Tensor wide = points.to(at::kDouble);
  const Tensor unit = at::where(wide < 0, 0, at::where(wide > 1, 1, wide));
  std::vector<Tensor> parts;
  parts.reserve(levels.size());
  for (const kernels::interpolate::HashLevel& level : levels)
    parts.push_back(sample_level(wide_table, unit, level, layout.smoothstep));
  return at::cat(parts, 1).to(table.scalar_type());
}

}  // namespace myop::interpolate
