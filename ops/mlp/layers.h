// The checked arguments of fused_mlp, and the same network in ATen operators. That serves layers which are
// too wide for the kernels, second derivatives and torch.func.
#pragma once

#include <string_view>

#include "kernels/mlp/mlp.h"
#include "ops/common/pointers.h"

namespace myop::mlp {

class Layers {
 public:
  Layers(const char* op, const Tensor& input, at::TensorList weights, std::string_view activation,
         std::string_view output_activation);

  std::vector<c10::SymInt> result_sizes() const;

  // Whether the kernels take these layers.
  bool fusable() const;
  kernels::mlp::Network view(Pointers& pointers) const;

  Tensor unfused() const;
  // The gradients to the input and to each weight. Those that are not wanted are undefined.
  variable_list unfused_backward(const Tensor& grad, bool to_input, bool to_weights) const;

 private:
  kernels::mlp::Activation activation(size_t layer) const;

  const char* op_;
  const Tensor& input_;
  at::TensorList weights_;
  kernels::mlp::Activation hidden_activation_;
  kernels::mlp::Activation output_activation_;
};

}  // namespace myop::mlp
