// An offset may point anywhere, so a pass reads whole images, a few at a time. Their windows are cut into
// parts whose columns fit in the workspace.
#include "ops/deform/convolution.h"

#include <ATen/Context.h>

#include <numeric>

#include "kernels/deform/deform.h"
#include "ops/common/precision.h"
#include "ops/conv/bias.h"
#include "ops/conv/rows.h"

namespace myop::deform {
namespace {

using kernels::conv::for_each_part;
using kernels::conv::Geometry;
using kernels::deform::Field;
using kernels::deform::Pass;

// Of the images at hand, in the accumulator type.
constexpr int64_t kMaxImageBytes = 96 << 20;

Field field_of(const Tensor& tensor) {
  return tensor.defined() ? Field{conv::image_of(tensor), kernel_dtype(tensor)} : Field{};
}

class Layer {
 public:
  Layer(const Operands& operands, const conv::Options& options)
      : operands_(operands),
        geometry_(conv::fprop_geometry(operands.input, options)),
        channels_(operands.input.size(1)),
        groups_(channels_ / operands.weight.size(1)),
        offset_groups_(operands.offset.size(1) / (2 * geometry_.taps())),
        slice_(std::gcd(channels_ / groups_, channels_ / offset_groups_)),
        image_bytes_(channels_ * operands.input.size(2) * operands.input.size(3) *
                     static_cast<int64_t>(c10::elementSize(accumulator_type(operands.input)))) {}

  int64_t groups() const { return groups_; }
  int64_t slice() const { return slice_; }

  // Or else the images are too large to be transposed. A sorted scatter needs channels-last.
  bool reads_rows(bool sorts = false) const {
    return image_bytes_ <= kMaxImageBytes || conv::is_channels_last(operands_.input) || sorts;
  }

  bool fits_implicit_gemm() const {
    const Tensor& input = operands_.input;
    const auto is_double = [](const Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == at::kDouble;
    };
    const int64_t pixel_bytes = channels_ * input.element_size();
    return input.is_cuda() && reads_rows() && !is_double(input) && !is_double(operands_.offset) &&
           !is_double(operands_.mask) && (input.scalar_type() != at::kFloat || convolutions_allow_tf32()) &&
           pixel_bytes % (32 * groups_) == 0 && pixel_bytes % (16 * offset_groups_) == 0 &&
           std::max(channels_ * geometry_.taps(), operands_.weight.size(0)) <= kernels::gemm::kMaxChannels &&
           tensor_cores(kDeformConv, input.device()) != kernels::gemm::TensorCores::kNone;
  }

  // docs/operators/deform.md states this rule, and the times behind it. Each tile of 128 windows by 128
  // outputs gathers its own samples, and has no split-K.
  bool gains_from_implicit_gemm() const {
    const int64_t outputs = operands_.weight.size(0) / groups_;
    const int64_t tiles =
        geometry_.targets.pixels() / 128 * kernels::ceil_div<int64_t>(outputs, 128) * groups_;
    if (operands_.input.scalar_type() == at::kFloat) return tiles >= 48;
    return tiles >= 192 && outputs >= 32 && outputs <= 128;
  }

  // How many windows' columns fit in the workspace, with their rows of the result.
  int64_t affordable_windows() const {
    const Tensor& input = operands_.input;
    const int64_t outputs = operands_.weight.size(0);
    const int64_t bytes = (channels_ * geometry_.taps() + outputs) * input.element_size() +
                          conv::WeightGradient::scratch_per_row(input, groups_, outputs / groups_);
    // A CPU gains from parts that stay in its cache. A GPU idles between small ones, and needs enough windows
    // to fill it however wide they are.
    constexpr int64_t kWindowsToFillAGpu = 20'000;
    const int64_t budget =
        input.is_cuda() ? std::clamp<int64_t>(kWindowsToFillAGpu * bytes, 64 << 20, 128 << 20) : 16 << 20;
    return std::max<int64_t>(budget / bytes, 1);
  }

