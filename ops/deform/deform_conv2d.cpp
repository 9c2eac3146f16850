#include "kernels/deform/deform.h"
#include "ops/common/operator.h"
#include "ops/deform/convolution.h"
#include "ops/myop.h"

namespace myop::deform::convolution {
namespace {

using conv::holds;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

using DeformConv = Operator<"myop::deform_conv2d",
                            Tensor(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                                   at::IntArrayRef, at::IntArrayRef, at::IntArrayRef, const OptionalTensor&)>;
using Backward =
    Operator<"myop::_deform_conv2d_backward",
             Gradients(const Tensor&, const Tensor&, const Tensor&, const Tensor&, at::IntArrayRef,
                       at::IntArrayRef, at::IntArrayRef, const OptionalTensor&, int64_t)>;

enum Input { kInput, kOffset, kWeight, kBias, kMask };
constexpr Check kCheck{DeformConv::kName};

struct Checked {
  conv::Options options;
  conv::Sizes4 sizes;  // of the result
};

bool divides(const c10::SymInt& part, const c10::SymInt& whole) {
  return holds(part.sym_gt(0)) && holds(whole.sym_gt(0)) && holds((whole % part).sym_eq(0));
}

Checked check_arguments(const Operands& operands, at::IntArrayRef stride, at::IntArrayRef padding,
                        at::IntArrayRef dilation) {
  const auto& [input, offset, weight, bias, mask] = operands;
  const conv::Options options = conv::checked_options(kCheck, input, weight, stride, padding, dilation);
  const c10::SymInt channels = input.sym_size(1);
  TORCH_CHECK(divides(weight.sym_size(1), channels), kCheck.op,
              ": input's channels must be a multiple of weight's ", weight.sym_size(1), ", got ",
              input.sym_sizes());
  const c10::SymInt groups = channels / weight.sym_size(1);
  TORCH_CHECK(divides(groups, weight.sym_size(0)), kCheck.op, ": input has channels for ", groups,
              " groups, which must divide weight's ", weight.sym_size(0), " output channels");
  const c10::SymInt taps = weight.sym_size(2) * weight.sym_size(3);
  // A symbolic size is checked when the operator runs.
  TORCH_CHECK((channels * taps).maybe_as_int().value_or(0) <= kernels::deform::kMaxChannels, kCheck.op,
              ": a window must have at most 2^28 channels times taps, got weight ", weight.sym_sizes());
  TORCH_CHECK(
      (input.sym_size(2) * input.sym_size(3)).maybe_as_int().value_or(0) <= kernels::deform::kMaxPixels,
      kCheck.op, ": input must have fewer than 2^32 pixels in an image, got ", input.sym_sizes());
  conv::check_bias(kCheck, bias, input, weight);
  conv::Sizes4 sizes = conv::checked_result_sizes(kCheck, input, options, weight.sym_size(0));

  const auto check_field = [&](Argument field, Extent field_channels) {
    kCheck.floating_beside(field, {"input", operands.input},
                           {{"B", sizes[0]}, std::move(field_channels), {"H'", sizes[2]}, {"W'", sizes[3]}});
  };
  check_field({"offset", offset}, "2 G kH kW");
  TORCH_CHECK(divides(2 * taps, offset.sym_size(1)), kCheck.op,
              ": offset's channels must be a multiple of 2 kH kW = ", 2 * taps, ", got ", offset.sym_sizes());
  const c10::SymInt offset_groups = offset.sym_size(1) / (2 * taps);
  TORCH_CHECK(divides(offset_groups, channels), kCheck.op, ": offset has channels for ", offset_groups,
              " offset groups, which must divide input's ", channels, " channels");
  if (mask.defined()) check_field({"mask", mask}, {"G kH kW", offset_groups * taps});
  return {options, std::move(sizes)};
}

Tensor host(const Tensor& input, const Tensor& offset, const Tensor& weight, const OptionalTensor& bias,
            at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
            const OptionalTensor& mask) {
  const Operands operands{input, offset, weight, or_undefined(bias), or_undefined(mask)};
  const Checked checked = check_arguments(operands, stride, padding, dilation);
  Tensor out = new_output(checked.sizes, input.options(),
                          conv::format_for(conv::is_channels_last(input) || conv::is_channels_last(weight)));
  if (has_elements(out)) convolve(operands, checked.options, out);
  return out;
}

Gradients backward_host(const Tensor& grad, const Tensor& input, const Tensor& offset, const Tensor& weight,
                        at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                        const OptionalTensor& mask, int64_t wanted) {
  const Operands operands{input, offset, weight, Tensor(), or_undefined(mask)};
  const Checked checked = check_arguments(operands, stride, padding, dilation);
  conv::check_grad(kCheck, grad, input, checked.sizes);
  const auto gradient = [&](Input which, const Tensor& like) {
    if (!is_wanted(wanted, which) || !like.defined()) return Tensor();
    return new_output(like.sym_sizes(), like.options(), conv::format_for(conv::is_channels_last(like)));
  };
  const Operands grads{
      gradient(kInput, input), gradient(kOffset, offset), gradient(kWeight, weight),
      is_wanted(wanted, kBias) ? new_output({weight.sym_size(0)}, weight.options()) : Tensor(),
      gradient(kMask, operands.mask)};
  if (has_elements(grad)) {
    convolve_backward(operands, checked.options, grad, grads);
  } else if (!grad.is_meta()) {
    for (const Tensor& sums : {grads.weight, grads.bias}) {
      if (sums.defined()) sums.zero_();
    }
  }
  const auto defined = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor : new_gradient(tensor, /*wanted=*/false, input);
  };
  return {defined(grads.input), defined(grads.offset), defined(grads.weight), defined(grads.bias),
          defined(grads.mask)};
}

struct DeformConvGradient : Gradient<DeformConvGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& offset,
                        const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
                        at::IntArrayRef padding, at::IntArrayRef dilation, const OptionalTensor& mask) {
    context->save_for_backward({input, offset, weight, or_undefined(bias), or_undefined(mask)});
    context->saved_data["stride"] = stride;
    context->saved_data["padding"] = padding;
    context->saved_data["dilation"] = dilation;
    return DeformConv::call_below_autograd(input, offset, weight, bias, stride, padding, dilation, mask);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const int64_t wanted = wanted_gradients(context, saved);
    variable_list grads(8);
    std::tie(grads[kInput], grads[kOffset], grads[kWeight], grads[kBias], grads[kMask]) = Backward::call(
        grad[0], saved[kInput], saved[kOffset], saved[kWeight], data["stride"].toIntVector(),
        data["padding"].toIntVector(), data["dilation"].toIntVector(), if_defined(saved[kMask]), wanted);
    grads = only_wanted(std::move(grads), wanted);
    std::swap(grads[kMask], grads.back());  // the mask comes after the options
    return grads;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  DeformConv::define<host, DeformConvGradient>(
      library,
      "(Tensor input, Tensor offset, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
      "int[2] dilation=1, Tensor? mask=None) -> Tensor");
  DeformConv::define_autocast<Cast::kLower, Cast::kKeep, Cast::kLower, Cast::kLower>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor input, Tensor offset, Tensor weight, int[2] stride, int[2] padding, "
      "int[2] dilation, Tensor? mask, int wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace myop::deform::convolution

namespace myop {

Tensor deform_conv2d(const Tensor& input, const Tensor& offset, const Tensor& weight,
                     const OptionalTensor& bias, at::IntArrayRef stride, at::IntArrayRef padding,
                     at::IntArrayRef dilation, const OptionalTensor& mask) {
  return deform::convolution::DeformConv::call(input, offset, weight, bias, stride, padding, dilation, mask);
}

}  // namespace myop
