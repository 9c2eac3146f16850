// points_in_boxes, first_box and roipool3d.
#include "kernels/boxes/pool.h"

#include <cmath>

#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"
#include "ops/primitives/scatter.h"

namespace myop::boxes::pool {
namespace {

using PointsInBoxes = Operator<"myop::points_in_boxes", Tensor(const Tensor&, const Tensor&, double)>;
using FirstBox = Operator<"myop::first_box", Tensor(const Tensor&, const Tensor&, double)>;
using RoiPool = Operator<"myop::roipool3d", std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&,
                                                                       const Tensor&, int64_t, double)>;
using Backward =
    Operator<"myop::_roipool3d_backward",
             std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&, double, int64_t)>;

enum Input { kPoints, kFeatures };

constexpr int64_t kMaxSamples = int64_t{1} << 30;

void check_boxes(const Check& check, const Tensor& points, const Tensor& boxes, double margin) {
  check.clouds(points);
  check.beside_clouds({"boxes", boxes}, points, "M", 7);
  TORCH_CHECK(std::isfinite(margin), check.op, ": margin must be finite, got ", margin);
}

// Calls body(backend, kernels::boxes::BoxedClouds).
template <class Body>
void launch_on_boxes(const char* op, const Tensor& points, const Tensor& boxes, double margin,
                     const Body& body) {
  dispatch_real(working_type(points, boxes), [&]<class Real>() {
    Pointers pointers;
    const kernels::boxes::BoxedClouds<Real> clouds{
        points.size(0),           points.size(1),         boxes.size(1), pointers.as<Real>(points),
        pointers.as<Real>(boxes), saturated<Real>(margin)};
    launch(op, points.device(), [&](auto backend) { body(backend, clouds); });
  });
}

Tensor points_in_boxes_host(const Tensor& points, const Tensor& boxes, double margin) {
  check_boxes({PointsInBoxes::kName}, points, boxes, margin);
  Tensor inside = new_output({points.sym_size(0), boxes.sym_size(1), points.sym_size(1)},
                             points.options().dtype(at::kBool));
  if (!has_elements(inside)) return inside;
  launch_on_boxes(PointsInBoxes::kName, points, boxes, margin, [&](auto backend, const auto& clouds) {
    kernels::boxes::mark_inside(backend, clouds, inside.mutable_data_ptr<bool>());
  });
  return inside;
}

Tensor first_box_host(const Tensor& points, const Tensor& boxes, double margin) {
  check_boxes({FirstBox::kName}, points, boxes, margin);
  Tensor first = new_output({points.sym_size(0), points.sym_size(1)}, points.options().dtype(at::kLong));
  if (!has_elements(first)) return first;
  launch_on_boxes(FirstBox::kName, points, boxes, margin, [&](auto backend, const auto& clouds) {
    kernels::boxes::find_first_box(backend, clouds, first.mutable_data_ptr<int64_t>());
  });
  return first;
}

// The int32 index [B, M, samples] of the pooled points, and their count.
std::tuple<Tensor, Tensor> list_inside(const char* op, const Tensor& points, const Tensor& boxes,
                                       int64_t samples, double margin) {
  const Tensor index = new_output({boxes.size(0), boxes.size(1), samples}, points.options().dtype(at::kInt));
  const Tensor count = new_output({boxes.size(0), boxes.size(1)}, points.options().dtype(at::kLong));
  if (!has_elements(index) || !has_elements(points)) return {index.fill_(-1), count.zero_()};
  launch_on_boxes(op, points, boxes, margin, [&](auto backend, const auto& clouds) {
    kernels::boxes::list_inside(backend, clouds, static_cast<int32_t>(samples),
                                index.mutable_data_ptr<int32_t>(), count.mutable_data_ptr<int64_t>());
  });
  return {index, count};
}

std::tuple<Tensor, Tensor> roipool_host(const Tensor& points, const Tensor& features, const Tensor& boxes,
                                        int64_t samples, double margin) {
  const Check check{RoiPool::kName};
  check_boxes(check, points, boxes, margin);
  check.shape({"features", features}, {{"B", points.sym_size(0)}, {"N", points.sym_size(1)}, "C"});
  check.floating({"features", features});
  check.same_device({"features", features}, {"points", points});
  check.countable({"features", features}, 2, "channels");
  TORCH_CHECK(samples >= 0 && samples <= kMaxSamples, check.op, ": samples must be from 0 to 2^30, got ",
              samples);

  const at::ScalarType type = c10::promoteTypes(points.scalar_type(), features.scalar_type());
  const Tensor pooled = new_output({points.sym_size(0), boxes.sym_size(1), samples, features.sym_size(2) + 3},
                                   points.options().dtype(type));
  if (pooled.is_meta()) {
    return {pooled, new_output({points.sym_size(0), boxes.sym_size(1)}, points.options().dtype(at::kLong))};
  }
  const auto [index, count] = list_inside(check.op, points, boxes, samples, margin);
  if (!has_elements(pooled)) return {pooled, count};
  const Tensor xyz = points.to(type).contiguous();
  const Tensor values = features.to(type).contiguous();
  const kernels::boxes::PoolArgs args{.dtype = kernel_dtype(pooled),
                                      .batch = points.size(0),
                                      .points = points.size(1),
                                      .boxes = boxes.size(1),
                                      .samples = samples,
                                      .channels = features.size(2),
                                      .index = index.const_data_ptr<int32_t>(),
                                      .counts = count.const_data_ptr<int64_t>(),
                                      .xyz = data_or_null(xyz),
                                      .features = data_or_null(values),
                                      .out = pooled.mutable_data_ptr()};
  launch(check.op, points.device(), [&](auto backend) { kernels::boxes::pool_points(backend, args); });
  return {pooled, count};
}