  // Calls body(geometry) with the windows of a few images: at most `max_windows`, unless one has more.
  template <class Body>
  void for_each_images(int64_t max_windows, const Body& body) const {
    const int64_t windows = geometry_.targets.pixels() / geometry_.targets.images;
    const int64_t images =
        std::max<int64_t>(std::min(max_windows / windows, kMaxImageBytes / image_bytes_), 1);
    for_each_part(geometry_, images * windows, body);
  }

  // As the kernels read them.
  Tensor source(const Geometry& images, bool in_rows) const {
    const Tensor own = operands_.input.narrow(0, images.targets.first_image, images.targets.images);
    return in_rows ? conv::to_rows(kDeformConv, own) : dense(own);
  }

  // The source may be undefined.
  Pass pass(const Geometry& part, const Tensor& source, bool in_rows) const {
    const int64_t plane = int64_t{part.windows.y.size} * part.windows.x.size;
    return {.geometry = part,
            .dtype = kernel_dtype(operands_.input),
            .channels = channels_,
            .offset_groups = offset_groups_,
            .source = {data_or_null(source), in_rows ? channels_ : 1, in_rows ? 1 : plane},
            .offset = field_of(operands_.offset),
            .mask = field_of(operands_.mask)};
  }

  // [windows, groups, a group's columns]
  Tensor new_columns(const Geometry& part) const {
    return new_output({part.targets.pixels(), groups_, channels_ / groups_ * geometry_.taps()},
                      operands_.input.options());
  }

  void im2col(const Pass& pass, const Tensor& columns) const {
    launch(kDeformConv, columns.device(), [&](auto backend) {
      kernels::deform::im2col(backend, pass, {columns.mutable_data_ptr(), slice_});
    });
  }

  // A view of a weight in the order of the columns: [groups, outputs, slices, tap rows, tap columns, slice].
  Tensor in_column_order(const Tensor& weight) const {
    return weight.unflatten(1, {-1, slice_}).unflatten(0, {groups_, -1}).permute({0, 1, 2, 4, 5, 3});
  }

  // [groups, outputs, a group's columns]
  Tensor weight_rows() const { return dense(in_column_order(operands_.weight)).flatten(2); }

  // From [images, rows, columns, outputs].
  Tensor by_group(const Tensor& rows) const { return rows.view({-1, groups_, rows.size(3) / groups_}); }

