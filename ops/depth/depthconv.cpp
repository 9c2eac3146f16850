#include "ops/common/operator.h"
#include "ops/conv/bias.h"
#include "ops/depth/depth_gradient.h"
#include "ops/myop.h"

namespace myop::depth::convolution {
namespace {

using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

using Depthconv =
    Operator<"myop::depthconv", Tensor(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                                       at::IntArrayRef, at::IntArrayRef, at::IntArrayRef, int64_t, double)>;
using Backward =
    Operator<"myop::_depthconv_backward",
             Gradients(const Tensor&, const Tensor&, const Tensor&, const Tensor&, at::IntArrayRef,
                       at::IntArrayRef, at::IntArrayRef, int64_t, double, int64_t)>;

enum Input { kInput, kDepth, kWeight, kBias };
constexpr Check kCheck{Depthconv::kName};

Checked check_arguments(const Tensor& input, const Tensor& depth, const Tensor& weight,
                        at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                        int64_t groups, double alpha) {
  const conv::Options options = conv::checked_options(kCheck, input, weight, stride, padding, dilation);
  TORCH_CHECK(groups > 0, kCheck.op, ": groups must be positive, got ", groups);
  TORCH_CHECK(conv::holds((weight.sym_size(0) % groups).sym_eq(0)), kCheck.op,
              ": groups must divide weight's ", weight.sym_size(0), " output channels, got ", groups);
  TORCH_CHECK(conv::holds(input.sym_size(1).sym_eq(weight.sym_size(1) * groups)), kCheck.op,
              ": input must have ", weight.sym_size(1) * groups, " channels for weight ", weight.sym_sizes(),
              " and groups = ", groups, ", got ", input.sym_sizes());
  check_depth(kCheck, input, depth, alpha);
  auto sizes = conv::checked_result_sizes(kCheck, input, options, weight.sym_size(0));
  return {options, std::move(sizes),
          conv::format_for(conv::is_channels_last(input) || conv::is_channels_last(weight))};
}

Tensor host(const Tensor& input, const Tensor& depth, const Tensor& weight, const OptionalTensor& maybe_bias,
            at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
            double alpha) {
  const Checked checked = check_arguments(input, depth, weight, stride, padding, dilation, groups, alpha);
  const Tensor bias = or_undefined(maybe_bias);
  conv::check_bias(kCheck, bias, input, weight);
  Tensor out = new_output(checked.sizes, input.options(), checked.format);
  if (!has_elements(out)) return out;
  Pointers pointers;
  const Layer layer{fprop_geometry(pointers, depth, checked, alpha), weight.unflatten(0, {groups, -1})};
  convolve(layer, dense(input, checked.format), dense(bias), out);
  return out;
}

Gradients backward_host(const Tensor& any_grad, const Tensor& any_input, const Tensor& depth,
                        const Tensor& weight, at::IntArrayRef stride, at::IntArrayRef padding,
                        at::IntArrayRef dilation, int64_t groups, double alpha, int64_t wanted) {
  const Checked checked = check_arguments(any_input, depth, weight, stride, padding, dilation, groups, alpha);
  conv::check_grad(kCheck, any_grad, any_input, checked.sizes);
  const auto gradient = [&](Input which, const Tensor& like, at::MemoryFormat format) {
    return new_gradient(like, is_wanted(wanted, which), any_input, format);
  };
  const Tensor grad_depth = gradient(kDepth, depth, at::MemoryFormat::Contiguous);
  const Tensor grad_weight = gradient(kWeight, weight, conv::format_for(conv::is_channels_last(weight)));
  const Tensor grad_bias = new_output({is_wanted(wanted, kBias) ? weight.sym_size(0) : 0}, weight.options());
  if (!has_elements(any_grad)) {
    if (!any_grad.is_meta()) grad_weight.zero_(), grad_bias.zero_();
    return {gradient(kInput, any_input, checked.format), grad_depth, grad_weight, grad_bias};
  }

  Pointers pointers;
  const Layer layer{fprop_geometry(pointers, depth, checked, alpha), weight.unflatten(0, {groups, -1})};
  const Tensor grad = dense(any_grad, checked.format);
  if (is_wanted(wanted, kWeight) || is_wanted(wanted, kDepth)) {
    const Tensor input = dense(any_input, checked.format);
    if (is_wanted(wanted, kWeight)) weight_gradient(layer, input, grad, grad_weight);
    if (is_wanted(wanted, kDepth)) depth_gradient(kCheck.op, layer, input, grad, grad_depth);
  }
  if (is_wanted(wanted, kBias)) conv::bias_gradient(grad, grad_bias);
  // Allocated last, when the other passes have returned their workspace.
  const Tensor grad_input = gradient(kInput, any_input, checked.format);
  if (is_wanted(wanted, kInput)) input_gradient(layer, grad, grad_input);
  return {grad_input, grad_depth, grad_weight, grad_bias};
}

struct DepthconvGradient : Gradient<DepthconvGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& depth,
                        const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
                        at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups, double alpha) {
    context->save_for_backward({input, depth, weight});
    context->saved_data["has_bias"] = or_undefined(bias).defined();
    context->saved_data["stride"] = stride;
    context->saved_data["padding"] = padding;
    context->saved_data["dilation"] = dilation;
    context->saved_data["groups"] = groups;
    context->saved_data["alpha"] = alpha;
    return Depthconv::call_below_autograd(input, depth, weight, bias, stride, padding, dilation, groups,
                                          alpha);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    int64_t wanted = wanted_gradients(context, saved);
    if (data["has_bias"].toBool() && context->needs_input_grad(kBias)) wanted |= 1 << kBias;
    variable_list grads(9);
    std::tie(grads[kInput], grads[kDepth], grads[kWeight], grads[kBias]) =
        Backward::call(grad[0], saved[kInput], saved[kDepth], saved[kWeight], data["stride"].toIntVector(),
                       data["padding"].toIntVector(), data["dilation"].toIntVector(), data["groups"].toInt(),
                       data["alpha"].toDouble(), wanted);
    return only_wanted(std::move(grads), wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Depthconv::define<host, DepthconvGradient>(
      library,
      "(Tensor input, Tensor depth, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
      "int[2] dilation=1, int groups=1, float alpha=1.) -> Tensor");
  Depthconv::define_autocast<Cast::kLower, Cast::kKeep, Cast::kLower, Cast::kLower>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor input, Tensor depth, Tensor weight, int[2] stride, int[2] padding, "
      "int[2] dilation, int groups, float alpha, int wanted) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace myop::depth::convolution

namespace myop {

Tensor depthconv(const Tensor& input, const Tensor& depth, const Tensor& weight, const OptionalTensor& bias,
                 at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                 double alpha) {
  return depth::convolution::Depthconv::call(input, depth, weight, bias, stride, padding, dilation, groups,
                                             alpha);
}

}  // namespace myop