// It lists the points again, so that the forward needs no third result. Both gradients have the type of
// `grad`.
std::tuple<Tensor, Tensor> backward_host(const Tensor& grad, const Tensor& points, const Tensor& boxes,
                                         double margin, int64_t wanted) {
  const Check check{Backward::kName};
  check_boxes(check, points, boxes, margin);
  check.shape({"grad", grad}, {{"B", points.sym_size(0)}, {"M", boxes.sym_size(1)}, "samples", "3 + C"});
  check.floating({"grad", grad});
  check.same_device({"grad", grad}, {"points", points});
  check.countable({"grad", grad}, 2, "samples");
  TORCH_SYM_CHECK(grad.sym_size(3).sym_ge(3), check.op, ": grad must have at least 3 columns, got ",
                  grad.sym_sizes());

  const bool meta = grad.is_meta();
  const Tensor rows = meta ? Tensor() : dense(grad).flatten(1, 2);
  const Tensor index =
      meta ? Tensor() : std::get<0>(list_inside(check.op, points, boxes, grad.size(2), margin));
  const auto gradient = [&](Input input, int64_t first, const c10::SymInt& columns) {
    if (!is_wanted(wanted, input)) return new_gradient({}, /*wanted=*/false, grad);
    if (meta) return new_output({points.sym_size(0), points.sym_size(1), columns}, grad.options());
    return primitives::scatter(check.op, rows.narrow_symint(2, first, columns), index, /*weights=*/{},
                               points.size(1))
        .to(grad.scalar_type());
  };
  return {gradient(kPoints, 0, 3), gradient(kFeatures, 3, grad.sym_size(3) - 3)};
}

struct RoiPoolGradient : Gradient<RoiPoolGradient> {
  static variable_list forward(AutogradContext* context, const Tensor& points, const Tensor& features,
                               const Tensor& boxes, int64_t samples, double margin) {
    auto [pooled, count] = RoiPool::call_below_autograd(points, features, boxes, samples, margin);
    context->save_for_backward({points, boxes});
    context->saved_data["margin"] = margin;
    return {pooled, count};
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    // The features are not kept, and any tensor can stand for them here.
    const int64_t wanted = wanted_gradients(context, {saved[0], saved[0]});
    auto [to_points, to_features] =
        Backward::call(grads[0], saved[0], saved[1], context->saved_data["margin"].toDouble(), wanted);
    return only_wanted({to_points, to_features, Tensor(), Tensor(), Tensor()}, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  PointsInBoxes::define_detached<points_in_boxes_host>(
      library, "(Tensor points, Tensor boxes, float margin=0.) -> Tensor");
  FirstBox::define_detached<first_box_host>(library,
                                            "(Tensor points, Tensor boxes, float margin=0.) -> Tensor");
  RoiPool::define<roipool_host, RoiPoolGradient>(
      library,
      "(Tensor points, Tensor features, Tensor boxes, int samples=512, float margin=0.) "
      "-> (Tensor pooled, Tensor count)");
  Backward::define_without_gradient<backward_host>(
      library, "(Tensor grad, Tensor points, Tensor boxes, float margin, int wanted) -> (Tensor, Tensor)");
}

}  // namespace myop::boxes::pool

namespace myop {

Tensor points_in_boxes(const Tensor& points, const Tensor& boxes, double margin) {
  return boxes::pool::PointsInBoxes::call(points, boxes, margin);
}

Tensor first_box(const Tensor& points, const Tensor& boxes, double margin) {
  return boxes::pool::FirstBox::call(points, boxes, margin);
}

std::tuple<Tensor, Tensor> roipool3d(const Tensor& points, const Tensor& features, const Tensor& boxes,
                                     int64_t samples, double margin) {
  return boxes::pool::RoiPool::call(points, features, boxes, samples, margin);
}

}  // namespace myop
