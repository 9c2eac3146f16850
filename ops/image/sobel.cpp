#include "kernels/image/sobel.h"

#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::image::edges {
namespace {

using Sobel = Operator<"myop::sobel", Tensor(const Tensor&)>;
using Backward = Operator<"myop::_sobel_backward", Tensor(const Tensor&, const Tensor&)>;

void check_image(const Check& check, const Tensor& image) {
  check.floating({"image", image});
  TORCH_CHECK(image.dim() >= 2, check.op, ": image must be [..., H, W], got ", image.sym_sizes());
}

// The backward pass if there is a `grad`.
Tensor filter(const char* op, const Tensor& image, const Tensor& grad) {
  Tensor out = new_output(image.sym_sizes(), image.options());
  if (!has_elements(out)) return out;
  Pointers pointers;
  const kernels::image::SobelArgs args{.dtype = kernel_dtype(image),
                                       .planes = image.numel() / (image.size(-2) * image.size(-1)),
                                       .height = image.size(-2),
                                       .width = image.size(-1),
                                       .image = pointers.dense(image),
                                       .grad = pointers.dense(grad),
                                       .out = out.mutable_data_ptr()};
  launch(op, image.device(), [&](auto backend) {
    grad.defined() ? kernels::image::sobel_backward(backend, args) : kernels::image::sobel(backend, args);
  });
  return out;
}

Tensor host(const Tensor& image) {
  check_image({Sobel::kName}, image);
  return filter(Sobel::kName, image, {});
}

Tensor backward_host(const Tensor& grad, const Tensor& image) {
  const Check check{Backward::kName};
  check_image(check, image);
  check.like({"grad", grad}, {"image", image});
  return filter(check.op, image, grad);
}

struct SobelGradient : Gradient<SobelGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& image) {
    context->save_for_backward({image});
    return Sobel::call_below_autograd(image);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {Backward::call(grads[0], context->get_saved_variables()[0])};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Sobel::define<host, SobelGradient>(library, "(Tensor image) -> Tensor");
  Backward::define_without_gradient<backward_host>(library, "(Tensor grad, Tensor image) -> Tensor");
}

}  // namespace myop::image::edges

namespace myop {

Tensor sobel(const Tensor& image) {
  return image::edges::Sobel::call(image);
}

}  // namespace myop
