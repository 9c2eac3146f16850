#include "ops/common/check.h"
#include "ops/mlp/layers.h"
#include "ops/myop.h"

namespace myop::mlp::fused {
namespace {

using FusedMlp =
    Operator<"myop::fused_mlp", Tensor(const Tensor&, at::TensorList, std::string_view, std::string_view)>;
using Backward = Operator<"myop::_fused_mlp_backward",
                          std::vector<Tensor>(const Tensor&, const Tensor&, at::TensorList, std::string_view,
                                              std::string_view, bool, bool)>;

Tensor host(const Tensor& input, at::TensorList weights, std::string_view activation,
            std::string_view output_activation) {
  const Layers layers(FusedMlp::kName, input, weights, activation, output_activation);
  if (!input.is_meta() && !layers.fusable()) return layers.unfused().contiguous();
  Tensor out = new_output(layers.result_sizes(), input.options());
  if (input.is_meta()) return out;
  Pointers pointers;
  const kernels::mlp::Network network = layers.view(pointers);
  launch(FusedMlp::kName, input.device(),
         [&](auto backend) { kernels::mlp::forward(backend, network, out.mutable_data_ptr()); });
  return out;
}

Tensor decomposition(const Tensor& input, at::TensorList weights, std::string_view activation,
                     std::string_view output_activation) {
  return Layers(FusedMlp::kName, input, weights, activation, output_activation).unfused();
}

// Fills `grads`, unless the kernel cannot take the layers.
bool try_fused_backward(const Layers& layers, const Tensor& grad, const variable_list& grads) {
  if (!layers.fusable()) return false;
  Pointers pointers;
  const kernels::mlp::Network network = layers.view(pointers);
  bool fits = true;
  if (grad.is_cuda()) {
    launch_cuda(Backward::kName, grad.device(),
                [&](auto cuda) { fits = kernels::mlp::backward_fits(cuda, network); });
  }
  if (!fits) return false;
  kernels::mlp::Gradients out{.input = data_or_null(grads[0])};
  std::transform(grads.begin() + 1, grads.end(), out.weights.begin(), data_or_null);
  const void* values = pointers.dense(grad);
  launch(Backward::kName, grad.device(),
         [&](auto backend) { kernels::mlp::backward(backend, network, values, out); });
  return true;
}

std::vector<Tensor> backward_host(const Tensor& grad, const Tensor& input, at::TensorList weights,
                                  std::string_view activation, std::string_view output_activation,
                                  bool to_input, bool to_weights) {
  const Check check{Backward::kName};
  const Layers layers(check.op, input, weights, activation, output_activation);
  check.result_gradient(grad, layers.result_sizes(), {"input", input});
  variable_list grads{new_gradient(input, to_input, input)};
  for (const Tensor& weight : weights) grads.push_back(new_gradient(weight, to_weights, input));
  if (input.is_meta() || try_fused_backward(layers, grad, grads)) return grads;

  const variable_list unfused = layers.unfused_backward(grad, to_input, to_weights);
  for (size_t i = 0; i < grads.size(); ++i) {
    if (unfused[i].defined()) grads[i] = unfused[i];
  }
  return grads;
}

struct FusedMlpGradient : Gradient<FusedMlpGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& input, at::TensorList weights,
                        std::string_view activation, std::string_view output_activation) {
    variable_list saved{input};
    saved.insert(saved.end(), weights.begin(), weights.end());
    context->save_for_backward(std::move(saved));
    context->saved_data["activation"] = activation;
    context->saved_data["output_activation"] = output_activation;
    return FusedMlp::call_below_autograd(input, weights, activation, output_activation);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::TensorList weights = at::TensorList(saved).slice(1);
    const std::string activation = context->saved_data["activation"].toStringRef();
    const std::string output_activation = context->saved_data["output_activation"].toStringRef();
    const bool to_input = context->needs_input_grad(0);
    const bool to_weights = context->needs_input_grad({{1, saved.size()}});
    // The vmap inside torch.autograd.functional cannot loop over an operator that takes a list.
    const bool unfused = at::GradMode::is_enabled() || grads[0].key_set().has(c10::DispatchKey::Batched);
    variable_list results = unfused
                                ? Layers(FusedMlp::kName, saved[0], weights, activation, output_activation)
                                      .unfused_backward(grads[0], to_input, to_weights)
                                : Backward::call(grads[0], saved[0], weights, activation, output_activation,
                                                 to_input, to_weights);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!context->needs_input_grad(i)) results[i] = Tensor();
    }
    results.resize(saved.size() + 2);
    return results;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  FusedMlp::define<host, FusedMlpGradient, decomposition>(
      library,
      R"((Tensor input, Tensor[] weights, str activation="relu", str output_activation="none") -> Tensor)");
  FusedMlp::define_autocast<Cast::kLower, Cast::kLower>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor input, Tensor[] weights, str activation, str output_activation, bool to_input, "
      "bool to_weights) -> Tensor[]");
}

}  // namespace myop::mlp::fused

namespace myop {

Tensor fused_mlp(const Tensor& input, at::TensorList weights, std::string_view activation,
                 std::string_view output_activation) {
  return mlp::fused::FusedMlp::call(input, weights, activation, output_activation);
}

}  // namespace myop
