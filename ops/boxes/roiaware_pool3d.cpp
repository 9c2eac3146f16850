#include "kernels/boxes/roiaware.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::boxes::roiaware {
namespace {

using Pool =
    Operator<"myop::roiaware_pool3d", Tensor(const Tensor&, const Tensor&, const Tensor&, at::IntArrayRef,
                                             std::string_view, std::optional<int64_t>)>;
using Backward = Operator<"myop::_roiaware_pool3d_backward",
                          Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&, at::IntArrayRef,
                                 std::string_view, std::optional<int64_t>)>;

constexpr int64_t kMaxCount = int64_t{1} << 30;

struct Call {
  Check check;
  const Tensor& points;
  const Tensor& features;
  const Tensor& boxes;
  at::IntArrayRef cells;
  std::string_view reduce;
  int64_t max_points;

  void check_arguments() const {
    check.shape({"points", points}, {"N", 3});
    check.countable({"points", points}, 0, "points");
    check.shape({"features", features}, {{"N", points.sym_size(0)}, "C"});
    check.shape({"boxes", boxes}, {"M", 7});
    for (const Argument& argument : {Argument{"points", points}, {"features", features}, {"boxes", boxes}}) {
      check.floating(argument);
      check.same_device(argument, {"points", points});
    }
    double product = 1;
    for (const int64_t count : cells) product *= static_cast<double>(count);
    TORCH_CHECK(cells.size() == 3 && std::ranges::min(cells) > 0 && product <= kMaxCount, check.op,
                ": cells must be three positive numbers whose product is at most 2^30, got ", cells);
    TORCH_CHECK(reduce == "max" || reduce == "mean", check.op, R"(: reduce must be "max" or "mean", got ")",
                reduce, '"');
    TORCH_CHECK(max_points >= 0, check.op, ": max_points must not be negative, got ", max_points);
  }

  bool pools_any() const { return has_elements(features) && has_elements(boxes) && max_points > 0; }

  // Calls body(backend, kernels::boxes::RoiAwareArgs).
  template <class Body>
  void run(bool reads_features, const Body& body) const {
    dispatch_real(working_type(points, boxes), [&]<class Real>() {
      Pointers pointers;
      const auto narrow = [](int64_t count) { return static_cast<int32_t>(std::min(count, kMaxCount)); };
      const kernels::boxes::RoiAwareArgs<Real> args{
          .cloud = {1, points.size(0), boxes.size(0), pointers.as<Real>(points), pointers.as<Real>(boxes), 0},
          .grid = {narrow(cells[0]), narrow(cells[1]), narrow(cells[2])},
          .cells = narrow(cells[0] * cells[1] * cells[2]),
          .max_points = narrow(max_points),
          .selects = reduce == "max",
          .dtype = kernel_dtype(features),
          .channels = features.size(1),
          .features = reads_features ? pointers.dense(features) : nullptr};
      launch(check.op, points.device(), [&](auto backend) { body(backend, args); });
    });
  }
};

Tensor host(const Tensor& points, const Tensor& features, const Tensor& boxes, at::IntArrayRef cells,
            std::string_view reduce, std::optional<int64_t> max_points) {
  const Call call{{Pool::kName}, points, features, boxes, cells, reduce, max_points.value_or(kMaxCount)};
  call.check_arguments();
  Tensor out =
      new_output({boxes.sym_size(0), cells[0], cells[1], cells[2], features.sym_size(1)}, features.options());
  if (out.is_meta()) return out;
  if (!call.pools_any()) return out.zero_();
  call.run(/*reads_features=*/true, [&](auto backend, const auto& args) {
    kernels::boxes::roiaware_pool(backend, args, out.mutable_data_ptr());
  });
  return out;
}

// It lists the points again, which takes less memory than keeping where each maximum lies.
Tensor backward_host(const Tensor& grad, const Tensor& points, const Tensor& features, const Tensor& boxes,
                     at::IntArrayRef cells, std::string_view reduce, std::optional<int64_t> max_points) {
  const Call call{{Backward::kName}, points, features, boxes, cells, reduce, max_points.value_or(kMaxCount)};
  call.check_arguments();
  call.check.shape({"grad", grad}, {{"M", boxes.sym_size(0)},
                                    {"X", cells[0]},
                                    {"Y", cells[1]},
                                    {"Z", cells[2]},
                                    {"C", features.sym_size(1)}});
  call.check.same_dtype({"grad", grad}, {"features", features});
  call.check.same_device({"grad", grad}, {"features", features});
  if (grad.is_meta()) return new_output(features.sym_sizes(), features.options());
  const Tensor sums =
      new_output(features.sym_sizes(), features.options().dtype(accumulator_type(features))).zero_();
  if (call.pools_any()) {
    const Tensor terms = dense(grad);
    call.run(reduce == "max", [&](auto backend, const auto& args) {
      kernels::boxes::roiaware_gradient(backend, args, terms.const_data_ptr(), sums.mutable_data_ptr());
    });
  }
  return sums.to(features.scalar_type());
}

struct PoolGradient : Gradient<PoolGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& points, const Tensor& features,
                        const Tensor& boxes, at::IntArrayRef cells, std::string_view reduce,
                        std::optional<int64_t> max_points) {
    Tensor out = Pool::call_below_autograd(points, features, boxes, cells, reduce, max_points);
    context->save_for_backward({points, reduce == "max" ? features : shape_of(features), boxes});
    context->saved_data["cells"] = cells.vec();
    context->saved_data["reduce"] = std::string(reduce);
    context->saved_data["max_points"] = max_points;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    variable_list results(6);
    if (context->needs_input_grad(1)) {
      results[1] = Backward::call(grads[0], saved[0], saved[1], saved[2], data["cells"].toIntVector(),
                                  data["reduce"].toStringRef(), data["max_points"].toOptional<int64_t>());
    }
    return results;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Pool::define<host, PoolGradient>(
      library,
      "(Tensor points, Tensor features, Tensor boxes, int[3] cells, str reduce=\"max\", "
      "int? max_points=None) -> Tensor");
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor points, Tensor features, Tensor boxes, int[3] cells, str reduce, "
      "int? max_points) -> Tensor");
}

}  // namespace myop::boxes::roiaware

namespace myop {

Tensor roiaware_pool3d(const Tensor& points, const Tensor& features, const Tensor& boxes,
                       at::IntArrayRef cells, std::string_view reduce, std::optional<int64_t> max_points) {
  return boxes::roiaware::Pool::call(points, features, boxes, cells, reduce, max_points);
}

}  // namespace myop
