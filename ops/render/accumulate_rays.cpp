#include "kernels/render/weights.h"
#include "ops/myop.h"
#include "ops/render/packed.h"

namespace myop::render::accumulation {
namespace {

using AccumulateRays = Operator<"myop::accumulate_rays", Tensor(const Tensor&, const Tensor&, const Tensor&)>;
using Backward =
    Operator<"myop::_accumulate_rays_backward",
             std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t)>;

enum Input { kWeights, kValues };

template <class Real>
kernels::render::WeightedValues<Real> samples_of(Pointers& pointers, const PackedSamples& packed,
                                                 const Tensor& weights, const Tensor& values) {
  return {packed.view<Real>(pointers), values.size(1), pointers.as<Real>(weights), pointers.as<Real>(values)};
}

Tensor host(const Tensor& weights, const Tensor& values, const Tensor& offsets) {
  const char* op = AccumulateRays::kName;
  const PackedSamples packed(op, {"weights", weights}, offsets);
  packed.check_channels({"values", values});
  const at::ScalarType working = working_type(weights, values);
  const Tensor sums = new_output({packed.rays(), values.sym_size(1)}, weights.options().dtype(working));
  if (packed.prepare_launch() && values.size(1) > 0) {
    dispatch_real(working, [&]<class Real>() {
      Pointers pointers;
      const auto samples = samples_of<Real>(pointers, packed, weights, values);
      launch(op, weights.device(),
             [&](auto backend) { kernels::render::accumulate(backend, samples, data_as<Real>(sums)); });
    });
  }
  return sums.to(at::promoteTypes(weights.scalar_type(), values.scalar_type()));
}

std::tuple<Tensor, Tensor> backward_host(const Tensor& grad, const Tensor& weights, const Tensor& values,
                                         const Tensor& offsets, int64_t wanted) {
  const char* op = Backward::kName;
  const PackedSamples packed(op, {"weights", weights}, offsets);
  packed.check_channels({"values", values});
  check_grad({op}, "grad", grad, {"weights", weights}, {{"R", packed.rays()}, {"C", values.sym_size(1)}});
  const auto options = weights.options().dtype(working_type(weights, values));
  const Tensor to_weights = new_output(weights.sym_sizes(), options);
  const Tensor to_values = is_wanted(wanted, kValues) ? new_output(values.sym_sizes(), options) : Tensor();
  if (packed.prepare_launch()) {
    dispatch_real(to_weights.scalar_type(), [&]<class Real>() {
      if (values.size(1) == 0) return static_cast<void>(to_weights.zero_());
      Pointers pointers;
      const auto samples = samples_of<Real>(pointers, packed, weights, values);
      const Real* grads = pointers.as<Real>(grad);
      launch(op, weights.device(), [&](auto backend) {
        kernels::render::accumulate_backward(backend, samples, grads, data_as<Real>(to_weights),
                                             data_as<Real>(to_values));
      });
    });
  }
  return {finished_gradient(to_weights, is_wanted(wanted, kWeights), weights),
          finished_gradient(to_values, is_wanted(wanted, kValues), values)};
}

struct AccumulateRaysGradient : Gradient<AccumulateRaysGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& weights, const Tensor& values,
                        const Tensor& offsets) {
    context->save_for_backward({weights, values, offsets});
    return AccumulateRays::call_below_autograd(weights, values, offsets);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, saved);
    auto [to_weights, to_values] = Backward::call(grads[0], saved[0], saved[1], saved[2], wanted);
    return only_wanted({to_weights, to_values, Tensor()}, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  AccumulateRays::define<host, AccumulateRaysGradient>(
      library, "(Tensor weights, Tensor values, Tensor offsets) -> Tensor");
  AccumulateRays::define_autocast<Cast::kFloat32, Cast::kFloat32>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor weights, Tensor values, Tensor offsets, int wanted) -> (Tensor, Tensor)");
}

}  // namespace myop::render::accumulation

namespace myop {

Tensor accumulate_rays(const Tensor& weights, const Tensor& values, const Tensor& offsets) {
  return render::accumulation::AccumulateRays::call(weights, values, offsets);
}

}  // namespace myop
