#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/stack.h>

#include "kernels/render/harmonics_math.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::render::spherical {
namespace {

using Harmonics = Operator<"myop::spherical_harmonics", Tensor(const Tensor&, int64_t)>;
using Backward =
    Operator<"myop::_spherical_harmonics_backward", Tensor(const Tensor&, const Tensor&, int64_t)>;

// Returns the sizes of the result.
std::vector<c10::SymInt> check_directions(const Check& check, const Tensor& directions, int64_t degree) {
  check.floating({"directions", directions});
  check.rows({"directions", directions}, 3);
  TORCH_CHECK(degree >= 1 && degree <= kernels::render::kMaxDegree, check.op, ": degree must be from 1 to ",
              kernels::render::kMaxDegree, ", got ", degree);
  return with_last_size(directions, degree * degree);
}

Tensor run(const char* op, const Tensor& directions, const Tensor& grad, int64_t degree,
           c10::SymIntArrayRef sizes) {
  Tensor out = new_output(sizes, directions.options());
  if (!has_elements(out)) return out;
  Pointers pointers;
  const kernels::render::HarmonicsArgs args{.dtype = kernel_dtype(directions),
                                            .count = directions.numel() / 3,
                                            .degree = static_cast<int>(degree),
                                            .directions = pointers.dense(directions),
                                            .grad = pointers.dense(grad),
                                            .out = out.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::render::harmonics(backend, args); });
  return out;
}

Tensor host(const Tensor& directions, int64_t degree) {
  return run(Harmonics::kName, directions, {}, degree,
             check_directions({Harmonics::kName}, directions, degree));
}

Tensor backward_host(const Tensor& grad, const Tensor& directions, int64_t degree) {
  const Check check{Backward::kName};
  check.result_gradient(grad, check_directions(check, directions, degree), {"directions", directions});
  return run(check.op, directions, grad, degree, directions.sym_sizes());
}

// The kernels' formulas on tensors, which can be differentiated to any order.
struct Unfused {
  kernels::render::Direction<Tensor> axes;

  explicit Unfused(const Tensor& directions) {
    const Tensor wide = directions.to(accumulator_type(directions));
    axes = {wide.select(-1, 0), wide.select(-1, 1), wide.select(-1, 2)};
  }
  Tensor operator()(double constant) const { return at::full_like(axes[0], constant); }
};

Tensor decomposition(const Tensor& directions, int64_t degree) {
  check_directions({Harmonics::kName}, directions, degree);
  const Unfused form(directions);
  variable_list columns(degree * degree);
  kernels::render::evaluate_harmonics(kernels::render::kLegendreSteps<double>, static_cast<int>(degree),
                                      form.axes, form,
                                      [&](int index, const Tensor& value) { columns[index] = value; });
  return at::stack(columns, -1).to(directions.scalar_type());
}

Tensor unfused_backward(const Tensor& grad, const Tensor& directions, int64_t degree) {
  const Unfused form(directions);
  const variable_list columns = grad.unbind(-1);
  const auto sums =
      kernels::render::harmonics_gradient(kernels::render::kLegendreSteps<double>, static_cast<int>(degree),
                                          form.axes, form, [&](int index) { return columns[index]; });
  return at::stack(sums, -1).to(directions.scalar_type());
}

struct HarmonicsGradient : Gradient<HarmonicsGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& directions, int64_t degree) {
    context->save_for_backward({directions});
    context->saved_data["degree"] = degree;
    return Harmonics::call_below_autograd(directions, degree);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto gradient = at::GradMode::is_enabled() ? unfused_backward : Backward::call;
    return {gradient(grads[0], context->get_saved_variables()[0], context->saved_data["degree"].toInt()),
            Tensor()};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Harmonics::define<host, HarmonicsGradient, decomposition>(library,
                                                            "(Tensor directions, int degree) -> Tensor");
  Backward::define_without_gradient<backward_host>(library,
                                                   "(Tensor grad, Tensor directions, int degree) -> Tensor");
}

}  // namespace myop::render::spherical

namespace myop {

Tensor spherical_harmonics(const Tensor& directions, int64_t degree) {
  return render::spherical::Harmonics::call(directions, degree);
}

}  // namespace myop
