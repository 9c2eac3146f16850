#include "ops/mlp/layers.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/threshold_backward.h>

#include <numeric>

#include "ops/common/check.h"
#include "ops/common/precision.h"

namespace myop::mlp {
namespace {

using kernels::mlp::Activation;

Activation named(const char* op, const char* argument, std::string_view name) {
  constexpr std::array kNames{"none", "relu", "sigmoid", "softplus", "tanh", "exp"};
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  TORCH_CHECK(found != kNames.end(), op, ": ", argument,
              R"( must be "none", "relu", "sigmoid", "softplus", "tanh" or "exp", got ")", name, "\"");
  return static_cast<Activation>(found - kNames.begin());
}

Tensor activate(Activation activation, const Tensor& x) {
  switch (activation) {
    case Activation::kRelu:
      return x.relu();
    case Activation::kSigmoid:
      return x.sigmoid();
    case Activation::kSoftplus:
      return at::softplus(x, 1, /*threshold=*/40);  // from which on it is x even in float64
    case Activation::kTanh:
      return x.tanh();
    case Activation::kExp:
      return x.exp();
    default:
      return x;
  }
}

Tensor activation_backward(Activation activation, const Tensor& grad, const Tensor& result) {
  switch (activation) {
    case Activation::kRelu:
      return at::threshold_backward(grad, result, 0);
    case Activation::kSigmoid:
      return at::sigmoid_backward(grad, result);
    case Activation::kSoftplus:
      return grad * -(-result).expm1();
    case Activation::kTanh:
      return at::tanh_backward(grad, result);
    case Activation::kExp:
      return grad * result;
    default:
      return grad;
  }
}

Tensor as_matrix(const Tensor& tensor) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  const c10::SymInt rows = std::reduce(sizes.begin(), sizes.end() - 1, c10::SymInt(1), std::multiplies());
  return tensor.reshape_symint({rows, sizes.back()});
}

}  // namespace

Layers::Layers(const char* op, const Tensor& input, at::TensorList weights, std::string_view activation,
               std::string_view output_activation)
    : op_(op),
      input_(input),
      weights_(weights),
      hidden_activation_(named(op, "activation", activation)),
      output_activation_(named(op, "output_activation", output_activation)) {
  const Check check{op};
  check.floating({"input", input});
  check.rows({"input", input}, "in");
  TORCH_CHECK(!weights.empty(), op, ": weights must hold at least one layer");
  for (size_t layer = 0; layer < weights.size(); ++layer) {
    const std::string name = "weights[" + std::to_string(layer) + "]";
    const Argument weight{name.c_str(), weights[layer]};
    check.shape(weight, {"out", {"in", layer == 0 ? input.sym_size(-1) : weights[layer - 1].sym_size(0)}});
    check.same_dtype(weight, {"input", input});
    check.same_device(weight, {"input", input});
  }
}

std::vector<c10::SymInt> Layers::result_sizes() const {
  return with_last_size(input_, weights_.back().sym_size(0));
}

bool Layers::fusable() const {
  const auto fits = [](const Tensor& weight) {
    return weight.numel() > 0 && std::max(weight.size(0), weight.size(1)) <= kernels::mlp::kMaxLayerWidth;
  };
  if (input_.numel() == 0 || weights_.size() > kernels::mlp::kMaxLayers ||
      !std::all_of(weights_.begin(), weights_.end(), fits))
    return false;
  return !input_.is_cuda() || (input_.scalar_type() != at::kDouble &&
                               tensor_cores(op_, input_.device()) != kernels::gemm::TensorCores::kNone);
}

kernels::mlp::Network Layers::view(Pointers& pointers) const {
  kernels::mlp::Network network{.dtype = kernel_dtype(input_),
                                .layers = static_cast<int>(weights_.size()),
                                .widths = {static_cast<int>(input_.size(-1))},
                                .hidden_activation = hidden_activation_,
                                .output_activation = output_activation_,
                                .rows = input_.numel() / input_.size(-1),
                                .input = pointers.dense(input_)};
  for (int layer = 0; layer < network.layers; ++layer) {
    network.widths[layer + 1] = static_cast<int>(weights_[layer].size(0));
    network.weights[layer] = pointers.dense(weights_[layer]);
  }
  return network;
}

Tensor Layers::unfused() const {
  // BLAS rounds differently in another layout.
  Tensor values = input_.contiguous();
  for (size_t layer = 0; layer < weights_.size(); ++layer)
    values = activate(activation(layer), at::linear(values, weights_[layer].contiguous()));
  return values;
}

variable_list Layers::unfused_backward(const Tensor& grad, bool to_input, bool to_weights) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const size_t layers = weights_.size();
  variable_list activations(layers + 1);
  activations[0] = as_matrix(input_);
  for (size_t layer = 0; layer < layers - (output_activation_ == Activation::kNone ? 1 : 0); ++layer)
    activations[layer + 1] = activate(activation(layer), at::linear(activations[layer], weights_[layer]));

  variable_list grads(layers + 1);
  Tensor carried = as_matrix(grad);
  for (size_t layer = layers; layer-- > 0; activations.pop_back()) {
    carried = activation_backward(activation(layer), carried, activations.back());
    if (to_weights) grads[layer + 1] = carried.t().mm(activations[layer]);
    if (layer > 0 || to_input) carried = carried.mm(weights_[layer]);
  }
  if (to_input) grads[0] = carried.view_symint(input_.sym_sizes());
  return grads;
}

Activation Layers::activation(size_t layer) const {
  return layer + 1 < weights_.size() ? hidden_activation_ : output_activation_;
}

}  // namespace myop::mlp
