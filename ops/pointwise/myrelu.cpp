#include <ATen/ops/zeros_like.h>

#include "kernels/pointwise/relu.h"
#include "ops/common/check.h"
#include "ops/common/launch.h"
#include "ops/common/operator.h"
#include "ops/myop.h"

namespace myop::pointwise::relu {
namespace {

using Relu = Operator<"myop::myrelu", Tensor(const Tensor&)>;
using ReluBackward = Operator<"myop::_myrelu_backward", Tensor(const Tensor&, const Tensor&)>;

Tensor run_relu(const char* op, const Tensor& gate, const Tensor& values) {
  Tensor out = new_output(values.sym_sizes(), values.options());
  if (!has_elements(out)) return out;
  const Tensor dense_gate = gate.contiguous();
  const Tensor dense_values = values.is_same(gate) ? dense_gate : values.contiguous();
  const kernels::pointwise::ReluArgs args{.dtype = kernel_dtype(out),
                                          .count = out.numel(),
                                          .gate = dense_gate.const_data_ptr(),
                                          .values = dense_values.const_data_ptr(),
                                          .out = out.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::pointwise::relu(backend, args); });
  return out;
}

Tensor relu(const Tensor& self) {
  Check{Relu::kName}.number({"self", self});
  return run_relu(Relu::kName, self, self);
}

Tensor relu_backward(const Tensor& grad, const Tensor& result) {
  const Check check{ReluBackward::kName};
  check.floating({"result", result});
  check.like({"grad", grad}, {"result", result});
  return run_relu(ReluBackward::kName, result, grad);
}

Tensor relu_decomposition(const Tensor& self) {
  Check{Relu::kName}.number({"self", self});
  return self.relu();
}

struct ReluGradient : Gradient<ReluGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& self) {
    Tensor result = Relu::call_below_autograd(self);
    context->save_for_backward({result});
    return result;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {ReluBackward::call(grads[0], context->get_saved_variables()[0])};
  }
};

// The backward is linear in grad and flat in result, so it is its own derivative.
struct ReluBackwardGradient : Gradient<ReluBackwardGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& grad, const Tensor& result) {
    context->save_for_backward({result});
    return ReluBackward::call_below_autograd(grad, result);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor result = context->get_saved_variables()[0];
    return {context->needs_input_grad(0) ? ReluBackward::call(grads[0], result) : Tensor(),
            context->needs_input_grad(1) ? at::zeros_like(result) : Tensor()};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Relu::define<relu, ReluGradient, relu_decomposition>(library, "(Tensor self) -> Tensor");
  ReluBackward::define<relu_backward, ReluBackwardGradient>(library,
                                                            "(Tensor grad, Tensor result) -> Tensor");
}

}  // namespace myop::pointwise::relu

namespace myop {

Tensor myrelu(const Tensor& self) {
  return pointwise::relu::Relu::call(self);
}

}  // namespace myop
