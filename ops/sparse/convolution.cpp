#include "kernels/sparse/convolution.h"

#include <ATen/ops/threshold_backward.h>

#include "ops/common/indices.h"
#include "ops/common/pointers.h"
#include "ops/common/precision.h"
#include "ops/myop.h"
#include "ops/sparse/geometry.h"

namespace myop::sparse::convolution {
namespace {

using kernels::sparse::kPaddingRow;

using Conv = Operator<"myop::sparse_conv", Tensor(const Tensor&, const Tensor&, const Tensor&,
                                                  const OptionalTensor&, const Tensor&, const OptionalTensor&,
                                                  const OptionalTensor&, int64_t, bool, bool)>;
using Backward =
    Operator<"myop::_sparse_conv_backward",
             std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                        const OptionalTensor&, const Tensor&, int64_t, bool, int64_t)>;

enum Input { kFeatures, kWeight, kNeighbors, kReverse, kPlan, kBias, kResidual };
constexpr Check kCheck{Conv::kName};

// What forward and backward are both given.
struct Arguments {
  const Tensor& features;
  const Tensor& weight;
  const Tensor& neighbors;
  Tensor reverse;
  const Tensor& plan;
  int64_t groups;
  bool inverse;

  // Returns the result's.
  std::array<c10::SymInt, 2> checked_sizes() const {
    const auto holds = [](const c10::SymBool& condition) {
      return condition.expect_true(__FILE__, __LINE__);
    };
    kCheck.shape({"features", features}, {"N", "C"});
    kCheck.floating({"features", features});
    kCheck.countable({"features", features}, 0, "rows");
    TORCH_CHECK(weight.dim() >= 3 && weight.dim() <= 2 + kernels::sparse::kAxes, kCheck.op,
                ": weight must be [O, *kernel, C / groups] with one to four axes, got ", weight.sym_sizes());
    like_features({"weight", weight});
    c10::SymInt taps = 1;
    for (int64_t dim = 0; dim < weight.dim(); ++dim) {
      TORCH_CHECK(holds(weight.sym_size(dim).sym_gt(0)), kCheck.op, ": weight must not be empty, got ",
                  weight.sym_sizes());
      if (dim > 0 && dim + 1 < weight.dim()) taps *= weight.sym_size(dim);
    }
    TORCH_CHECK(groups > 0 && holds((weight.sym_size(0) % groups).sym_eq(0)), kCheck.op,
                ": groups must divide weight's ", weight.sym_size(0), " output channels, got ", groups);
    TORCH_CHECK(holds(features.sym_size(1).sym_eq(weight.sym_size(-1) * groups)), kCheck.op,
                ": features must have ", weight.sym_size(-1) * groups, " channels for weight ",
                weight.sym_sizes(), " and groups = ", groups, ", got ", features.sym_sizes());

    const Extent own_rows{"N", features.sym_size(0)};
    check_int32({"neighbors", neighbors}, {reverse.defined() && !inverse ? "M" : own_rows, {"taps", taps}});
    if (reverse.defined()) {
      check_int32({"reverse", reverse}, {inverse ? "M" : own_rows, {"taps", taps}});
    } else {
      TORCH_CHECK(!inverse, kCheck.op, ": reverse must be given for an inverse convolution");
      TORCH_CHECK(holds((taps % 2).sym_eq(1)), kCheck.op,
                  ": weight must have an odd kernel for a submanifold map, got ", weight.sym_sizes());
    }
    check_int32({"plan", plan}, {"words"});
    const Argument table = inverse ? Argument{"reverse", reverse} : Argument{"neighbors", neighbors};
    kCheck.countable(table, 0, "rows");
    return {table.tensor.sym_size(0), weight.sym_size(0)};
  }

  void like_features(Argument argument) const {
    kCheck.same_dtype(argument, {"features", features});
    kCheck.same_device(argument, {"features", features});
  }

  void check_int32(Argument argument, std::initializer_list<Extent> shape) const {
    kCheck.shape(argument, shape);
    kCheck.index(argument);
    TORCH_CHECK(argument.tensor.scalar_type() == at::kInt, kCheck.op, ": ", argument.name,
                " must be int32, as its map made it, got int64");
    kCheck.same_device(argument, {"features", features});
  }

