#include "kernels/render/weights.h"
#include "ops/myop.h"
#include "ops/render/packed.h"

namespace myop::render::alpha {
namespace {

using AlphaWeights =
    Operator<"myop::alpha_weights", std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&)>;
using Backward =
    Operator<"myop::_alpha_weights_backward", Tensor(const OptionalTensor&, const OptionalTensor&,
                                                     const Tensor&, const Tensor&, const Tensor&)>;

std::tuple<Tensor, Tensor> host(const Tensor& alphas, const Tensor& offsets) {
  const char* op = AlphaWeights::kName;
  const PackedSamples packed(op, {"alphas", alphas}, offsets);
  const auto options = alphas.options().dtype(working_type(alphas));
  const Tensor weights = new_output({packed.samples()}, options);
  const Tensor transmittance = new_output({packed.samples()}, options);
  if (packed.prepare_launch()) {
    dispatch_real(weights.scalar_type(), [&]<class Real>() {
      Pointers pointers;
      const auto rays = packed.view<Real>(pointers);
      const Real* values = pointers.as<Real>(alphas);
      const kernels::render::AlphaWeights<Real> out{data_as<Real>(weights), data_as<Real>(transmittance)};
      launch(op, alphas.device(),
             [&](auto backend) { kernels::render::alpha_weights(backend, rays, values, out); });
    });
  }
  return {weights.to(alphas.scalar_type()), transmittance.to(alphas.scalar_type())};
}

Tensor backward_host(const OptionalTensor& grad_weights, const OptionalTensor& grad_transmittance,
                     const Tensor& alphas, const Tensor& transmittance, const Tensor& offsets) {
  const Check check{Backward::kName};
  const Argument first{"alphas", alphas};
  const PackedSamples packed(check.op, first, offsets);
  check.like({"transmittance", transmittance}, first);
  check_grad(check, "grad_weights", grad_weights, first, {{"S", packed.samples()}});
  check_grad(check, "grad_transmittance", grad_transmittance, first, {{"S", packed.samples()}});
  const Tensor out = new_output({packed.samples()}, alphas.options().dtype(working_type(alphas)));
  if (packed.prepare_launch()) {
    dispatch_real(out.scalar_type(), [&]<class Real>() {
      Pointers pointers;
      const auto rays = packed.view<Real>(pointers);
      const Real* values = pointers.as<Real>(alphas);
      const Real* arriving = pointers.as<Real>(transmittance);
      const kernels::render::AlphaWeights<const Real> grads{pointers.as<Real>(grad_weights),
                                                            pointers.as<Real>(grad_transmittance)};
      launch(check.op, alphas.device(), [&](auto backend) {
        kernels::render::alpha_weights_backward(backend, rays, values, arriving, grads, data_as<Real>(out));
      });
    });
  }
  return out.to(alphas.scalar_type());
}

struct AlphaWeightsGradient : Gradient<AlphaWeightsGradient> {
  static variable_list forward(AutogradContext* context, const Tensor& alphas, const Tensor& offsets) {
    auto [weights, transmittance] = AlphaWeights::call_below_autograd(alphas, offsets);
    context->set_materialize_grads(false);
    context->save_for_backward({alphas, transmittance, offsets});
    return {weights, transmittance};
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {Backward::call(if_defined(grads[0]), if_defined(grads[1]), saved[0], saved[1], saved[2]),
            Tensor()};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  AlphaWeights::define<host, AlphaWeightsGradient>(
      library, "(Tensor alphas, Tensor offsets) -> (Tensor weights, Tensor transmittance)");
  AlphaWeights::define_autocast<Cast::kFloat32>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor? grad_weights, Tensor? grad_transmittance, Tensor alphas, Tensor transmittance, "
      "Tensor offsets) -> Tensor");
}

}  // namespace myop::render::alpha

namespace myop {

std::tuple<Tensor, Tensor> alpha_weights(const Tensor& alphas, const Tensor& offsets) {
  return render::alpha::AlphaWeights::call(alphas, offsets);
}

}  // namespace myop
