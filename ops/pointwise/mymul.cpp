#include <ATen/ops/full.h>
#include <ATen/ops/result_type.h>

#include "kernels/pointwise/mul.h"
#include "ops/common/check.h"
#include "ops/common/launch.h"
#include "ops/common/operator.h"
#include "ops/myop.h"

namespace myop::pointwise::mul {
namespace {

using Mul = Operator<"myop::mymul", Tensor(const Tensor&, const Tensor&)>;

// As in torch, such a tensor stands for a number and goes with any device.
bool is_cpu_scalar(const Tensor& tensor) {
  return tensor.dim() == 0 && tensor.is_cpu();
}

void check_factor(Argument factor) {
  const auto dtype = factor.tensor.scalar_type();
  if (!c10::isIntegralType(dtype, /*includeBool=*/true)) Check{Mul::kName}.number(factor);
}

// Checks the arguments and returns the result's shape.
c10::SymDimVector check_mul(const Tensor& self, const Tensor& other) {
  check_factor({"self", self});
  check_factor({"other", other});
  if (!is_cpu_scalar(self) && !is_cpu_scalar(other))
    Check{Mul::kName}.same_device({"other", other}, {"self", self});

  const auto longer = (self.dim() >= other.dim() ? self : other).sym_sizes();
  const auto shorter = (self.dim() >= other.dim() ? other : self).sym_sizes();
  c10::SymDimVector sizes(longer.begin(), longer.end());
  for (size_t dim = 0; dim < shorter.size(); ++dim) {
    c10::SymInt& size = sizes[longer.size() - shorter.size() + dim];
    // As in torch.mul, a size that depends on the data is taken not to broadcast.
    if (TORCH_GUARD_OR_FALSE(size.sym_eq(1))) {
      size = shorter[dim];
    } else if (!TORCH_GUARD_OR_FALSE(shorter[dim].sym_eq(1))) {
      TORCH_SYM_CHECK(size.sym_eq(shorter[dim]), Mul::kName, ": other must broadcast with self ",
                      self.sym_sizes(), ", got ", other.sym_sizes());
    }
  }
  return sizes;
}

// Contiguous, of the type of `out` and on its device. A scalar gets there without a synchronising copy.
Tensor as_operand(const Tensor& tensor, const Tensor& out) {
  const Tensor typed = tensor.dtype() == out.dtype() ? tensor : tensor.to(out.scalar_type());
  return typed.device() == out.device() ? typed.contiguous() : at::full({}, typed.item(), out.options());
}

// Fills in the dimensions, merging neighbours that broadcast alike. False if too many remain.
bool describe_broadcast(at::IntArrayRef a, at::IntArrayRef b, kernels::pointwise::MulArgs& args) {
  int64_t a_stride = 1;
  int64_t b_stride = 1;
  args.dims = 0;
  for (size_t back = 1; back <= std::max(a.size(), b.size()); ++back) {
    const int64_t a_size = back <= a.size() ? a[a.size() - back] : 1;
    const int64_t b_size = back <= b.size() ? b[b.size() - back] : 1;
    if (a_size == 1 && b_size == 1) continue;
    const int last = args.dims - 1;
    if (last >= 0 && (args.a.strides[last] == 0) == (a_size == 1) &&
        (args.b.strides[last] == 0) == (b_size == 1)) {
      args.sizes[last] *= std::max(a_size, b_size);
    } else if (args.dims == kernels::pointwise::kMaxMulDims) {
      return false;
    } else {
      args.sizes[args.dims] = std::max(a_size, b_size);
      args.a.strides[args.dims] = a_size == 1 ? 0 : a_stride;
      args.b.strides[args.dims] = b_size == 1 ? 0 : b_stride;
      ++args.dims;
    }
    a_stride *= a_size;
    b_stride *= b_size;
  }
  if (args.dims == 0) args.sizes[args.dims++] = 1;
  return true;
}

void multiply_into(const Tensor& out, const Tensor& self, const Tensor& other) {
  const Tensor a = as_operand(self, out);
  const Tensor b = as_operand(other, out);
  kernels::pointwise::MulArgs args{.dtype = kernel_dtype(out),
                                   .count = out.numel(),
                                   .a = {.data = a.const_data_ptr()},
                                   .b = {.data = b.const_data_ptr()},
                                   .out = out.mutable_data_ptr()};
  if (!describe_broadcast(a.sizes(), b.sizes(), args)) {
    return multiply_into(out, a.expand_as(out), b.expand_as(out));
  }
  launch(Mul::kName, out.device(), [&](auto backend) { kernels::pointwise::mul(backend, args); });
}

Tensor host(const Tensor& self, const Tensor& other) {
  const auto sizes = check_mul(self, other);
  if (is_cpu_scalar(self) && !other.is_cpu()) return host(other, self);
  const auto dtype = self.dtype() == other.dtype() ? self.scalar_type() : at::result_type(self, other);
  Tensor out = new_output(sizes, self.options().dtype(dtype));
  if (!has_elements(out)) return out;

  // torch.mul does not round a single second factor on the CPU to a 16-bit type before it multiplies.
  if (at::isReducedFloatingType(dtype) && other.is_cpu() && other.numel() == 1 &&
      other.scalar_type() != dtype) {
    const Tensor product = new_output(sizes, self.options().dtype(at::kFloat));
    multiply_into(product, self.to(dtype), other);
    return out.copy_(product);
  }
  multiply_into(out, self, other);
  return out;
}

Tensor decomposition(const Tensor& self, const Tensor& other) {
  check_mul(self, other);
  return self.mul(other);
}

// Autograd itself sums a gradient over broadcast dimensions and gives it its input's type.
struct MulGradient : Gradient<MulGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& self, const Tensor& other) {
    context->save_for_backward(
        {other.requires_grad() ? self : Tensor(), self.requires_grad() ? other : Tensor()});
    return Mul::call_below_autograd(self, other);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {context->needs_input_grad(0) ? Mul::call(grads[0], saved[1]) : Tensor(),
            context->needs_input_grad(1) ? Mul::call(grads[0], saved[0]) : Tensor()};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Mul::define<host, MulGradient, decomposition>(library, "(Tensor self, Tensor other) -> Tensor");
}

}  // namespace myop::pointwise::mul

namespace myop {

Tensor mymul(const Tensor& self, const Tensor& other) {
  return pointwise::mul::Mul::call(self, other);
}

}  // namespace myop
