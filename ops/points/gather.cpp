// group_points and interpolate_points.
#include "kernels/primitives/gather.h"

#include "ops/myop.h"
#include "ops/points/clouds.h"
#include "ops/primitives/scatter.h"

namespace myop::points::grouping {
namespace {

using Group = Operator<"myop::group_points", Tensor(const Tensor&, const Tensor&)>;
using GroupBackward =
    Operator<"myop::_group_points_backward", Tensor(const Tensor&, const Tensor&, c10::SymIntArrayRef)>;
using Interpolate = Operator<"myop::interpolate_points", Tensor(const Tensor&, const Tensor&, const Tensor&)>;
using InterpolateBackward =
    Operator<"myop::_interpolate_points_backward",
             std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t)>;

enum Input { kFeatures, kIndex, kWeights };

void check_index(const Check& check, const Tensor& index, Argument values) {
  check.floating(values);
  if (!is_flat(index)) check.shape({"index", index}, {{"B", values.tensor.sym_size(0)}, "M", "K"});
  check.index({"index", index});
  check.same_device({"index", index}, values);
}

void check_features(const Check& check, const Tensor& features, const Tensor& index) {
  is_flat(index) ? check.shape({"features", features}, {"N", "C"})
                 : check.shape({"features", features}, {"B", "N", "C"});
  check_index(check, index, {"features", features});
}

void check_weighted(const Check& check, const Tensor& features, const Tensor& index, const Tensor& weights) {
  check_features(check, features, index);
  const Extent rows{"M", index.sym_size(-2)};
  const Extent taps{"K", index.sym_size(-1)};
  is_flat(index) ? check.shape({"weights", weights}, {rows, taps})
                 : check.shape({"weights", weights}, {{"B", index.sym_size(0)}, rows, taps});
  check.floating({"weights", weights});
  check.same_device({"weights", weights}, {"features", features});
}

// Of the accumulator type, or undefined like the argument.
Tensor wide_weights(const Tensor& weights, const Tensor& features) {
  return weights.defined() ? weights.to(accumulator_type(features)).contiguous() : Tensor();
}

// Without weights, each tap is a row of its own.
kernels::primitives::Taps taps_of(Pointers& pointers, const Tensor& features, const Tensor& index,
                                  const Tensor& weights) {
  return {.dtype = kernel_dtype(features),
          .batch = is_flat(index) ? 1 : index.size(0),
          .points = features.size(-2),
          .rows = weights.defined() ? index.size(-2) : index.size(-2) * index.size(-1),
          .taps = weights.defined() ? index.size(-1) : 1,
          .channels = features.size(-1),
          .index = pointers.indices(index),
          .weights = pointers.hold(wide_weights(weights, features))};
}

Tensor gather(const char* op, const Tensor& features, const Tensor& index, const Tensor& weights) {
  c10::SymDimVector sizes(index.sym_sizes().slice(0, index.dim() - (weights.defined() ? 1 : 0)));
  sizes.push_back(features.sym_size(-1));
  Tensor out = new_output(sizes, features.options());
  if (out.is_meta()) return out;
  const bool launches = has_elements(out) && has_elements(features) && has_elements(index);
  const Tensor checked =
      launches && out.is_cuda() ? index : check_range(op, {"index", index}, features.size(-2), -1);
  if (!launches) return out.zero_();
  Pointers pointers;
  const auto taps = taps_of(pointers, features, checked, weights);
  const void* values = pointers.dense(features);
  const char* bad_index = weights.defined() ? "myop::interpolate_points: index must lie in [-1, N)"
                                            : "myop::group_points: index must lie in [-1, N)";
  launch(op, out.device(), [&](auto backend) {
    kernels::primitives::gather(backend, taps, values, out.mutable_data_ptr(), bad_index);
  });
  return out;
}

Tensor group_host(const Tensor& features, const Tensor& index) {
  check_features({Group::kName}, features, index);
  return gather(Group::kName, features, index, {});
}

Tensor group_backward_host(const Tensor& grad, const Tensor& index, c10::SymIntArrayRef size) {
  if (is_flat(index) && size.size() == 2) {
    return without_batch(group_backward_host(grad.unsqueeze(0), index.unsqueeze(0), {1, size[0], size[1]}));
  }
  const Check check{GroupBackward::kName};
  check.shape("size", size, {"B", "N", "C"});
  TORCH_SYM_CHECK(size[1].sym_ge(0), check.op, ": size must not be negative, got ", size);
  check.shape({"grad", grad}, {{"B", size[0]}, "M", "K", {"C", size[2]}});
  check_index(check, index, {"grad", grad});
  check.shape({"index", index}, {"B", {"M", grad.sym_size(1)}, {"K", grad.sym_size(2)}});
  if (grad.is_meta()) return new_output(size, grad.options());
  const int64_t count = size[1].expect_int();
  const Tensor taps = check_range(check.op, {"index", index}, count, -1);
  return primitives::scatter(check.op, dense(grad).flatten(1, 2), taps, /*weights=*/{}, count)
      .to(grad.scalar_type());
}

struct GroupGradient : Gradient<GroupGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& features, const Tensor& index) {
    context->save_for_backward({index});
    context->saved_data["size"] = features.sym_sizes();
    return Group::call_below_autograd(features, index);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto size = context->saved_data["size"].toSymIntVector();
    return {GroupBackward::call(grads[0], context->get_saved_variables()[0], size), Tensor()};
  }
};

