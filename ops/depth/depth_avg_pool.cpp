#include "ops/common/operator.h"
#include "ops/depth/depth_gradient.h"
#include "ops/myop.h"

namespace myop::depth::pool {
namespace {

using Gradients = std::tuple<Tensor, Tensor>;

using Pool = Operator<"myop::depth_avg_pool", Tensor(const Tensor&, const Tensor&, at::IntArrayRef,
                                                     at::IntArrayRef, at::IntArrayRef, double)>;
using Backward = Operator<"myop::_depth_avg_pool_backward",
                          Gradients(const Tensor&, const Tensor&, const Tensor&, at::IntArrayRef,
                                    at::IntArrayRef, at::IntArrayRef, double, int64_t)>;

enum Input { kInput, kDepth };
constexpr Check kCheck{Pool::kName};

Checked check_arguments(const Tensor& input, const Tensor& depth, at::IntArrayRef kernel_size,
                        at::IntArrayRef stride, at::IntArrayRef padding, double alpha) {
  kCheck.shape({"input", input}, {"B", "C", "H", "W"});
  const conv::Pair kernel = conv::checked_pair(kCheck, "kernel_size", kernel_size, 1);
  const conv::Options options{.kernel = {kernel[0], kernel[1]},
                              .stride = conv::checked_pair(kCheck, "stride", stride, 1),
                              .padding = conv::checked_pair(kCheck, "padding", padding, 0),
                              .dilation = {1, 1},
                              .pooling = true};
  TORCH_CHECK(2 * options.padding[0] <= kernel[0] && 2 * options.padding[1] <= kernel[1], kCheck.op,
              ": padding must be at most half of kernel_size ", kernel_size, ", got ", padding);
  check_depth(kCheck, input, depth, alpha);
  return {options, conv::checked_result_sizes(kCheck, input, options, input.sym_size(1)),
          conv::format_for(conv::is_channels_last(input))};
}

kernels::depth::DepthwiseArgs pooling_of(const Geometry& geometry, const Tensor& source,
                                         const Tensor& target) {
  return {.pass = make_pass(geometry, {source.size(1), 1, 1}, source, target), .pooling = true};
}

Tensor host(const Tensor& any_input, const Tensor& depth, at::IntArrayRef kernel_size, at::IntArrayRef stride,
            at::IntArrayRef padding, double alpha) {
  const Checked checked = check_arguments(any_input, depth, kernel_size, stride, padding, alpha);
  Tensor out = new_output(checked.sizes, any_input.options(), checked.format);
  if (!has_elements(out)) return out;
  const Tensor input = dense(any_input, checked.format);
  Pointers pointers;
  const Geometry geometry = fprop_geometry(pointers, depth, checked, alpha);
  launch(kCheck.op, out.device(),
         [&](auto backend) { kernels::depth::depthwise(backend, pooling_of(geometry, input, out)); });
  return out;
}

void input_gradient(const Geometry& fprop, const Tensor& grad, const Tensor& grad_input) {
  Geometry dgrad = fprop;
  dgrad.reverse();
  const int64_t max_windows = affordable_pixels(sizeof(double), grad.device());
  for_each_part(dgrad, dgrad.pixels_within_sources(max_windows), [&](const Geometry& geometry) {
    kernels::depth::DepthwiseArgs args = pooling_of(geometry, grad, grad_input);
    Geometry& windows = args.reciprocals.geometry = fprop;
    windows.targets = geometry.sources();
    launch(kCheck.op, grad.device(), [&](auto backend) {
      if (windows.targets.pixels() > 0)
        kernels::depth::write_reciprocals(backend, args.pass.dtype, args.reciprocals);
      kernels::depth::depthwise(backend, args);
    });
  });
}

Gradients backward_host(const Tensor& any_grad, const Tensor& input, const Tensor& depth,
                        at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
                        double alpha, int64_t wanted) {
  const Checked checked = check_arguments(input, depth, kernel_size, stride, padding, alpha);
  conv::check_grad(kCheck, any_grad, input, checked.sizes);
  const Tensor grad_input = new_gradient(input, is_wanted(wanted, kInput), input, checked.format);
  const Tensor grad_depth = new_gradient(depth, is_wanted(wanted, kDepth), input);
  if (!has_elements(any_grad)) return {grad_input, any_grad.is_meta() ? grad_depth : grad_depth.zero_()};

  Pointers pointers;
  const Geometry fprop = fprop_geometry(pointers, depth, checked, alpha);
  const Tensor grad = dense(any_grad, checked.format);
  if (is_wanted(wanted, kInput)) input_gradient(fprop, grad, grad_input);
  if (is_wanted(wanted, kDepth))
    depth_gradient(kCheck.op, {fprop}, dense(input, checked.format), grad, grad_depth);
  return {grad_input, grad_depth};
}

struct PoolGradient : Gradient<PoolGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& depth,
                        at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
                        double alpha) {
    context->save_for_backward({input, depth});
    context->saved_data["kernel_size"] = kernel_size;
    context->saved_data["stride"] = stride;
    context->saved_data["padding"] = padding;
    context->saved_data["alpha"] = alpha;
    return Pool::call_below_autograd(input, depth, kernel_size, stride, padding, alpha);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const int64_t wanted = wanted_gradients(context, saved);
    variable_list grads(6);
    std::tie(grads[kInput], grads[kDepth]) = Backward::call(
        grad[0], saved[kInput], saved[kDepth], data["kernel_size"].toIntVector(),
        data["stride"].toIntVector(), data["padding"].toIntVector(), data["alpha"].toDouble(), wanted);
    return only_wanted(std::move(grads), wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Pool::define<host, PoolGradient>(
      library,
      "(Tensor input, Tensor depth, int[2] kernel_size, int[2] stride=1, int[2] padding=0, float alpha=1.) "
      "-> Tensor");
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor input, Tensor depth, int[2] kernel_size, int[2] stride, int[2] padding, "
      "float alpha, int wanted) -> (Tensor, Tensor)");
}

}  // namespace myop::depth::pool

namespace myop {

Tensor depth_avg_pool(const Tensor& input, const Tensor& depth, at::IntArrayRef kernel_size,
                      at::IntArrayRef stride, at::IntArrayRef padding, double alpha) {
  return depth::pool::Pool::call(input, depth, kernel_size, stride, padding, alpha);
}

}  // namespace myop
