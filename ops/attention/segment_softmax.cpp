#include "kernels/attention/pairs.h"
#include "ops/common/indices.h"
#include "ops/common/operator.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::attention::softmax {
namespace {

using Softmax = Operator<"myop::segment_softmax", Tensor(const Tensor&, const Tensor&)>;
using SoftmaxBackward =
    Operator<"myop::_segment_softmax_backward", Tensor(const Tensor&, const Tensor&, const Tensor&)>;

// The forward pass if `grad` is undefined.
Tensor run_softmax(const Check& check, Argument in, const Tensor& offsets, const Tensor& grad) {
  check.shape(in, {"M", "H"});
  check.floating(in);
  check_offsets_shape(check, {"offsets", offsets});
  check.same_device({"offsets", offsets}, in);
  Tensor out = new_output(in.tensor.sym_sizes(), in.tensor.options());
  if (out.is_meta()) return out;
  const Tensor segments = check_offsets(check.op, {"offsets", offsets}, out.size(0));
  if (out.numel() == 0 || offsets.size(0) == 1) return out;

  Pointers pointers;
  const kernels::attention::SegmentSoftmaxArgs args{.dtype = kernel_dtype(out),
                                                    .pairs = out.size(0),
                                                    .heads = out.size(1),
                                                    .segments = offsets.size(0) - 1,
                                                    .offsets = pointers.indices(segments),
                                                    .in = pointers.dense(in.tensor),
                                                    .grad = pointers.dense(grad),
                                                    .out = out.mutable_data_ptr()};
  launch(check.op, out.device(), [&](auto backend) { kernels::attention::segment_softmax(backend, args); });
  return out;
}

Tensor host(const Tensor& scores, const Tensor& offsets) {
  return run_softmax({Softmax::kName}, {"scores", scores}, offsets, {});
}

Tensor backward_host(const Tensor& grad, const Tensor& result, const Tensor& offsets) {
  const Check check{SoftmaxBackward::kName};
  check.like({"grad", grad}, {"result", result});
  return run_softmax(check, {"result", result}, offsets, grad);
}

struct SoftmaxGradient : Gradient<SoftmaxGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& scores, const Tensor& offsets) {
    Tensor result = Softmax::call_below_autograd(scores, offsets);
    context->save_for_backward({result, offsets});
    return result;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {SoftmaxBackward::call(grads[0], saved[0], saved[1]), Tensor()};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Softmax::define<host, SoftmaxGradient>(library, "(Tensor scores, Tensor offsets) -> Tensor");
  SoftmaxBackward::define_without_gradient<backward_host>(
      library, "(Tensor grad, Tensor result, Tensor offsets) -> Tensor");
}

}  // namespace myop::attention::softmax

namespace myop {

Tensor segment_softmax(const Tensor& scores, const Tensor& offsets) {
  return attention::softmax::Softmax::call(scores, offsets);
}

}  // namespace myop