Tensor interpolate_host(const Tensor& features, const Tensor& index, const Tensor& weights) {
  check_weighted({Interpolate::kName}, features, index, weights);
  return gather(Interpolate::kName, features, index, weights);
}

std::tuple<Tensor, Tensor> interpolate_backward_host(const Tensor& grad, const Tensor& features,
                                                     const Tensor& index, const Tensor& weights,
                                                     int64_t wanted) {
  if (is_flat(index)) {
    const auto [to_features, to_weights] = interpolate_backward_host(
        grad.unsqueeze(0), features.unsqueeze(0), index.unsqueeze(0), weights.unsqueeze(0), wanted);
    return {without_batch(to_features), without_batch(to_weights)};
  }
  const Check check{InterpolateBackward::kName};
  check_weighted(check, features, index, weights);
  check.shape({"grad", grad},
              {{"B", index.sym_size(0)}, {"M", index.sym_size(1)}, {"C", features.sym_size(2)}});
  check.same_dtype({"grad", grad}, {"features", features});
  check.same_device({"grad", grad}, {"features", features});
  if (grad.is_meta()) {
    return {new_gradient(features, is_wanted(wanted, kFeatures), features),
            new_gradient(weights, is_wanted(wanted, kWeights), weights)};
  }

  const Tensor checked = check_range(check.op, {"index", index}, features.size(1), -1);
  const Tensor wide = wide_weights(weights, features);
  const Tensor rows = dense(grad);
  Tensor sums;
  Tensor dots;
  if (is_wanted(wanted, kFeatures))
    sums = primitives::scatter(check.op, rows, checked, wide, features.size(1));
  if (is_wanted(wanted, kWeights)) {
    dots = new_output(weights.sym_sizes(), wide.options());
    if (has_elements(features) && has_elements(dots)) {
      Pointers pointers;
      const auto taps = taps_of(pointers, features, checked, wide);
      const void* values = pointers.dense(features);
      launch(check.op, rows.device(), [&](auto backend) {
        kernels::primitives::dot_gathered(backend, taps, values, rows.const_data_ptr(),
                                          dots.mutable_data_ptr());
      });
    } else {
      dots.zero_();
    }
  }
  return {finished_gradient(sums, sums.defined(), features),
          finished_gradient(dots, dots.defined(), weights)};
}

struct InterpolateGradient : Gradient<InterpolateGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& features, const Tensor& index,
                        const Tensor& weights) {
    context->save_for_backward({features, index, weights});
    return Interpolate::call_below_autograd(features, index, weights);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, saved);
    auto [to_features, to_weights] =
        InterpolateBackward::call(grads[0], saved[kFeatures], saved[kIndex], saved[kWeights], wanted);
    return only_wanted({to_features, Tensor(), to_weights}, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Group::define<group_host, GroupGradient>(library, "(Tensor features, Tensor index) -> Tensor");
  GroupBackward::define_without_gradient<group_backward_host>(
      library, "(Tensor grad, Tensor index, SymInt[] size) -> Tensor");
  Interpolate::define<interpolate_host, InterpolateGradient>(
      library, "(Tensor features, Tensor index, Tensor weights) -> Tensor");
  InterpolateBackward::define_without_gradient<interpolate_backward_host>(
      library,
      "(Tensor grad, Tensor features, Tensor index, Tensor weights, int wanted) -> (Tensor, Tensor)");
}

}  // namespace myop::points::grouping

namespace myop {

Tensor group_points(const Tensor& features, const Tensor& index) {
  return points::grouping::Group::call(features, index);
}

Tensor interpolate_points(const Tensor& features, const Tensor& index, const Tensor& weights) {
  return points::grouping::Interpolate::call(features, index, weights);
}

}  // namespace myop
