#include "ops/myop.h"
#include "ops/render/packed.h"

namespace myop::render::compositing {
namespace {

using VolumeRender = Operator<"myop::volume_render", std::tuple<Tensor, Tensor, Tensor, Tensor>(
                                                         const Tensor&, const Tensor&, const Tensor&,
                                                         const Tensor&, const Tensor&, double)>;
using Backward =
    Operator<"myop::_volume_render_backward",
             std::tuple<Tensor, Tensor, Tensor, Tensor>(
                 const OptionalTensor&, const OptionalTensor&, const OptionalTensor&, const OptionalTensor&,
                 const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&, double, int64_t)>;

enum Input { kSigmas, kColors, kStarts, kEnds };

void check_medium(const Check& check, const Intervals& intervals, const Tensor& colors,
                  double min_transmittance) {
  intervals.check_channels({"colors", colors});
  TORCH_CHECK(min_transmittance >= 0 && min_transmittance <= 1, check.op,
              ": min_transmittance must be from 0 to 1, got ", min_transmittance);
}

template <class Real>
kernels::render::Medium<Real> medium_of(Pointers& pointers, const Intervals& intervals, const Tensor& sigmas,
                                        const Tensor& colors, double min_transmittance) {
  return {intervals.view_with_t<Real>(pointers), colors.size(1), pointers.as<Real>(sigmas),
          pointers.as<Real>(colors), static_cast<Real>(min_transmittance)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> host(const Tensor& sigmas, const Tensor& colors,
                                                const Tensor& t_starts, const Tensor& t_ends,
                                                const Tensor& offsets, double min_transmittance) {
  const char* op = VolumeRender::kName;
  const Intervals intervals(op, {"sigmas", sigmas}, t_starts, t_ends, offsets);
  check_medium({op}, intervals, colors, min_transmittance);
  const at::ScalarType working = working_type(sigmas, colors, t_starts, t_ends);
  const auto options = sigmas.options().dtype(working);
  const Tensor color = new_output({intervals.rays(), colors.sym_size(1)}, options);
  const Tensor opacity = new_output({intervals.rays()}, options);
  const Tensor depth = new_output({intervals.rays()}, options);
  const Tensor weights = new_output({intervals.samples()}, options);

  if (intervals.prepare_launch()) {
    dispatch_real(working, [&]<class Real>() {
      Pointers pointers;
      const auto medium = medium_of<Real>(pointers, intervals, sigmas, colors, min_transmittance);
      const kernels::render::Rendering<Real> out{data_as<Real>(color), data_as<Real>(opacity),
                                                 data_as<Real>(depth), data_as<Real>(weights)};
      launch(op, sigmas.device(), [&](auto backend) { kernels::render::composite(backend, medium, out); });
    });
  }
  const at::ScalarType type = at::promoteTypes(sigmas.scalar_type(), colors.scalar_type());
  return {color.to(type), opacity.to(type), depth, weights.to(type)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_host(
    const OptionalTensor& grad_color, const OptionalTensor& grad_opacity, const OptionalTensor& grad_depth,
    const OptionalTensor& grad_weights, const Tensor& sigmas, const Tensor& colors, const Tensor& t_starts,
    const Tensor& t_ends, const Tensor& offsets, double min_transmittance, int64_t wanted) {
  const Check check{Backward::kName};
  const Argument values{"sigmas", sigmas};
  const Intervals intervals(check.op, values, t_starts, t_ends, offsets);
  check_medium(check, intervals, colors, min_transmittance);
  check_grad(check, "grad_color", grad_color, values, {{"R", intervals.rays()}, {"C", colors.sym_size(1)}});
  check_grad(check, "grad_opacity", grad_opacity, values, {{"R", intervals.rays()}});
  check_grad(check, "grad_depth", grad_depth, values, {{"R", intervals.rays()}});
  check_grad(check, "grad_weights", grad_weights, values, {{"S", intervals.samples()}});

  const at::ScalarType working = working_type(sigmas, colors, t_starts, t_ends);
  const auto like = [&](const Tensor& argument, bool needed) {
    return needed ? new_output(argument.sym_sizes(), argument.options().dtype(working)) : Tensor();
  };
  const bool to_t = is_wanted(wanted, kStarts) || is_wanted(wanted, kEnds);
  const Tensor to_sigmas = like(sigmas, true);
  const Tensor to_colors = like(colors, is_wanted(wanted, kColors));
  const Tensor to_starts = like(t_starts, to_t);
  const Tensor to_ends = like(t_ends, to_t);

  if (intervals.prepare_launch()) {
    if (to_colors.defined() && !grad_color.has_value()) to_colors.zero_();
    dispatch_real(working, [&]<class Real>() {
      Pointers pointers;
      const auto medium = medium_of<Real>(pointers, intervals, sigmas, colors, min_transmittance);
      const kernels::render::Rendering<const Real> grads{
          pointers.as<Real>(grad_color), pointers.as<Real>(grad_opacity), pointers.as<Real>(grad_depth),
          pointers.as<Real>(grad_weights)};
      const kernels::render::SampleGradients<Real> out{data_as<Real>(to_sigmas), data_as<Real>(to_colors),
                                                       data_as<Real>(to_starts), data_as<Real>(to_ends)};
      launch(check.op, sigmas.device(),
             [&](auto backend) { kernels::render::composite_backward(backend, medium, grads, out); });
    });
  }
  return {finished_gradient(to_sigmas, is_wanted(wanted, kSigmas), sigmas),
          finished_gradient(to_colors, is_wanted(wanted, kColors), colors),
          finished_gradient(to_starts, is_wanted(wanted, kStarts), t_starts),
          finished_gradient(to_ends, is_wanted(wanted, kEnds), t_ends)};
}

struct VolumeRenderGradient : Gradient<VolumeRenderGradient> {
  static variable_list forward(AutogradContext* context, const Tensor& sigmas, const Tensor& colors,
                               const Tensor& t_starts, const Tensor& t_ends, const Tensor& offsets,
                               double min_transmittance) {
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

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  VolumeRender::define<host, VolumeRenderGradient>(
      library,
      "(Tensor sigmas, Tensor colors, Tensor t_starts, Tensor t_ends, Tensor offsets, float "
      "min_transmittance=0.) "
      "-> (Tensor color, Tensor opacity, Tensor depth, Tensor weights)");
  VolumeRender::define_autocast<Cast::kFloat32, Cast::kFloat32>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor? grad_color, Tensor? grad_opacity, Tensor? grad_depth, Tensor? grad_weights, Tensor sigmas, "
      "Tensor colors, Tensor t_starts, Tensor t_ends, Tensor offsets, float min_transmittance, int wanted) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace myop::render::compositing

namespace myop {

std::tuple<Tensor, Tensor, Tensor, Tensor> volume_render(const Tensor& sigmas, const Tensor& colors,
                                                         const Tensor& t_starts, const Tensor& t_ends,
                                                         const Tensor& offsets, double min_transmittance) {
  return render::compositing::VolumeRender::call(sigmas, colors, t_starts, t_ends, offsets,
                                                 min_transmittance);
}

}  // namespace myop
