// Only products with an `out` are called, since autocast leaves those alone.
#include "ops/depth/columns.h"

#include <ATen/Context.h>
#include <ATen/ops/add.h>
#include <ATen/ops/bmm.h>

#include <optional>

namespace myop::depth {
namespace {

// cuBLAS follows torch's setting for matrix products, which may allow more than that for convolutions.
class ConvolutionPrecision {
 public:
  ConvolutionPrecision() {
    if (!allows_tf32()) guard_.emplace();
  }

 private:
  std::optional<at::NoTF32Guard> guard_;
};

// [B, C, H, W] as [groups, pixels, channels]. It is a view if has_matrix_view() holds.
Tensor as_matrices(const Tensor& images, int64_t groups) {
  const int64_t channels = images.size(1) / groups;
  if (images.stride(1) == 1)
    return images.permute({0, 2, 3, 1}).reshape({-1, groups, channels}).transpose(0, 1);
  return images.transpose(0, 1).reshape({groups, channels, -1}).transpose(1, 2);
}

bool has_matrix_view(const Tensor& images) {
  return images.is_contiguous(at::MemoryFormat::ChannelsLast) ||
         (images.size(0) == 1 && images[0][0].is_contiguous());
}

Tensor new_matrices(const Box& box, int64_t channels, bool channels_last, const at::TensorOptions& options) {
  const int64_t rows = box.rows.count;
  const int64_t columns = box.columns.count;
  if (channels_last) return new_output({box.images, rows, columns, channels}, options).permute({0, 3, 1, 2});
  return new_output({channels, box.images, rows, columns}, options).transpose(0, 1);
}

// Calls body(box, columns [groups, pixels, slots x inputs]) for each part of the targets.
template <class Body>
void for_each_columns(const Pass& pass, const Tensor& target, const Body& body) {
  const Channels& channels = pass.channels;
  const int64_t inner = pass.sweep.slots() * channels.inputs;
  const int64_t bytes = channels.groups * (inner + channels.outputs) * target.element_size();
  const ConvolutionPrecision precision;
  for_each_part(pass.sweep, affordable_pixels(bytes, target.device()), [&](const Sweep& sweep) {
    const Tensor columns = new_output({sweep.targets.pixels(), channels.groups, inner}, target.options());
    Pass part = pass;
    part.sweep = sweep;
    launch_cuda(kDepthconv, target.device(),
                [&](auto cuda) { kernels::depth::write_columns(cuda, part, columns.mutable_data_ptr()); });
    body(sweep.targets, columns.transpose(0, 1));
  });
}

}  // namespace

bool allows_tf32() {
  return at::globalContext().allowTF32CuDNN(at::Float32Op::CONV) && !at::NoTF32Guard::should_disable_tf32();
}

Tensor rows_of(const Tensor& filter) {
  return filter.permute({0, 1, 3, 4, 2}).contiguous().flatten(2);
}

void convolve_columns(const Pass& pass, const Tensor& filter, const Tensor& bias, const Tensor& target) {
  const Tensor weights = rows_of(filter).transpose(1, 2);
  for_each_columns(pass, target, [&](const Box& box, const Tensor& columns) {
    Tensor view = view_of(target, box);
    const bool in_place = has_matrix_view(view);
    const Tensor result =
        in_place ? view : new_matrices(box, view.size(1), view.stride(1) == 1, view.options());
    Tensor matrices = as_matrices(result, pass.channels.groups);
    at::bmm_out(matrices, columns, weights);
    if (bias.defined()) {
      at::add_out(view, result, bias.view({-1, 1, 1}));
    } else if (!in_place) {
      view.copy_(result);
    }
  });
}

Tensor weight_gradient_of_columns(const Pass& pass, const Tensor& grad) {
  const Channels& channels = pass.channels;
  const at::ScalarType wide = accumulator_type(grad);
  Tensor total;
  for_each_columns(pass, grad, [&](const Box& box, const Tensor& columns) {
    const Tensor grads = as_matrices(view_of(grad, box), channels.groups).transpose(1, 2);
    Tensor sums =
        new_output({channels.groups, channels.outputs, columns.size(2)}, grad.options().dtype(wide));
    if (wide == grad.scalar_type()) {
      at::bmm_out(sums, grads, columns);
    } else {
      at::bmm_out(sums, grads, columns, wide);
    }
    total = total.defined() ? total.add_(sums) : sums;
  });
  return total;
}

Tensor columns_gradient(const Tensor& grad, const Box& box, const Tensor& weight_rows, bool channels_last) {
  const int64_t groups = weight_rows.size(0);
  const ConvolutionPrecision precision;
  Tensor result = new_matrices(box, groups * weight_rows.size(2), channels_last, grad.options());
  Tensor matrices = as_matrices(result, groups);
  at::bmm_out(matrices, as_matrices(view_of(grad, box), groups), weight_rows);
  return result;
}

}  // namespace myop::depth
