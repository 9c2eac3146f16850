#include "ops/myop.h"
#include "ops/render/packed.h"

namespace myop::render::distortion {
namespace {

using DistortionLoss =
    Operator<"myop::distortion_loss", Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&)>;
using Backward = Operator<"myop::_distortion_loss_backward",
                          std::tuple<Tensor, Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&,
                                                             const Tensor&, const Tensor&, int64_t)>;

enum Input { kWeights, kStarts, kEnds };

Tensor host(const Tensor& weights, const Tensor& t_starts, const Tensor& t_ends, const Tensor& offsets) {
  const char* op = DistortionLoss::kName;
  const Intervals intervals(op, {"weights", weights}, t_starts, t_ends, offsets);
  const at::ScalarType working = working_type(weights, t_starts, t_ends);
  const Tensor losses = new_output({intervals.rays()}, weights.options().dtype(working));
  if (intervals.prepare_launch()) {
    dispatch_real(working, [&]<class Real>() {
      Pointers pointers;
      const auto packed = intervals.view_with_t<Real>(pointers);
      const auto* values = pointers.as<Real>(weights);
      launch(op, weights.device(), [&](auto backend) {
        kernels::render::distortion(backend, packed, values, data_as<Real>(losses));
      });
    });
  }
  return losses.to(weights.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor> backward_host(const Tensor& grad, const Tensor& weights,
                                                 const Tensor& t_starts, const Tensor& t_ends,
                                                 const Tensor& offsets, int64_t wanted) {
  const char* op = Backward::kName;
  const Intervals intervals(op, {"weights", weights}, t_starts, t_ends, offsets);
  check_grad({op}, "grad", grad, {"weights", weights}, {{"R", intervals.rays()}});
  const at::ScalarType working = working_type(weights, t_starts, t_ends);
  const auto per_sample = [&] { return new_output({intervals.samples()}, weights.options().dtype(working)); };
  const bool to_t = is_wanted(wanted, kStarts) || is_wanted(wanted, kEnds);
  const Tensor to_weights = per_sample();
  const Tensor to_starts = to_t ? per_sample() : Tensor();
  const Tensor to_ends = to_t ? per_sample() : Tensor();
  if (intervals.prepare_launch()) {
    dispatch_real(working, [&]<class Real>() {
      Pointers pointers;
      const auto packed = intervals.view_with_t<Real>(pointers);
      const Real* values = pointers.as<Real>(weights);
      const Real* grads = pointers.as<Real>(grad);
      const kernels::render::SampleGradients<Real> out{data_as<Real>(to_weights), nullptr,
                                                       data_as<Real>(to_starts), data_as<Real>(to_ends)};
      launch(op, weights.device(), [&](auto backend) {
        kernels::render::distortion_backward(backend, packed, values, grads, out);
      });
    });
  }
  return {finished_gradient(to_weights, is_wanted(wanted, kWeights), weights),
          finished_gradient(to_starts, is_wanted(wanted, kStarts), t_starts),
          finished_gradient(to_ends, is_wanted(wanted, kEnds), t_ends)};
}

struct DistortionLossGradient : Gradient<DistortionLossGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& weights, const Tensor& t_starts,
                        const Tensor& t_ends, const Tensor& offsets) {
    context->save_for_backward({weights, t_starts, t_ends, offsets});
    return DistortionLoss::call_below_autograd(weights, t_starts, t_ends, offsets);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, saved);
    auto [to_weights, to_starts, to_ends] =
        Backward::call(grads[0], saved[0], saved[1], saved[2], saved[3], wanted);
    return only_wanted({to_weights, to_starts, to_ends, Tensor()}, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  DistortionLoss::define<host, DistortionLossGradient>(
      library, "(Tensor weights, Tensor t_starts, Tensor t_ends, Tensor offsets) -> Tensor");
  DistortionLoss::define_autocast<Cast::kFloat32>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor weights, Tensor t_starts, Tensor t_ends, Tensor offsets, int wanted) "
      "-> (Tensor, Tensor, Tensor)");
}

}  // namespace myop::render::distortion

namespace myop {

Tensor distortion_loss(const Tensor& weights, const Tensor& t_starts, const Tensor& t_ends,
                       const Tensor& offsets) {
  return render::distortion::DistortionLoss::call(weights, t_starts, t_ends, offsets);
}

}  // namespace myop
