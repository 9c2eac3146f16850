// The host functions of sample, splat and slope: check, allocate, launch.
#include "ops/interpolate/primitives.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>

#include "kernels/interpolate/interpolate.h"
#include "ops/common/check.h"
#include "ops/common/launch.h"
#include "ops/common/ordered_scatter.h"

namespace myop::interpolate {
namespace {

const char* values_name(const Mode& mode) {
  return mode.on_grid ? "grid" : "feats";
}

// Checks the shape of the values against that of the points.
void check_layout(const Check& check, c10::SymIntArrayRef size, const Tensor& points, const Mode& mode) {
  if (mode.on_grid) {
    check.shape("grid", size, {"X", "Y", "Z", "F"});
    TORCH_SYM_CHECK(size[0].sym_gt(0) & size[1].sym_gt(0) & size[2].sym_gt(0), check.op,
                    ": grid must have at least one cell on each axis, got ", size);
    check.shape({"points", points}, {"N", 3});
  } else {
    check.shape("feats", size, {"N", kernels::kCorners, "F"});
    check.shape({"points", points}, {{"N", size[0]}, 3});
  }
  check.floating({"points", points});
}

void check_grad(const Check& check, const Tensor& grad, const Tensor& points, const c10::SymInt& channels) {
  check.floating({"grad", grad});
  check.shape({"grad", grad}, {{"N", points.sym_size(0)}, {"F", channels}});
  check.same_device({"grad", grad}, {"points", points});
}

void check_direction(const Check& check, const OptionalTensor& direction, const Tensor& points) {
  if (direction.has_value()) check.like({"direction", *direction}, {"points", points});
}

// The kernels' arguments, and the contiguous tensors that they point into.
class Call {
 public:
  Call(const Tensor& points, const OptionalTensor& direction, at::IntArrayRef size, const Mode& mode,
       const Tensor& out)
      : points_(points.contiguous()), direction_(direction.has_value() ? direction->contiguous() : Tensor()) {
    args.point_dtype = kernel_dtype(points);
    args.count = points.size(0);
    args.channels = size.back();
    if (mode.on_grid) args.grid = {{size[0], size[1], size[2]}, mode.border, mode.align_corners};
    args.points = points_.const_data_ptr();
    args.direction = direction_.defined() ? direction_.const_data_ptr() : nullptr;
    args.out = out.mutable_data_ptr();
  }

  void read_values(const Tensor& values) {
    values_ = values.contiguous();
    args.dtype = kernel_dtype(values);
    args.values = values_.const_data_ptr();
  }

  // The gradient of a sum or a mean is one row, expanded, and stays so.
  void read_grad(const Tensor& grad) {
    const bool one_row = grad.stride(0) == 0;
    grad_ = one_row ? grad[0].contiguous() : grad.contiguous();
    args.dtype = kernel_dtype(grad);
    args.grad = grad_.const_data_ptr();
    args.grad_stride = one_row ? 0 : args.channels;
  }

  kernels::InterpolateArgs args{};

 private:
  Tensor points_;
  Tensor direction_;
  Tensor values_;
  Tensor grad_;
};

Tensor splat_on_grid(const char* op, const Tensor& grad, const Tensor& points,
                     const OptionalTensor& direction, c10::SymIntArrayRef size, const Mode& mode) {
  const auto accumulator = grad.options().dtype(at::toOpMathType(grad.scalar_type()));
  const Tensor sums = new_output(size, accumulator).zero_();
  if (grad.numel() == 0) return sums.to(grad.scalar_type());

  Call call(points, direction, sums.sizes(), mode, sums);
  call.read_grad(grad);
  if (grad.is_cuda() && at::globalContext().deterministicAlgorithms()) {
    const Tensor vertices = new_output({points.size(0), kernels::kCorners}, accumulator.dtype(at::kLong));
    const Tensor weights = new_output(vertices.sym_sizes(), accumulator);
    call.args.out = weights.mutable_data_ptr();
    launch_cuda(op, grad.device(), [&](auto cuda) {
      kernels::grid_list_corners(cuda, call.args, vertices.mutable_data_ptr<int64_t>());
    });
    ordered_scatter(op, vertices, weights, grad, sums);
  } else {
    launch(op, grad.device(), [&](auto backend) { kernels::grid_splat(backend, call.args); });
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
  Tensor out = new_output({points.sym_size(0), values.sym_size(-1)}, values.options());
  if (!has_elements(out)) return out;

  Call call(points, direction, values.sizes(), mode, out);
  call.read_values(values);
  launch(op, out.device(), [&](auto backend) {
    mode.on_grid ? kernels::grid_sample(backend, call.args) : kernels::trilinear_sample(backend, call.args);
  });
  return out;
}

Tensor splat(const char* op, const Tensor& grad, const Tensor& points, const OptionalTensor& direction,
             c10::SymIntArrayRef size, const Mode& mode) {
  check_layout({op}, size, points, mode);
  check_grad({op}, grad, points, size.back());
  check_direction({op}, direction, points);
  if (mode.on_grid && !grad.is_meta()) return splat_on_grid(op, grad, points, direction, size, mode);
  Tensor out = new_output(size, grad.options());
  if (!has_elements(out)) return out;

  Call call(points, direction, out.sizes(), mode, out);
  call.read_grad(grad);
  launch(op, out.device(), [&](auto backend) { kernels::trilinear_splat(backend, call.args); });
  return out;
}

Tensor slope(const char* op, const Tensor& grad, const Tensor& values, const Tensor& points,
             const OptionalTensor& direction, const Mode& mode) {
  check_sample(op, values, points, mode);
  check_grad({op}, grad, points, values.sym_size(-1));
  Check{op}.same_dtype({"grad", grad}, {values_name(mode), values});
  check_direction({op}, direction, points);
  Tensor out = new_output(points.sym_sizes(), points.options());
  if (!has_elements(out)) return out;
  if (values.size(-1) == 0) return out.zero_();

  Call call(points, direction, values.sizes(), mode, out);
  call.read_values(values);
  call.read_grad(grad);
  launch(op, out.device(), [&](auto backend) {
    mode.on_grid ? kernels::grid_slope(backend, call.args) : kernels::trilinear_slope(backend, call.args);
  });
  return out;
}

}  // namespace myop::interpolate
