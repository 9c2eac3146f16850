// The host functions of sample, splat and point_grad: check, allocate, launch.
#include "ops/interpolate/sample.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>

#include "kernels/interpolate/interpolate.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/primitives/scatter.h"

namespace myop::interpolate {
namespace {

const char* values_name(const Mode& mode) {
  return mode.on_grid() ? "grid" : "feats";
}

// Checks the shape of the values against that of the points.
void check_layout(const Check& check, c10::SymIntArrayRef size, const Tensor& points, const Mode& mode) {
  if (mode.on_grid()) {
    mode.grid_dims == 2 ? check.shape("grid", size, {"X", "Y", "F"})
                        : check.shape("grid", size, {"X", "Y", "Z", "F"});
    for (int axis = 0; axis < mode.grid_dims; ++axis) {
      TORCH_SYM_CHECK(size[axis].sym_gt(0), check.op, ": grid must have at least one cell on each axis, got ",
                      size);
    }
    check.rows({"points", points}, mode.grid_dims);
  } else {
    check.shape("feats", size, {"N", kernels::interpolate::kCorners, "F"});
    check.shape({"points", points}, {{"N", size[0]}, 3});
  }
  check.floating({"points", points});
}

void check_grad(const Check& check, const Tensor& grad, const Tensor& points, const c10::SymInt& channels) {
  check.floating({"grad", grad});
  check.same_device({"grad", grad}, {"points", points});
  check.result_gradient(grad, with_last_size(points, channels), {"grad", grad});
}

void check_direction(const Check& check, const OptionalTensor& direction, const Tensor& points) {
  if (direction.has_value()) check.like({"direction", *direction}, {"points", points});
}

// `size` is that of the values. They or `grad` may be undefined.
kernels::interpolate::InterpolateArgs interpolate_args(Pointers& pointers, const Tensor& values,
                                                       const Tensor& grad, const Tensor& points,
                                                       const OptionalTensor& direction, at::IntArrayRef size,
                                                       const Mode& mode, const Tensor& out) {
  // The gradient of a sum or a mean is one row, expanded, and stays so.
  const bool one_row = grad.defined() && grad.dim() == 2 && grad.stride(0) == 0;
  return {.dtype = kernel_dtype(values.defined() ? values : grad),
          .point_dtype = kernel_dtype(points),
          .count = points.numel() / points.size(-1),
          .channels = size.back(),
          .grid = mode.on_grid()
                      ? kernels::interpolate::GridShape{mode.grid_dims,
                                                        {size[0], size[1], mode.grid_dims == 3 ? size[2] : 1},
                                                        mode.border,
                                                        mode.align_corners}
                      : kernels::interpolate::GridShape{},
          .points = pointers.contiguous(points),
          .direction = pointers.contiguous(or_undefined(direction)),
          .values = pointers.contiguous(values),
          .grad = pointers.contiguous(one_row ? grad[0] : grad),
          .grad_stride = one_row || !grad.defined() ? 0 : size.back(),
          .out = out.mutable_data_ptr()};
}

Tensor splat_on_grid(const char* op, const Tensor& grad, const Tensor& points,
                     const OptionalTensor& direction, c10::SymIntArrayRef size, const Mode& mode) {
  const auto accumulator = grad.options().dtype(at::toOpMathType(grad.scalar_type()));
  const Tensor sums = new_output(size, accumulator).zero_();
  if (grad.numel() == 0) return sums.to(grad.scalar_type());

  Pointers pointers;
  auto args = interpolate_args(pointers, {}, grad, points, direction, sums.sizes(), mode, sums);
  if (grad.is_cuda() && at::globalContext().deterministicAlgorithms()) {
    const Tensor vertices = new_output({args.count, 1 << mode.grid_dims}, accumulator.dtype(at::kLong));
    const Tensor weights = new_output(vertices.sym_sizes(), accumulator);
    args.out = weights.mutable_data_ptr();
    launch_cuda(op, grad.device(), [&](auto cuda) {
      kernels::interpolate::grid_list_corners(cuda, args, vertices.mutable_data_ptr<int64_t>());
    });
    primitives::scatter_add(op, grad.reshape({1, args.count, args.channels}), vertices, weights,
                            sums.view({1, -1, args.channels}));
  } else {
    launch(op, grad.device(), [&](auto backend) { kernels::interpolate::grid_splat(backend, args); });
  }
  return sums.dtype() == grad.dtype() ? sums : new_output(size, grad.options()).copy_(sums);
}

}  // namespace

void check_sample(const char* op, const Tensor& values, const Tensor& points, const Mode& mode) {
  const Check check{op};
  check.floating({values_name(mode), values});
  check_layout(check, values.sym_sizes(), points, mode);
  check.same_device({"points", points}, {values_name(mode), values});
}

Tensor sample(const char* op, const Tensor& values, const Tensor& points, const OptionalTensor& direction,
              const Mode& mode) {
  check_sample(op, values, points, mode);
  check_direction({op}, direction, points);
  Tensor out = new_output(with_last_size(points, values.sym_size(-1)), values.options());
  if (!has_elements(out)) return out;

  Pointers pointers;
  const auto args = interpolate_args(pointers, values, {}, points, direction, values.sizes(), mode, out);
  launch(op, out.device(), [&](auto backend) {
    mode.on_grid() ? kernels::interpolate::grid_sample(backend, args)
                   : kernels::interpolate::trilinear_sample(backend, args);
  });
  return out;
}

Tensor splat(const char* op, const Tensor& grad, const Tensor& points, const OptionalTensor& direction,
             c10::SymIntArrayRef size, const Mode& mode) {
  check_layout({op}, size, points, mode);
  check_grad({op}, grad, points, size.back());
  check_direction({op}, direction, points);
  if (mode.on_grid() && !grad.is_meta()) return splat_on_grid(op, grad, points, direction, size, mode);
  Tensor out = new_output(size, grad.options());
  if (!has_elements(out)) return out;

  Pointers pointers;
  const auto args = interpolate_args(pointers, {}, grad, points, direction, out.sizes(), mode, out);
  launch(op, out.device(), [&](auto backend) { kernels::interpolate::trilinear_splat(backend, args); });
  return out;
}

Tensor point_grad(const char* op, const Tensor& grad, const Tensor& values, const Tensor& points,
                  const OptionalTensor& direction, const Mode& mode) {
  check_sample(op, values, points, mode);
  check_grad({op}, grad, points, values.sym_size(-1));
  Check{op}.same_dtype({"grad", grad}, {values_name(mode), values});
  check_direction({op}, direction, points);
  Tensor out = new_output(points.sym_sizes(), points.options());
  if (!has_elements(out)) return out;
  if (values.size(-1) == 0) return out.zero_();

  Pointers pointers;
  const auto args = interpolate_args(pointers, values, grad, points, direction, values.sizes(), mode, out);
  launch(op, out.device(), [&](auto backend) {
    mode.on_grid() ? kernels::interpolate::grid_point_grad(backend, args)
                   : kernels::interpolate::trilinear_point_grad(backend, args);
  });
  return out;
}

}  // namespace myop::interpolate
