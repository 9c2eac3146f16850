#include "ops/interpolate/sample.h"
#include "ops/myop.h"

namespace myop::interpolate::corners {
namespace {

// One operator under two names, each of which appears in its own errors and exported graphs.
template <OperatorName kName>
struct Trilinear : Gradient<Trilinear<kName>> {
  using Op = Operator<kName, Tensor(const Tensor&, const Tensor&)>;

  static Tensor host(const Tensor& feats, const Tensor& points) {
    return sample(Op::kName, feats, points, std::nullopt, {});
  }
  static Tensor decomposition(const Tensor& feats, const Tensor& points) {
    return sample_decomposition(Op::kName, feats, points, {});
  }
  static Tensor forward(AutogradContext* context, const Tensor& feats, const Tensor& points) {
    Tensor out = Op::call_below_autograd(feats, points);
    save_sample(context, feats, points, std::nullopt, {});
    return out;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return sample_backward(context, grads[0]);
  }
  static void define(torch::Library& library) {
    Op::template define<host, Trilinear, decomposition>(library, "(Tensor feats, Tensor points) -> Tensor");
  }
};

using CurrentName = Trilinear<"myop::trilinear">;
using OlderName = Trilinear<"myop::trilinear_interpolation">;

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  CurrentName::define(library);
  OlderName::define(library);
}

}  // namespace myop::interpolate::corners

namespace myop {

Tensor trilinear(const Tensor& feats, const Tensor& points) {
  return interpolate::corners::CurrentName::Op::call(feats, points);
}

Tensor trilinear_interpolation(const Tensor& feats, const Tensor& points) {
  return interpolate::corners::OlderName::Op::call(feats, points);
}

}  // namespace myop
