// Registers sample, splat and point_grad, with the autograd functions that express each one's derivatives in
// the three of them.
#include <bit>

#include "ops/interpolate/sample.h"

namespace myop::interpolate {
namespace {

Tensor sample_host(const Tensor& values, const Tensor& points, const OptionalTensor& direction,
                   at::IntArrayRef code) {
  const Mode mode = Mode::from_code(Sample::kName, code);
  return mode.hash ? hash_sample(Sample::kName, values, points, direction, *mode.hash)
                   : sample(Sample::kName, values, points, direction, mode);
}

Tensor splat_host(const Tensor& grad, const Tensor& points, const OptionalTensor& direction,
                  c10::SymIntArrayRef size, at::IntArrayRef code) {
  const Mode mode = Mode::from_code(Splat::kName, code);
  return mode.hash ? hash_splat(Splat::kName, grad, points, direction, size, *mode.hash)
                   : splat(Splat::kName, grad, points, direction, size, mode);
}

Tensor point_grad_host(const Tensor& grad, const Tensor& values, const Tensor& points,
                       const OptionalTensor& direction, at::IntArrayRef code) {
  const Mode mode = Mode::from_code(PointGrad::kName, code);
  return mode.hash ? hash_point_grad(PointGrad::kName, grad, values, points, direction, *mode.hash)
                   : point_grad(PointGrad::kName, grad, values, points, direction, mode);
}

// What every backward here starts from.
struct Saved {
  Tensor grad;
  Tensor values;
  Tensor points;
  OptionalTensor direction;
  std::vector<int64_t> mode;

  void save(AutogradContext* context) const {
    context->save_for_backward({grad, values, points, direction.value_or(Tensor())});
    context->saved_data["mode"] = mode;
  }

  static Saved load(AutogradContext* context) {
    const variable_list tensors = context->get_saved_variables();
    return {tensors[0], tensors[1], tensors[2],
            tensors[3].defined() ? OptionalTensor(tensors[3]) : std::nullopt,
            context->saved_data["mode"].toIntVector()};
  }
};

// sample and splat are linear in their features, so only a gradient to the geometry needs those kept.
Tensor keep_for_geometry(const Tensor& features, const Tensor& points, const OptionalTensor& direction) {
  return any_tensor([](const Tensor& tensor) { return tensor.requires_grad(); }, points, direction)
             ? features
             : Tensor();
}

// The gradients of sample or splat, given that to its features. Both take (features, points, direction).
variable_list with_geometry_gradients(AutogradContext* context, const Tensor& to_features, const Saved& at) {
  variable_list grads(5);
  grads[0] = to_features;
  if (context->needs_input_grad(1))
    grads[1] = PointGrad::call(at.grad, at.values, at.points, at.direction, at.mode);
  if (at.direction.has_value() && context->needs_input_grad(2)) {
    grads[2] = PointGrad::call(at.grad, at.values, at.points, std::nullopt, at.mode);
  }
  return grads;
}

struct SampleGradient : Gradient<SampleGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& points,
                        const OptionalTensor& direction, at::IntArrayRef mode) {
    save_sample(context, values, points, direction, Mode::from_code(Sample::kName, mode));
    return Sample::call_below_autograd(values, points, direction, mode);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return sample_backward(context, grads[0]);
  }
};

struct SplatGradient : Gradient<SplatGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& grad, const Tensor& points,
                        const OptionalTensor& direction, c10::SymIntArrayRef size, at::IntArrayRef mode) {
    Saved{keep_for_geometry(grad, points, direction), Tensor(), points, direction, mode.vec()}.save(context);
    return Splat::call_below_autograd(grad, points, direction, size, mode);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Saved at = Saved::load(context);
    at.values = grads[0];
    const bool wanted = context->needs_input_grad(0);
    return with_geometry_gradients(
        context, wanted ? Sample::call(at.values, at.points, at.direction, at.mode) : Tensor(), at);
  }
};

struct PointGradGradient : Gradient<PointGradGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& grad, const Tensor& values,
                        const Tensor& points, const OptionalTensor& direction, at::IntArrayRef mode) {
    Saved{grad, values, points, direction, mode.vec()}.save(context);
    return PointGrad::call_below_autograd(grad, values, points, direction, mode);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Saved at = Saved::load(context);
    const Tensor& along = grads[0];
    variable_list results(5);
    if (at.direction.has_value()) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          !context->needs_input_grad({{0, 3}}),
          "myop: interpolation has no derivatives of third order, except under torch.func");
      // The Hessian is symmetric. torch.autograd.functional.hvp comes this way.
      results[3] = PointGrad::call(at.grad, at.values, at.points, along, at.mode);
      return results;
    }
    if (context->needs_input_grad(0)) results[0] = Sample::call(at.values, at.points, along, at.mode);
    if (context->needs_input_grad(1)) {
      results[1] = Splat::call(at.grad, at.points, along, at.values.sym_sizes(), at.mode);
    }
    if (context->needs_input_grad(2))
      results[2] = PointGrad::call(at.grad, at.values, at.points, along, at.mode);
    return results;
  }
};

}  // namespace

// Users' caches of torch.compile hold these codes, so one never changes its meaning.
std::vector<int64_t> Mode::code() const {
  if (!hash) return {grid_dims == 3 ? 1 : grid_dims, border ? 1 : 0, align_corners ? 1 : 0};
  return {hash->levels, hash->log2_table_size, hash->base_resolution,
          std::bit_cast<int64_t>(hash->per_level_scale), hash->smoothstep ? 1 : 0};
}

Mode Mode::from_code(const char* op, at::IntArrayRef code) {
  TORCH_CHECK(code.size() >= 3 && code.size() <= 5, op, ": mode must be three to five numbers, got ", code);
  if (code.size() == 3) return {code[0] == 0 ? 0 : code[0] == 2 ? 2 : 3, code[1] != 0, code[2] != 0};
  const bool smoothstep = code.size() == 5 && code[4] != 0;
  return {.hash = HashLayout{code[0], code[1], code[2], std::bit_cast<double>(code[3]), smoothstep}};
}

void save_sample(AutogradContext* context, const Tensor& values, const Tensor& points,
                 const OptionalTensor& direction, const Mode& mode) {
  Saved{Tensor(), keep_for_geometry(values, points, direction), points, direction, mode.code()}.save(context);
  context->saved_data["size"] = values.sym_sizes();
}

variable_list sample_backward(AutogradContext* context, const Tensor& grad) {
  Saved at = Saved::load(context);
  at.grad = grad;
  const auto size = context->saved_data["size"].toSymIntVector();
  const bool wanted = context->needs_input_grad(0);
  return with_geometry_gradients(
      context, wanted ? Splat::call(grad, at.points, at.direction, size, at.mode) : Tensor(), at);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Sample::define<sample_host, SampleGradient>(
      library, "(Tensor values, Tensor points, Tensor? direction, int[] mode) -> Tensor");
  Splat::define<splat_host, SplatGradient>(
      library, "(Tensor grad, Tensor points, Tensor? direction, SymInt[] size, int[] mode) -> Tensor");
  PointGrad::define<point_grad_host, PointGradGradient>(
      library, "(Tensor grad, Tensor values, Tensor points, Tensor? direction, int[] mode) -> Tensor");
}

}  // namespace myop::interpolate
