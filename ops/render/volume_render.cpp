#include "ops/myop.h"
#include "ops/render/packed.h"

namespace myop {
namespace {

using VolumeRender = Operator<"myop::volume_render", Four(In, In, In, In, In, double)>;
using Backward = Operator<"myop::_volume_render_backward",
                          Four(Maybe, Maybe, Maybe, Maybe, In, In, In, In, In, double, int64_t)>;

enum Input { kSigmas, kColors, kStarts, kEnds };

void check_medium(const Check& check, In sigmas, In colors, double min_transmittance) {
  check.shape({"colors", colors}, {{"S", sigmas.sym_size(0)}, "C"});
  check.floating({"colors", colors});
  check.same_device({"colors", colors}, {"sigmas", sigmas});
  TORCH_CHECK(min_transmittance >= 0 && min_transmittance <= 1, check.op,
              ": min_transmittance must be from 0 to 1, got ", min_transmittance);
}

template <class A>
kernels::Medium<A> medium_of(Reals<A>& reals, const render::Intervals& intervals, In sigmas, In colors,
                             double min_transmittance) {
  return {intervals.view(reals), colors.size(1), reals.read(sigmas), reals.read(colors),
          static_cast<A>(min_transmittance)};
}

Four host(In sigmas, In colors, In t_starts, In t_ends, In offsets, double min_transmittance) {
  const char* op = VolumeRender::kName;
  render::Intervals intervals(op, {"sigmas", sigmas}, t_starts, t_ends, offsets);
  check_medium({op}, sigmas, colors, min_transmittance);
  const at::ScalarType working = working_type(sigmas, colors, t_starts, t_ends);
  const auto options = sigmas.options().dtype(working);
  const Tensor color = new_output({intervals.rays(), colors.sym_size(1)}, options);
  const Tensor opacity = new_output({intervals.rays()}, options);
  const Tensor depth = new_output({intervals.rays()}, options);
  const Tensor weights = new_output({intervals.samples()}, options);

  if (intervals.prepare_launch()) {
    with_reals(working, [&]<class A>(Reals<A>& reals) {
      const auto medium = medium_of(reals, intervals, sigmas, colors, min_transmittance);
      const kernels::Rendering<A> out{reals.write(color), reals.write(opacity), reals.write(depth),
                                      reals.write(weights)};
      launch(op, sigmas.device(), [&](auto backend) { kernels::composite(backend, medium, out); });
    });
  }
  const at::ScalarType type = at::promoteTypes(sigmas.scalar_type(), colors.scalar_type());
  return {color.to(type), opacity.to(type), depth, weights.to(type)};
}

Four backward_host(Maybe grad_color, Maybe grad_opacity, Maybe grad_depth, Maybe grad_weights, In sigmas,
                   In colors, In t_starts, In t_ends, In offsets, double min_transmittance, int64_t wanted) {
  const Check check{Backward::kName};
  const Argument values{"sigmas", sigmas};
  render::Intervals intervals(check.op, values, t_starts, t_ends, offsets);
  check_medium(check, sigmas, colors, min_transmittance);
  render::check_grad(check, "grad_color", grad_color, values,
                     {{"R", intervals.rays()}, {"C", colors.sym_size(1)}});
  render::check_grad(check, "grad_opacity", grad_opacity, values, {{"R", intervals.rays()}});
  render::check_grad(check, "grad_depth", grad_depth, values, {{"R", intervals.rays()}});
  render::check_grad(check, "grad_weights", grad_weights, values, {{"S", intervals.samples()}});

  const at::ScalarType working = working_type(sigmas, colors, t_starts, t_ends);
  const auto like = [&](In argument, bool needed) {
    return needed ? new_output(argument.sym_sizes(), argument.options().dtype(working)) : Tensor();
  };
  const bool to_t = is_wanted(wanted, kStarts) || is_wanted(wanted, kEnds);
  const Tensor to_sigmas = like(sigmas, true);
  const Tensor to_colors = like(colors, is_wanted(wanted, kColors));
  const Tensor to_starts = like(t_starts, to_t);
  const Tensor to_ends = like(t_ends, to_t);

  if (intervals.prepare_launch()) {
    if (to_colors.defined() && !grad_color.has_value()) to_colors.zero_();
    with_reals(working, [&]<class A>(Reals<A>& reals) {
      const auto medium = medium_of(reals, intervals, sigmas, colors, min_transmittance);
      const kernels::Rendering<const A> grads{reals.read(grad_color), reals.read(grad_opacity),
                                              reals.read(grad_depth), reals.read(grad_weights)};
      const kernels::SampleGradients<A> out{reals.write(to_sigmas), reals.write(to_colors),
                                            reals.write(to_starts), reals.write(to_ends)};
      const Tensor scratch =
          like(sigmas, sigmas.is_cuda() && medium.channels > kernels::kMostFusedChannels<A>);
      launch(check.op, sigmas.device(), [&](auto backend) {
        kernels::composite_backward(backend, medium, grads, out, reals.write(scratch));
      });
    });
  }
  return {finished_gradient(to_sigmas, is_wanted(wanted, kSigmas), sigmas),
          finished_gradient(to_colors, is_wanted(wanted, kColors), colors),
          finished_gradient(to_starts, is_wanted(wanted, kStarts), t_starts),
          finished_gradient(to_ends, is_wanted(wanted, kEnds), t_ends)};
}

struct VolumeRenderGradient : Gradient<VolumeRenderGradient> {
  static variable_list forward(AutogradContext* context, In sigmas, In colors, In t_starts, In t_ends,
                               In offsets, double min_transmittance) {
    auto [color, opacity, depth, weights] =
        VolumeRender::call_below_autograd(sigmas, colors, t_starts, t_ends, offsets, min_transmittance);
    context->set_materialize_grads(false);
    context->save_for_backward({sigmas, colors, t_starts, t_ends, offsets});
    context->saved_data["min_transmittance"] = min_transmittance;
    return {color, opacity, depth, weights};
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, saved);
    auto [to_sigmas, to_colors, to_starts, to_ends] = Backward::call(
        if_defined(grads[0]), if_defined(grads[1]), if_defined(grads[2]), if_defined(grads[3]), saved[0],
        saved[1], saved[2], saved[3], saved[4], context->saved_data["min_transmittance"].toDouble(), wanted);
    return only_wanted({to_sigmas, to_colors, to_starts, to_ends, Tensor(), Tensor()}, wanted);
  }
};

template <c10::DeviceType kDevice>
Four autocast(In sigmas, In colors, In t_starts, In t_ends, In offsets, double min_transmittance) {
  return render::in_float32<kDevice>([&](const auto& widen) {
    return VolumeRender::call(widen(sigmas), widen(colors), t_starts, t_ends, offsets, min_transmittance);
  });
}

}  // namespace

Four volume_render(In sigmas, In colors, In t_starts, In t_ends, In offsets, double min_transmittance) {
  return VolumeRender::call(sigmas, colors, t_starts, t_ends, offsets, min_transmittance);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  VolumeRender::define<host, VolumeRenderGradient>(
      library,
      "(Tensor sigmas, Tensor colors, Tensor t_starts, Tensor t_ends, Tensor offsets, float "
      "min_transmittance=0.) "
      "-> (Tensor color, Tensor opacity, Tensor depth, Tensor weights)");
  VolumeRender::define_autocast<autocast<at::kCPU>, autocast<at::kCUDA>>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor? grad_color, Tensor? grad_opacity, Tensor? grad_depth, Tensor? grad_weights, Tensor sigmas, "
      "Tensor colors, Tensor t_starts, Tensor t_ends, Tensor offsets, float min_transmittance, int wanted) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace myop
