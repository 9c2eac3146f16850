// group_points and interpolate_points.
#include "kernels/points/gather.h"

#include "ops/common/reals.h"
#include "ops/myop.h"
#include "ops/points/scatter.h"

namespace myop {
namespace {

using Group = Operator<"myop::group_points", Tensor(In, In)>;
using GroupBackward = Operator<"myop::_group_points_backward", Tensor(In, In, c10::SymIntArrayRef)>;
using Interpolate = Operator<"myop::interpolate_points", Tensor(In, In, In)>;
using InterpolateBackward = Operator<"myop::_interpolate_points_backward", Two(In, In, In, In, int64_t)>;

enum Input { kFeatures, kIndex, kWeights };

void check_index(const Check& check, In index, Argument values) {
  check.floating(values);
  check.shape({"index", index}, {{"B", values.tensor.sym_size(0)}, "M", "K"});
  check.index({"index", index});
  check.same_device({"index", index}, values);
}

void check_features(const Check& check, In features, In index) {
  check.shape({"features", features}, {"B", "N", "C"});
  check_index(check, index, {"features", features});
}

void check_weighted(const Check& check, In features, In index, In weights) {
  check_features(check, features, index);
  check.shape({"weights", weights},
              {{"B", index.sym_size(0)}, {"M", index.sym_size(1)}, {"K", index.sym_size(2)}});
  check.floating({"weights", weights});
  check.same_device({"weights", weights}, {"features", features});
}

// The arguments of a launch. Without weights, each tap is a row of its own.
struct Gathering {
  Tensor features;
  IndexArray index;
  Tensor weights;

  Gathering(const char* op, In any_features, In any_index, In any_weights)
      : features(dense(any_features)),
        index(op, {"index", any_index}),
        weights(any_weights.defined() ? any_weights.to(accumulator_type(features)).contiguous() : Tensor()) {}

  void check_index() const { index.check_range(features.size(1), -1); }

  kernels::Taps taps() const {
    const at::IntArrayRef sizes = index.tensor().sizes();
    return {.dtype = kernel_dtype(features),
            .batch = sizes[0],
            .points = features.size(1),
            .rows = weights.defined() ? sizes[1] : sizes[1] * sizes[2],
            .taps = weights.defined() ? sizes[2] : 1,
            .channels = features.size(2),
            .index = index.view(),
            .weights = data_or_null(weights)};
  }
};

Tensor gather(const char* op, In features, In index, In weights, c10::SymIntArrayRef sizes) {
  Tensor out = new_output(sizes, features.options());
  if (out.is_meta()) return out;
  const Gathering inputs(op, features, index, weights);
  const bool launches = has_elements(out) && has_elements(features) && has_elements(index);
  if (!launches || !out.is_cuda()) inputs.check_index();
  if (!launches) return out.zero_();
  launch(op, out.device(), [&](auto backend) {
    kernels::gather_points(backend, inputs.taps(), inputs.features.const_data_ptr(), out.mutable_data_ptr());
  });
  return out;
}

Tensor group_host(In features, In index) {
  check_features({Group::kName}, features, index);
  return gather(Group::kName, features, index, {},
                {index.sym_size(0), index.sym_size(1), index.sym_size(2), features.sym_size(2)});
}

Tensor group_backward_host(In grad, In index, c10::SymIntArrayRef size) {
  const Check check{GroupBackward::kName};
  check.shape("size", size, {"B", "N", "C"});
  TORCH_SYM_CHECK(size[1].sym_ge(0), check.op, ": size must not be negative, got ", size);
  check.shape({"grad", grad}, {{"B", size[0]}, "M", "K", {"C", size[2]}});
  check_index(check, index, {"grad", grad});
  check.shape({"index", index}, {"B", {"M", grad.sym_size(1)}, {"K", grad.sym_size(2)}});
  if (grad.is_meta()) return new_output(size, grad.options());
  const int64_t count = size[1].expect_int();
  const IndexArray taps = IndexArray(check.op, {"index", index}).check_range(count, -1);
  return points::scatter(check.op, dense(grad).flatten(1, 2), taps, /*weights=*/{}, count)
      .to(grad.scalar_type());
}

struct GroupGradient : Gradient<GroupGradient> {
  static Tensor forward(AutogradContext* context, In features, In index) {
    context->save_for_backward({index});
    context->saved_data["size"] = features.sym_sizes();
    return Group::call_below_autograd(features, index);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto size = context->saved_data["size"].toSymIntVector();
    return {GroupBackward::call(grads[0], context->get_saved_variables()[0], size), Tensor()};
  }
};

Tensor interpolate_host(In features, In index, In weights) {
  check_weighted({Interpolate::kName}, features, index, weights);
  return gather(Interpolate::kName, features, index, weights,
                {index.sym_size(0), index.sym_size(1), features.sym_size(2)});
}

Two interpolate_backward_host(In grad, In features, In index, In weights, int64_t wanted) {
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

  const Gathering inputs(check.op, features, index, weights);
  inputs.check_index();
  const Tensor rows = dense(grad);
  Tensor sums;
  Tensor dots;
  if (is_wanted(wanted, kFeatures))
    sums = points::scatter(check.op, rows, inputs.index, inputs.weights, features.size(1));
  if (is_wanted(wanted, kWeights)) {
    dots = new_output(weights.sym_sizes(), inputs.weights.options());
    if (has_elements(features) && has_elements(dots)) {
      launch(check.op, rows.device(), [&](auto backend) {
        kernels::dot_points(backend, inputs.taps(), inputs.features.const_data_ptr(), rows.const_data_ptr(),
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
  static Tensor forward(AutogradContext* context, In features, In index, In weights) {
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

Tensor group_points(In features, In index) {
  return Group::call(features, index);
}

Tensor interpolate_points(In features, In index, In weights) {
  return Interpolate::call(features, index, weights);
}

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

}  // namespace myop
