#include "ops/depth/depth_gradient.h"

#include "ops/depth/im2col.h"

namespace myop::depth {

void depth_gradient(const char* op, const Layer& layer, const Tensor& input, const Tensor& grad,
                    const Tensor& grad_depth) {
  const bool pooling = !layer.filter.defined();
  const bool by_channel = pooling || layer.is_depthwise();
  const int64_t taps = layer.fprop.taps();
  const int64_t groups = by_channel ? 1 : layer.filter.size(0);
  const int64_t inputs = input.size(1) / groups;
  const auto wide = input.options().dtype(accumulator_type(input));
  const Tensor sums =
      grad_depth.dtype() == wide.dtype() ? grad_depth : new_output(grad_depth.sym_sizes(), wide);
  sums.zero_();
  Tensor weights;
  if (!pooling) weights = by_channel ? channel_weights(layer.filter) : rows_of(layer.filter);

  const int64_t bytes = (taps + 1) * sums.element_size() +
                        (by_channel ? 0 : (taps * input.size(1) + grad.size(1)) * bytes_to_multiply(grad));
  for_each_part(layer.fprop, affordable_pixels(bytes, input.device()), [&](const Geometry& geometry) {
    const Box& box = geometry.targets;
    kernels::depth::DepthGradientArgs args{.geometry = geometry,
                                           .dtype = kernel_dtype(input),
                                           .channels = {groups, inputs, inputs},
                                           .source = image_of(input),
                                           .grad = image_of(grad),
                                           .weights = by_channel ? data_or_null(weights) : nullptr,
                                           .pooling = pooling,
                                           .reached = geometry.sources(),
                                           .gradient = image_of(sums)};
    if (args.reached.pixels() == 0) return;

    Tensor columns;
    if (!by_channel) {
      columns = multiply_pixels(grad, box, weights, input.stride(1) == 1);
      args.grad = image_of(columns, box);
      args.tap_stride = inputs * columns.stride(1);
      args.group_stride = taps * args.tap_stride;
    }
    launch(op, input.device(), [&](auto backend) { kernels::depth::add_depth_gradient(backend, args); });
  });
  if (!sums.is_same(grad_depth)) grad_depth.copy_(sums);
}

}  // namespace myop::depth
