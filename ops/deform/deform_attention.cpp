#include <ATen/Context.h>

#include "kernels/deform/deform.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::deform::attention {
namespace {

using Gradients = std::tuple<Tensor, Tensor, Tensor>;
using kernels::deform::AttentionArgs;
using kernels::deform::Floats;

using Attention =
    Operator<"myop::deform_attention", Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&)>;
using Backward =
    Operator<"myop::_deform_attention_backward",
             Gradients(const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t)>;

enum Input { kValue, kShapes, kLocations, kWeights };
constexpr Check kCheck{Attention::kName};

// Returns the sizes of the result.
std::array<c10::SymInt, 3> check_arguments(const Tensor& value, const Tensor& shapes, const Tensor& locations,
                                           const Tensor& weights) {
  kCheck.shape({"value", value}, {"B", "S", "H", "D"});
  kCheck.shape({"shapes", shapes}, {"L", 2});
  const Extent batch{"B", value.sym_size(0)};
  const Extent heads{"H", value.sym_size(2)};
  const Extent levels{"L", shapes.sym_size(0)};
  kCheck.shape({"locations", locations}, {batch, "Q", heads, levels, "P", 2});
  kCheck.shape({"weights", weights},
               {batch, {"Q", locations.sym_size(1)}, heads, levels, {"P", locations.sym_size(4)}});
  kCheck.countable({"value", value}, 1, "pixels");
  kCheck.countable({"locations", locations}, 1, "queries");
  TORCH_CHECK(
      (value.sym_size(2) * value.sym_size(3)).maybe_as_int().value_or(0) <= kernels::deform::kMaxChannels,
      kCheck.op, ": value must have at most 2^28 channels, got ", value.sym_sizes());
  TORCH_CHECK((weights.sym_size(3) * weights.sym_size(4)).maybe_as_int().value_or(0) <= int64_t{1} << 30,
              kCheck.op, ": weights must have at most 2^30 samples for a head, got ", weights.sym_sizes());
  kCheck.index({"shapes", shapes});
  kCheck.same_device({"shapes", shapes}, {"value", value});
  for (const Argument& argument :
       {Argument{"value", value}, {"locations", locations}, {"weights", weights}}) {
    kCheck.floating(argument);
    kCheck.same_device(argument, {"value", value});
  }
  return {value.sym_size(0), locations.sym_size(1), value.sym_size(2) * value.sym_size(3)};
}

Floats floats_of(const Tensor& contiguous) {
  return {data_or_null(contiguous), kernel_dtype(contiguous)};
}

AttentionArgs kernel_arguments(Pointers& pointers, const Tensor& value, const Tensor& shapes,
                               const Tensor& locations, const Tensor& weights, const Tensor& out) {
  const auto held = [&](const Tensor& tensor) {
    return Floats{const_cast<void*>(pointers.contiguous(tensor)), kernel_dtype(tensor)};
  };
  return {.dtype = kernel_dtype(value),
          .batch = value.size(0),
          .pixels = value.size(1),
          .heads = value.size(2),
          .head_size = value.size(3),
          .queries = locations.size(1),
          .levels = locations.size(3),
          .points = locations.size(4),
          .value = pointers.dense(value),
          .shapes = pointers.indices(shapes),
          .locations = held(locations),
          .weights = held(weights),
          .out = const_cast<void*>(pointers.dense(out))};
}

Tensor host(const Tensor& value, const Tensor& shapes, const Tensor& locations, const Tensor& weights) {
  Tensor out = new_output(check_arguments(value, shapes, locations, weights), value.options());
  if (!has_elements(out)) return out;
  if (!has_elements(weights)) return out.zero_();
  Pointers pointers;
  const AttentionArgs args = kernel_arguments(pointers, value, shapes, locations, weights, out);
  launch(kCheck.op, out.device(), [&](auto backend) { kernels::deform::attention(backend, args); });
  return out;
}

Gradients backward_host(const Tensor& grad, const Tensor& value, const Tensor& shapes,
                        const Tensor& locations, const Tensor& weights, int64_t wanted) {
  const auto sizes = check_arguments(value, shapes, locations, weights);
  kCheck.shape({"grad", grad}, {{"B", sizes[0]}, {"Q", sizes[1]}, {"H D", sizes[2]}});
  kCheck.same_dtype({"grad", grad}, {"value", value});
  kCheck.same_device({"grad", grad}, {"value", value});
  const Tensor grad_locations = new_gradient(locations, is_wanted(wanted, kLocations), value);
  const Tensor grad_weights = new_gradient(weights, is_wanted(wanted, kWeights), value);
  if (grad.is_meta())
    return {new_gradient(value, is_wanted(wanted, kValue), value), grad_locations, grad_weights};

  Tensor sums;
  if (is_wanted(wanted, kValue))
    sums = new_output(value.sym_sizes(), value.options().dtype(accumulator_type(value))).zero_();
  if (has_elements(grad) && has_elements(weights)) {
    Pointers pointers;
    const kernels::deform::AttentionBackwardArgs args{
        .forward = kernel_arguments(pointers, value, shapes, locations, weights, grad),
        .sums = data_or_null(sums),
        .deterministic = at::globalContext().deterministicAlgorithms(),
        .grad_locations = floats_of(grad_locations),
        .grad_weights = floats_of(grad_weights)};
    launch(kCheck.op, grad.device(),
           [&](auto backend) { kernels::deform::attention_backward(backend, args); });
  } else {
    grad_locations.zero_(), grad_weights.zero_();
  }
  return {finished_gradient(sums, sums.defined(), value), grad_locations, grad_weights};
}

struct AttentionGradient : Gradient<AttentionGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& value, const Tensor& shapes,
                        const Tensor& locations, const Tensor& weights) {
    context->save_for_backward({value, shapes, locations, weights});
    return Attention::call_below_autograd(value, shapes, locations, weights);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, saved);
    variable_list grads(4);
    std::tie(grads[kValue], grads[kLocations], grads[kWeights]) =
        Backward::call(grad[0], saved[kValue], saved[kShapes], saved[kLocations], saved[kWeights], wanted);
    return only_wanted(std::move(grads), wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Attention::define<host, AttentionGradient>(
      library, "(Tensor value, Tensor shapes, Tensor locations, Tensor weights) -> Tensor");
  Attention::define_autocast<Cast::kLower>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor value, Tensor shapes, Tensor locations, Tensor weights, int wanted) -> "
      "(Tensor, Tensor, Tensor)");
}

}  // namespace myop::deform::attention

namespace myop {

Tensor deform_attention(const Tensor& value, const Tensor& shapes, const Tensor& locations,
                        const Tensor& weights) {
  return deform::attention::Attention::call(value, shapes, locations, weights);
}

}  // namespace myop
