#include "ops/common/operator.h"
#include "ops/depth/depth_gradient.h"
#include "ops/myop.h"

namespace myop {
namespace {

using Ints = at::IntArrayRef;
using Gradients = std::tuple<Tensor, Tensor>;

using Pool = Operator<"myop::depth_avg_pool", Tensor(In, In, Ints, Ints, Ints, double)>;
using Backward =
    Operator<"myop::_depth_avg_pool_backward", Gradients(In, In, In, Ints, Ints, Ints, double, int64_t)>;

enum Input { kInput, kDepth };
constexpr Check kCheck{Pool::kName};

depth::Checked check_arguments(In input, In depth, Ints kernel_size, Ints stride, Ints padding,
                               double alpha) {
  kCheck.shape({"input", input}, {"B", "C", "H", "W"});
  const depth::Pair kernel = depth::checked_pair(kCheck, "kernel_size", kernel_size, 1);
  const depth::Options options{.kernel = {kernel[0], kernel[1]},
                               .stride = depth::checked_pair(kCheck, "stride", stride, 1),
                               .padding = depth::checked_pair(kCheck, "padding", padding, 0),
                               .dilation = {1, 1},
                               .alpha = alpha,
                               .pooling = true};
  TORCH_CHECK(2 * options.padding[0] <= kernel[0] && 2 * options.padding[1] <= kernel[1], kCheck.op,
              ": padding must be at most half of kernel_size ", kernel_size, ", got ", padding);
  return {options, depth::checked_result_sizes(kCheck, input, depth, options, input.sym_size(1)),
          depth::format_for(depth::is_channels_last(input))};
}

kernels::depth::ChannelwiseArgs pooling_of(const depth::Sweep& sweep, In source, In target) {
  return {.pass = depth::make_pass(sweep, {source.size(1), 1, 1}, source, target), .pooling = true};
}

Tensor host(In any_input, In depth, Ints kernel_size, Ints stride, Ints padding, double alpha) {
  const depth::Checked checked = check_arguments(any_input, depth, kernel_size, stride, padding, alpha);
  Tensor out = new_output(checked.sizes, any_input.options(), checked.format);
  if (!has_elements(out)) return out;
  const Tensor input = dense(any_input, checked.format);
  const Tensor wide_depth = depth::widened(depth);
  const depth::Sweep sweep =
      depth::forward_sweep(depth::make_windows(wide_depth, checked.options), out.size(0));
  launch(kCheck.op, out.device(),
         [&](auto backend) { kernels::depth::convolve_channels(backend, pooling_of(sweep, input, out)); });
  return out;
}

void input_gradient(const depth::Windows& windows, In grad, In grad_input) {
  const auto wide = grad.options().dtype(accumulator_type(grad));
  const depth::Sweep all = depth::backward_sweep(windows, grad.size(0));
  const int64_t most_windows = depth::affordable_pixels(sizeof(double), grad.device());
  depth::for_each_part(all, depth::pixels_within_sources(all, most_windows), [&](const depth::Sweep& sweep) {
    kernels::depth::ChannelwiseArgs args = pooling_of(sweep, grad, grad_input);
    depth::Sweep& forward = args.reciprocals.sweep = depth::forward_sweep(windows, 0);
    forward.targets = depth::sources_of(sweep);
    const Tensor reciprocals = new_output({forward.targets.pixels()}, wide);
    args.reciprocals.sums = data_or_null(reciprocals);
    launch(kCheck.op, grad.device(), [&](auto backend) {
      if (has_elements(reciprocals))
        kernels::depth::write_reciprocals(backend, args.pass.dtype, args.reciprocals);
      kernels::depth::convolve_channels(backend, args);
    });
  });
}

Gradients backward_host(In any_grad, In input, In depth, Ints kernel_size, Ints stride, Ints padding,
                        double alpha, int64_t wanted) {
  const depth::Checked checked = check_arguments(input, depth, kernel_size, stride, padding, alpha);
  depth::check_grad(kCheck, any_grad, input, checked.sizes);
  const Tensor grad_input = new_gradient(input, is_wanted(wanted, kInput), input, checked.format);
  const Tensor grad_depth = new_gradient(depth, is_wanted(wanted, kDepth), input);
  if (!has_elements(any_grad)) return {grad_input, any_grad.is_meta() ? grad_depth : grad_depth.zero_()};

  const Tensor wide_depth = depth::widened(depth);
  const depth::Windows windows = depth::make_windows(wide_depth, checked.options);
  const Tensor grad = dense(any_grad, checked.format);
  if (is_wanted(wanted, kInput)) input_gradient(windows, grad, grad_input);
  if (is_wanted(wanted, kDepth))
    depth::depth_gradient(kCheck.op, {windows}, dense(input, checked.format), grad, grad_depth);
  return {grad_input, grad_depth};
}

struct PoolGradient : Gradient<PoolGradient> {
  static Tensor forward(AutogradContext* context, In input, In depth, Ints kernel_size, Ints stride,
                        Ints padding, double alpha) {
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

Tensor depth_avg_pool(In input, In depth, Ints kernel_size, Ints stride, Ints padding, double alpha) {
  return Pool::call(input, depth, kernel_size, stride, padding, alpha);
}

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

}  // namespace myop
