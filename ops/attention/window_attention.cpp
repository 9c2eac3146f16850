#include <ATen/autocast_mode.h>

#include "ops/attention/window.h"
#include "ops/myop.h"

namespace myop {
namespace {

using attention::WindowInputs;
using Scale = std::optional<double>;

using WindowAttention = Operator<"myop::window_attention", Tensor(In, In, In, In, Maybe, Maybe, Maybe, Maybe,
                                                                  Maybe, Maybe, double, Scale)>;

// The private operators take the ten tensors as one list.
using Inputs = const c10::List<OptionalTensor>&;
using Forward = Operator<"myop::_window_attention_forward", Two(Inputs, double, Scale)>;
using Backward = Operator<"myop::_window_attention_backward",
                          attention::WindowGradients(In, In, In, Inputs, double, Scale, int64_t)>;

WindowInputs from_list(Inputs list, double radial_step, Scale scale) {
  WindowInputs inputs{.radial_step = radial_step, .scale = scale};
  TORCH_CHECK(list.size() == inputs.tensors.size(), WindowAttention::kName, ": expected ",
              inputs.tensors.size(), " tensors, got ", list.size());
  for (size_t i = 0; i < list.size(); ++i) inputs.tensors[i] = or_undefined(list.get(i));
  return inputs;
}

c10::List<OptionalTensor> to_list(at::TensorList tensors) {
  c10::List<OptionalTensor> list;
  for (const Tensor& tensor : tensors) list.push_back(if_defined(tensor));
  return list;
}

Tensor host(In q, In k, In v, In offsets, Maybe order, Maybe bins, Maybe table_q, Maybe table_k,
            Maybe table_v, Maybe radius, double radial_step, Scale scale) {
  const WindowInputs inputs{{q, k, v, offsets, or_undefined(order), or_undefined(bins), or_undefined(table_q),
                             or_undefined(table_k), or_undefined(table_v), or_undefined(radius)},
                            radial_step,
                            scale};
  return std::get<0>(attention::attend(inputs));
}

Two forward_host(Inputs inputs, double radial_step, Scale scale) {
  return attention::attend(from_list(inputs, radial_step, scale));
}

attention::WindowGradients backward_host(In grad, In out, In log_sums, Inputs inputs, double radial_step,
                                         Scale scale, int64_t wanted) {
  return attention::attend_backward(grad, out, log_sums, from_list(inputs, radial_step, scale), wanted);
}

struct WindowAttentionGradient : Gradient<WindowAttentionGradient> {
  static Tensor forward(AutogradContext* context, In q, In k, In v, In offsets, Maybe order, Maybe bins,
                        Maybe table_q, Maybe table_k, Maybe table_v, Maybe radius, double radial_step,
                        Scale scale) {
    variable_list saved{q,
                        k,
                        v,
                        offsets,
                        or_undefined(order),
                        or_undefined(bins),
                        or_undefined(table_q),
                        or_undefined(table_k),
                        or_undefined(table_v),
                        or_undefined(radius)};
    const auto [out, log_sums] = Forward::call_below_autograd(to_list(saved), radial_step, scale);
    saved.insert(saved.end(), {out, log_sums});
    context->save_for_backward(saved);
    context->saved_data["radial_step"] = radial_step;
    context->saved_data["scale"] = scale;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    using namespace attention;  // NOLINT(*-using-namespace): for the arguments' names
    const variable_list saved = context->get_saved_variables();
    const at::TensorList inputs(saved.data(), kWindowTensors);
    const int64_t wanted = wanted_gradients(context, inputs);
    variable_list grads(kWindowTensors + 2);
    std::tie(grads[kQ], grads[kK], grads[kV], grads[kTableQ], grads[kTableK], grads[kTableV]) =
        Backward::call(grad[0], saved[kWindowTensors], saved[kWindowTensors + 1], to_list(inputs),
                       context->saved_data["radial_step"].toDouble(),
                       context->saved_data["scale"].toOptional<double>(), wanted);
    return only_wanted(std::move(grads), wanted);
  }
};

template <c10::DeviceType kDevice>
Tensor autocast(In q, In k, In v, In offsets, Maybe order, Maybe bins, Maybe table_q, Maybe table_k,
                Maybe table_v, Maybe radius, double radial_step, Scale scale) {
  const c10::impl::ExcludeDispatchKeyGuard guard(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const at::ScalarType low = at::autocast::get_autocast_dtype(kDevice);
  const auto lower = [&](In features) { return at::autocast::cached_cast(low, features, kDevice); };
  // A table of the other 16-bit type would no longer match, and is widened so as to lose nothing.
  const auto keep = [&](Maybe table) {
    const bool matches = table.has_value() && table->defined() && table->scalar_type() == low;
    return matches ? table : at::autocast::cached_cast(at::kFloat, table, kDevice);
  };
  return WindowAttention::call(lower(q), lower(k), lower(v), offsets, order, bins, keep(table_q),
                               keep(table_k), keep(table_v), radius, radial_step, scale);
}

}  // namespace

Tensor window_attention(In q, In k, In v, In offsets, Maybe order, Maybe bins, Maybe table_q, Maybe table_k,
                        Maybe table_v, Maybe radius, double radial_step, Scale scale) {
  return WindowAttention::call(q, k, v, offsets, order, bins, table_q, table_k, table_v, radius, radial_step,
                               scale);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  WindowAttention::define<host, WindowAttentionGradient>(
      library,
      "(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? order=None, Tensor? bins=None, "
      "Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? radius=None, "
      "float radial_step=0., float? scale=None) -> Tensor");
  WindowAttention::define_autocast<autocast<at::kCPU>, autocast<at::kCUDA>>(library);
  Forward::define_without_gradient<forward_host>(
      library, "(Tensor?[] inputs, float radial_step, float? scale) -> (Tensor, Tensor)");
  Backward::define_without_gradient<backward_host>(library,
                                                   "(Tensor grad, Tensor out, Tensor log_sums, Tensor?[] "
                                                   "inputs, float radial_step, float? scale, int wanted) "
                                                   "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace myop
