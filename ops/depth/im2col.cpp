// Only matmuls with an `out` are called, since autocast leaves those alone.
#include "ops/depth/im2col.h"

#include <ATen/ops/add.h>
#include <ATen/ops/bmm.h>

#include "ops/common/precision.h"

namespace myop::depth {
namespace {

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

// cuBLAS is fastest on rows of whole 16 bytes.
int64_t aligned(int64_t elements) {
  return kernels::ceil_div<int64_t>(elements, 8) * 8;
}

// Calls body(box, columns [groups, pixels, taps x inputs]) for each part of the targets. The workspace
// leaves room for `copies` of those, and of the part of the target.
template <class Body>
void for_each_im2col(const Pass& pass, const Tensor& target, int64_t copies, const Body& body) {
  const Channels& channels = pass.channels;
  const int64_t inner = pass.geometry.taps() * channels.inputs;
  const int64_t bytes = copies * channels.groups * (inner + channels.outputs) * target.element_size();
  const bool few = channels.groups == 1 && channels.inputs <= kernels::depth::kFewChannels;
  const ConvolutionPrecisionGuard precision;
  for_each_part(pass.geometry, affordable_pixels(bytes, target.device()), [&](const Geometry& geometry) {
    const int64_t pixels = geometry.targets.pixels();
    const Tensor buffer =
        new_output({channels.groups * inner * (few ? aligned(pixels) : pixels)}, target.options());
    Pass part = pass;
    part.geometry = geometry;
    launch_cuda(kDepthconv, target.device(), [&](auto cuda) {
      if (few)
        return kernels::depth::im2col_transposed(cuda, part, buffer.mutable_data_ptr(), aligned(pixels));
      kernels::depth::im2col(cuda, part, buffer.mutable_data_ptr());
    });
    body(geometry.targets, few ? buffer.view({1, inner, -1}).narrow(2, 0, pixels).transpose(1, 2)
                               : buffer.view({pixels, channels.groups, inner}).transpose(0, 1));
  });
}

// Few CPUs multiply float16, and ATen's matmul without such instructions is ten times slower than float32's.
// In bfloat16 it needs AVX-512, or falls back to a scalar loop.
bool multiplies_in_float32(const Tensor& images) {
  const at::ScalarType type = images.scalar_type();
  return images.is_cpu() &&
         (type == at::kHalf || (type == at::kBFloat16 && cpu_isa() != kernels::Isa::kAvx512));
}

}  // namespace

Tensor rows_of(const Tensor& filter) {
  return filter.permute({0, 1, 3, 4, 2}).contiguous().flatten(2);
}

void convolve_im2col(const Pass& pass, const Tensor& filter, const Tensor& bias, const Tensor& target) {
  const Tensor weights = rows_of(filter).transpose(1, 2);
  for_each_im2col(pass, target, 1, [&](const Box& box, const Tensor& columns) {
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

Tensor weight_gradient_im2col(const Pass& pass, const Tensor& grad) {
  const Channels& channels = pass.channels;
  const at::ScalarType wide = accumulator_type(grad);
  const bool widen = needs_wide_factors(kDepthconv, grad);
  Tensor total;
  for_each_im2col(pass, grad, widen ? 3 : 1, [&](const Box& box, const Tensor& columns) {
    const Tensor grads = as_matrices(view_of(grad, box), channels.groups).transpose(1, 2);
    const int64_t inner = columns.size(2);
    Tensor sums = new_output({channels.groups, channels.outputs, aligned(inner)}, grad.options().dtype(wide))
                      .narrow(2, 0, inner);
    if (wide == grad.scalar_type() || widen) {
      at::bmm_out(sums, grads.to(wide), columns.to(wide));
    } else {
      at::bmm_out(sums, grads, columns, wide);
    }
    total = total.defined() ? total.add_(sums) : sums;
  });
  return total;
}

void convolve_col2im(const Pass& pass, const Tensor& source, const Tensor& filter, const Tensor& bias) {
  const auto [groups, inputs, outputs] =
      std::tuple(pass.channels.groups, pass.channels.inputs, pass.channels.outputs);
  const int64_t taps = filter.size(3) * filter.size(4);
  const int64_t terms = aligned(taps * outputs);
  const Tensor weights = filter.new_zeros({groups, inputs, terms});
  weights.narrow(2, 0, taps * outputs)
      .view({groups, inputs, filter.size(3), filter.size(4), outputs})
      .copy_(filter.permute({0, 2, 3, 4, 1}));
  const int64_t bytes = groups * (terms + inputs) * bytes_to_multiply(source);
  const int64_t max_pixels = pass.geometry.pixels_within_sources(affordable_pixels(bytes, source.device()));
  for_each_part(pass.geometry, max_pixels, [&](const Geometry& geometry) {
    const Box box = geometry.sources();
    const Tensor products = multiply_pixels(source, box, weights, /*channels_last=*/true);
    const Pass part{geometry, pass.dtype, pass.channels, image_of(products, box), pass.target};
    const kernels::depth::Col2imArgs args{part, terms, taps != geometry.taps(), data_or_null(bias)};
    launch(kDepthconv, source.device(), [&](auto backend) { kernels::depth::col2im(backend, args); });
  });
}

Tensor multiply_pixels(const Tensor& images, const Box& box, const Tensor& matrices, bool channels_last) {
  const int64_t groups = matrices.size(0);
  const at::ScalarType type = multiplies_in_float32(images) ? at::kFloat : images.scalar_type();
  const ConvolutionPrecisionGuard precision;
  const Tensor result =
      new_matrices(box, groups * matrices.size(2), channels_last, images.options().dtype(type));
  if (!has_elements(result)) return result.to(images.scalar_type());
  Tensor rows = as_matrices(result, groups);
  const Tensor pixels = as_matrices(view_of(images, box).to(type), groups);
  if (channels_last || !images.is_cpu()) {
    at::bmm_out(rows, pixels, matrices.to(type));
  } else {
    // In bfloat16, ATen's matmul is hundreds of times slower into a transposed result.
    Tensor transposed = rows.mT();
    at::bmm_out(transposed, matrices.to(type).mT(), pixels.mT());
  }
  return result.to(images.scalar_type());
}

int64_t bytes_to_multiply(const Tensor& images) {
  return images.element_size() + (multiplies_in_float32(images) ? int64_t{sizeof(float)} : 0);
}

}  // namespace myop::depth
