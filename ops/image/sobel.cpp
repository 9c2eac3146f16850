#include "kernels/image/sobel.h"

#include "ops/common/check.h"
#include "ops/common/launch.h"
#include "ops/common/operator.h"
#include "ops/myop.h"

namespace myop {
namespace {

using Sobel = Operator<"myop::sobel", Tensor(In)>;
using Backward = Operator<"myop::_sobel_backward", Tensor(In, In)>;

void check_image(const Check& check, In image) {
  check.floating({"image", image});
  TORCH_CHECK(image.dim() >= 2, check.op, ": image must be [..., H, W], got ", image.sym_sizes());
}

// The backward pass if there is a `grad`.
Tensor filter(const char* op, In image, In grad) {
  Tensor out = new_output(image.sym_sizes(), image.options());
  if (!has_elements(out)) return out;
  const Tensor pixels = dense(image);
  const Tensor grads = dense(grad);
  const kernels::SobelArgs args{.dtype = kernel_dtype(image),
                                .planes = image.numel() / (image.size(-2) * image.size(-1)),
                                .height = image.size(-2),
                                .width = image.size(-1),
                                .image = pixels.const_data_ptr(),
                                .grad = data_or_null(grads),
                                .out = out.mutable_data_ptr()};
  launch(op, image.device(), [&](auto backend) {
    grad.defined() ? kernels::sobel_backward(backend, args) : kernels::sobel(backend, args);
  });
  return out;
}

Tensor host(In image) {
  check_image({Sobel::kName}, image);
  return filter(Sobel::kName, image, {});
}

Tensor backward_host(In grad, In image) {
  const Check check{Backward::kName};
  check_image(check, image);
  check.like({"grad", grad}, {"image", image});
  return filter(check.op, image, grad);
}

struct SobelGradient : Gradient<SobelGradient> {
  static Tensor forward(AutogradContext* context, In image) {
    context->save_for_backward({image});
    return Sobel::call_below_autograd(image);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {Backward::call(grads[0], context->get_saved_variables()[0])};
  }
};

}  // namespace

Tensor sobel(In image) {
  return Sobel::call(image);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Sobel::define<host, SobelGradient>(library, "(Tensor image) -> Tensor");
  Backward::define_without_gradient<backward_host>(library, "(Tensor grad, Tensor image) -> Tensor");
}

}  // namespace myop
