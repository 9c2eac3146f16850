#include "ops/myop.h"
#include "ops/render/packed.h"

namespace myop {
namespace {

using DistortionLoss = Operator<"myop::distortion_loss", Tensor(In, In, In, In)>;
using Backward = Operator<"myop::_distortion_loss_backward", Three(In, In, In, In, In, int64_t)>;

enum Input { kWeights, kStarts, kEnds };

Tensor host(In weights, In t_starts, In t_ends, In offsets) {
  const char* op = DistortionLoss::kName;
  render::Intervals intervals(op, {"weights", weights}, t_starts, t_ends, offsets);
  const at::ScalarType working = working_type(weights, t_starts, t_ends);
  const Tensor losses = new_output({intervals.rays()}, weights.options().dtype(working));
  if (intervals.prepare_launch()) {
    with_reals(working, [&](auto& reals) {
      const auto packed = intervals.view(reals);
      const auto* values = reals.read(weights);
      launch(op, weights.device(),
             [&](auto backend) { kernels::distortion(backend, packed, values, reals.write(losses)); });
    });
  }
  return losses.to(weights.scalar_type());
}

Three backward_host(In grad, In weights, In t_starts, In t_ends, In offsets, int64_t wanted) {
  const char* op = Backward::kName;
  render::Intervals intervals(op, {"weights", weights}, t_starts, t_ends, offsets);
  render::check_grad({op}, "grad", grad, {"weights", weights}, {{"R", intervals.rays()}});
  const at::ScalarType working = working_type(weights, t_starts, t_ends);
  const auto per_sample = [&] { return new_output({intervals.samples()}, weights.options().dtype(working)); };
  const bool to_t = is_wanted(wanted, kStarts) || is_wanted(wanted, kEnds);
  const Tensor to_weights = per_sample();
  const Tensor to_starts = to_t ? per_sample() : Tensor();
  const Tensor to_ends = to_t ? per_sample() : Tensor();
  if (intervals.prepare_launch()) {
    with_reals(working, [&]<class A>(Reals<A>& reals) {
      const auto packed = intervals.view(reals);
      const A* values = reals.read(weights);
      const A* grads = reals.read(grad);
      const kernels::SampleGradients<A> out{reals.write(to_weights), nullptr, reals.write(to_starts),
                                            reals.write(to_ends)};
      launch(op, weights.device(),
             [&](auto backend) { kernels::distortion_backward(backend, packed, values, grads, out); });
    });
  }
  return {finished_gradient(to_weights, is_wanted(wanted, kWeights), weights),
          finished_gradient(to_starts, is_wanted(wanted, kStarts), t_starts),
          finished_gradient(to_ends, is_wanted(wanted, kEnds), t_ends)};
}

struct DistortionLossGradient : Gradient<DistortionLossGradient> {
  static Tensor forward(AutogradContext* context, In weights, In t_starts, In t_ends, In offsets) {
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

template <c10::DeviceType kDevice>
Tensor autocast(In weights, In t_starts, In t_ends, In offsets) {
  return render::in_float32<kDevice>(
      [&](const auto& widen) { return DistortionLoss::call(widen(weights), t_starts, t_ends, offsets); });
}

}  // namespace

Tensor distortion_loss(In weights, In t_starts, In t_ends, In offsets) {
  return DistortionLoss::call(weights, t_starts, t_ends, offsets);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  DistortionLoss::define<host, DistortionLossGradient>(
      library, "(Tensor weights, Tensor t_starts, Tensor t_ends, Tensor offsets) -> Tensor");
  DistortionLoss::define_autocast<autocast<at::kCPU>, autocast<at::kCUDA>>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor weights, Tensor t_starts, Tensor t_ends, Tensor offsets, int wanted) "
      "-> (Tensor, Tensor, Tensor)");
}

}  // namespace myop