 private:
  const Operands& operands_;
  Geometry geometry_;
  int64_t channels_;
  int64_t groups_;
  int64_t offset_groups_;
  int64_t slice_;
  int64_t image_bytes_;
};

void convolve_implicit_gemm(const Layer& layer, const Tensor& weight, const Tensor& bias, const Tensor& out) {
  constexpr int64_t kMaxWindows = int64_t{1} << 30;
  const Tensor filter = weight.unflatten(0, {layer.groups(), -1});
  layer.for_each_images(kMaxWindows, [&](const Geometry& images) {
    const Tensor source = layer.source(images, /*in_rows=*/true);
    for_each_part(images, kMaxWindows, [&](const Geometry& part) {
      const kernels::deform::ImplicitGemmArgs args{layer.pass(part, source, /*in_rows=*/true),
                                                   conv::channels_of(filter), conv::weights_of(filter),
                                                   data_or_null(bias), conv::image_of(out)};
      launch_cuda(kDeformConv, out.device(), [&](auto cuda) { convolve_implicit_gemm(cuda, args); });
    });
  });
}

void convolve_im2col(const Layer& layer, const Tensor& bias, const Tensor& out) {
  const Tensor weights = layer.weight_rows();
  const bool in_rows = layer.reads_rows();
  layer.for_each_images(layer.affordable_windows(), [&](const Geometry& images) {
    const Tensor source = layer.source(images, in_rows);
    for_each_part(images, layer.affordable_windows(), [&](const Geometry& part) {
      const Tensor columns = layer.new_columns(part);
      layer.im2col(layer.pass(part, source, in_rows), columns);
      const Tensor target = conv::view_of(out, part.targets);
      const Tensor rows = conv::rows_for(target, out.scalar_type());
      conv::multiply_rows(kDeformConv, columns, weights, bias, layer.by_group(rows));
      conv::from_rows(kDeformConv, rows, target);
    });
  });
}

// The columns' gradient is a GEMM. One pass over it gives the gradients to input, offset and mask, and leaves
// the columns in its place for the GEMM that gives the weights'.
void backward_through_columns(const Layer& layer, const Tensor& grad, const Operands& grads) {
  const bool deterministic = grad.is_cuda() && at::globalContext().deterministicAlgorithms();
  const bool in_rows = layer.reads_rows(deterministic && grads.input.defined());
  const bool to_samples = grads.offset.defined() || grads.mask.defined();
  const Tensor weights = to_samples || grads.input.defined() ? layer.weight_rows().mT() : Tensor();
  conv::WeightGradient weight_gradient;

  layer.for_each_images(layer.affordable_windows(), [&](const Geometry& images) {
    const Tensor source = to_samples || grads.weight.defined() ? layer.source(images, in_rows) : Tensor();
    Tensor grad_input;
    Tensor sums;
    if (grads.input.defined()) {
      grad_input = grads.input.narrow(0, images.targets.first_image, images.targets.images);
      const at::ScalarType wide = accumulator_type(grad);
      if (in_rows) {
        sums = conv::rows_for(grad_input, wide);
      } else {
        sums = wide == grad.scalar_type() ? grad_input
                                          : new_output(grad_input.sym_sizes(), grad.options().dtype(wide));
      }
      sums.zero_();
    }

    for_each_part(images, layer.affordable_windows(), [&](const Geometry& part) {
      const Tensor grad_rows = layer.by_group(conv::to_rows(kDeformConv, conv::view_of(grad, part.targets)));
      const Tensor columns = layer.new_columns(part);
      const Pass pass = layer.pass(part, source, in_rows);
      if (weights.defined()) {
        conv::multiply_rows(kDeformConv, grad_rows, weights, Tensor(), columns);
        const kernels::deform::Col2imArgs args{.pass = pass,
                                               .columns = {columns.mutable_data_ptr(), layer.slice()},
                                               .refill = grads.weight.defined(),
                                               .sums = data_or_null(sums),
                                               .deterministic = deterministic,
                                               .grad_offset = field_of(grads.offset),
                                               .grad_mask = field_of(grads.mask)};
        launch(kDeformConv, grad.device(), [&](auto backend) { kernels::deform::col2im(backend, args); });
      } else {
        layer.im2col(pass, columns);
      }
      if (grads.weight.defined()) weight_gradient.add(kDeformConv, columns, grad_rows);
    });

    if (sums.defined())
      in_rows ? conv::from_rows(kDeformConv, sums, grad_input) : void(grad_input.copy_(sums));
  });

  if (!grads.weight.defined()) return;
  const Tensor ordered = layer.in_column_order(grads.weight);
  ordered.copy_(weight_gradient.sum().view(ordered.sizes()));
}

}  // namespace

void convolve(const Operands& operands, const conv::Options& options, const Tensor& out) {
  const Layer layer(operands, options);
  if (layer.gains_from_implicit_gemm() && layer.fits_implicit_gemm())
    return convolve_implicit_gemm(layer, operands.weight, dense(operands.bias), out);
  convolve_im2col(layer, dense(operands.bias), out);
}

void convolve_backward(const Operands& operands, const conv::Options& options, const Tensor& grad,
                       const Operands& grads) {
  if (grads.bias.defined()) conv::bias_gradient(grad, grads.bias);
  if (grads.input.defined() || grads.offset.defined() || grads.weight.defined() || grads.mask.defined())
    backward_through_columns(Layer(operands, options), grad, grads);
}

}  // namespace myop::deform