  // Only the CPU's.
  void check_entries(bool of_reverse) const {
    if (!features.is_cpu()) return;
    const int64_t inputs = (reverse.defined() ? reverse : neighbors).size(0);
    check_range(kCheck.op, of_reverse ? Argument{"reverse", reverse} : Argument{"neighbors", neighbors},
                of_reverse ? neighbors.size(0) : inputs, kPaddingRow);
  }

  kernels::sparse::Layer layer(Pointers& pointers) const {
    TORCH_CHECK(neighbors.size(1) <= kMaxTaps &&
                    std::max(features.size(1), weight.size(0)) <= kernels::gemm::kMaxChannels,
                kCheck.op, ": weight must have at most 2^20 taps and 2^24 channels, got ", weight.sizes());
    const auto words = [&](const Tensor& tensor) {
      return static_cast<int32_t*>(const_cast<void*>(pointers.dense(tensor)));
    };
    kernels::sparse::KernelMap map{.outputs = neighbors.size(0),
                                   .inputs = (reverse.defined() ? reverse : neighbors).size(0),
                                   .taps = static_cast<int>(neighbors.size(1)),
                                   .submanifold = !reverse.defined(),
                                   .neighbors = words(neighbors),
                                   .reverse = words(reverse)};
    TORCH_CHECK(map.use_plan(words(plan), plan.numel()), kCheck.op,
                ": plan must come from the same map as neighbors and reverse");
    return {.dtype = kernel_dtype(features),
            .map = map,
            .inverse = inverse,
            .channels = {groups, weight.size(-1), weight.size(0) / groups},
            .features = pointers.dense(features),
            .weight = pointers.dense(weight),
            .allow_tf32 = convolutions_allow_tf32()};
  }
};

Tensor host(const Tensor& features, const Tensor& weight, const Tensor& neighbors,
            const OptionalTensor& reverse, const Tensor& plan, const OptionalTensor& optional_bias,
            const OptionalTensor& optional_residual, int64_t groups, bool inverse, bool relu) {
  const Arguments arguments{features, weight, neighbors, or_undefined(reverse), plan, groups, inverse};
  const auto sizes = arguments.checked_sizes();
  const Tensor bias = or_undefined(optional_bias);
  const Tensor residual = or_undefined(optional_residual);
  if (bias.defined())
    kCheck.shape({"bias", bias}, {{"O", sizes[1]}}), arguments.like_features({"bias", bias});
  if (residual.defined())
    kCheck.shape({"residual", residual}, {{"M", sizes[0]}, {"O", sizes[1]}}),
        arguments.like_features({"residual", residual});
  Tensor out = new_output(sizes, features.options());
  if (!has_elements(out)) return out;

  Pointers pointers;
  const auto layer = arguments.layer(pointers);
  const kernels::sparse::Epilogue epilogue{pointers.dense(bias), pointers.dense(residual), relu};
  arguments.check_entries(inverse);
  launch(kCheck.op, out.device(),
         [&](auto backend) { kernels::sparse::convolve(backend, layer, epilogue, out.mutable_data_ptr()); });
  return out;
}

std::tuple<Tensor, Tensor> backward_host(const Tensor& grad, const Tensor& features, const Tensor& weight,
                                         const Tensor& neighbors, const OptionalTensor& reverse,
                                         const Tensor& plan, int64_t groups, bool inverse, int64_t wanted) {
  const Arguments arguments{features, weight, neighbors, or_undefined(reverse), plan, groups, inverse};
  const auto sizes = arguments.checked_sizes();
  kCheck.shape({"grad", grad}, {{"M", sizes[0]}, {"O", sizes[1]}});
  arguments.like_features({"grad", grad});
  const Tensor grad_features = new_gradient(features, is_wanted(wanted, kFeatures), features);
  const Tensor grad_weight = new_gradient(weight, is_wanted(wanted, kWeight), features);
  if (grad.is_meta()) return {grad_features, grad_weight};
  if (!has_elements(grad) || !has_elements(features)) return {grad_features.zero_(), grad_weight.zero_()};

  Pointers pointers;
  auto layer = arguments.layer(pointers);
  const kernels::sparse::Gradients gradients{pointers.dense(grad), data_or_null(grad_features),
                                             data_or_null(grad_weight),
                                             at::globalContext().deterministicAlgorithms()};
  if (gradients.features != nullptr) arguments.check_entries(!inverse && !layer.map.submanifold);
  launch(kCheck.op, grad.device(), [&](auto backend) {
    // A map that was not built for training gets its pairs for this call alone.
    if (auto& map = layer.map; gradients.weight != nullptr && map.pair_capacity == 0) {
      const int64_t capacity = map.outputs * map.listed_taps();
      map.use_pairs(backend.workspace.template take<int32_t>(
                        kernels::sparse::KernelMap::pair_words(map.taps, capacity)),
                    capacity);
      kernels::sparse::list_pairs(backend, map);
    }
    kernels::sparse::convolve_backward(backend, layer, gradients);
  });
  return {grad_features, grad_weight};
}

struct ConvGradient : Gradient<ConvGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& features, const Tensor& weight,
                        const Tensor& neighbors, const OptionalTensor& reverse, const Tensor& plan,
                        const OptionalTensor& bias, const OptionalTensor& residual, int64_t groups,
                        bool inverse, bool relu) {
    Tensor out = Conv::call_below_autograd(features, weight, neighbors, reverse, plan, bias, residual, groups,
                                           inverse, relu);
    context->save_for_backward(
        {features, weight, neighbors, or_undefined(reverse), plan, relu ? out : Tensor()});
    context->saved_data["has_bias"] = or_undefined(bias).defined();
    context->saved_data["has_residual"] = or_undefined(residual).defined();
    context->saved_data["groups"] = groups;
    context->saved_data["inverse"] = inverse;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const bool inverse = data["inverse"].toBool();
    const Tensor grad =
        saved.back().defined() ? at::threshold_backward(incoming[0], saved.back(), 0) : incoming[0];
    const int64_t wanted = wanted_gradients(context, {saved[kFeatures], saved[kWeight]});
    variable_list grads(10);
    if (wanted != 0) {
      std::tie(grads[kFeatures], grads[kWeight]) =
          Backward::call(grad, saved[kFeatures], saved[kWeight], saved[kNeighbors],
                         if_defined(saved[kReverse]), saved[kPlan], data["groups"].toInt(), inverse, wanted);
      grads = only_wanted(std::move(grads), wanted);
    }
    size_t edge = saved[kReverse].defined() ? kBias : kBias - 1;
    const bool to_bias = data["has_bias"].toBool() && context->needs_input_grad(edge++);
    const bool to_residual = data["has_residual"].toBool() && context->needs_input_grad(edge);
    if (!to_bias && !to_residual) return grads;
    const Tensor at_sites =
        grad.masked_fill(saved[inverse ? kReverse : kNeighbors].narrow(1, 0, 1).eq(kPaddingRow), 0);
    if (to_bias) grads[kBias] = at_sites.sum(0);
    if (to_residual) grads[kResidual] = at_sites;
    return grads;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  using enum Cast;
  Conv::define<host, ConvGradient>(
      library,
      "(Tensor features, Tensor weight, Tensor neighbors, Tensor? reverse, Tensor plan, Tensor? bias=None, "
      "Tensor? residual=None, int groups=1, bool inverse=False, bool relu=False) -> Tensor");
  Conv::define_autocast<kLower, kLower, kKeep, kKeep, kKeep, kLower, kLower>(library);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor features, Tensor weight, Tensor neighbors, Tensor? reverse, Tensor plan, int "
      "groups, bool inverse, "
      "int wanted) -> (Tensor, Tensor)");
}

}  // namespace myop::sparse::convolution

namespace myop {

Tensor sparse_conv(const Tensor& features, const Tensor& weight, const Tensor& neighbors,
                   const OptionalTensor& reverse, const Tensor& plan, const OptionalTensor& bias,
                   const OptionalTensor& residual, int64_t groups, bool inverse, bool relu) {
  return sparse::convolution::Conv::call(features, weight, neighbors, reverse, plan, bias, residual, groups,
                                         inverse, relu);
}

}  // namespace myop
