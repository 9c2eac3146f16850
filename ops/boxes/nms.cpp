// nms, nms_bev and nms3d.
#include "kernels/boxes/suppress.h"
#include "ops/common/indices.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::boxes::suppression {
namespace {

using kernels::boxes::BoxKind;
using Signature = Tensor(const Tensor&, const Tensor&, double, const OptionalTensor&);

using Nms = Operator<"myop::nms", Signature>;
using NmsBev = Operator<"myop::nms_bev", Signature>;
using Nms3d = Operator<"myop::nms3d", Signature>;

Tensor suppress(const Check& check, BoxKind kind, const Tensor& boxes, const Tensor& scores, double threshold,
                const Tensor& labels) {
  check.shape({"boxes", boxes}, {"N", kind == BoxKind::kRectangle ? 4 : 7});
  check.floating({"boxes", boxes});
  check.countable({"boxes", boxes}, 0, "rows");
  const int64_t count = boxes.size(0);
  check.shape({"scores", scores}, {{"N", count}});
  check.floating({"scores", scores});
  check.same_device({"scores", scores}, {"boxes", boxes});
  if (labels.defined()) {
    check.shape({"labels", labels}, {{"N", count}});
    check.index({"labels", labels});
    check.same_device({"labels", labels}, {"boxes", boxes});
  }
  TORCH_CHECK(threshold >= 0 && threshold <= 1, check.op, ": iou_threshold must be from 0 to 1, got ",
              threshold);

  const Tensor kept = new_output({count + 1}, boxes.options().dtype(at::kLong));
  if (count == 0) return kept.resize_({0});
  const Tensor ranks = scores.to(working_type(scores)).contiguous();
  dispatch_real(working_type(boxes), [&]<class Real>() {
    Pointers pointers;
    const kernels::boxes::SuppressArgs<Real> args{
        .kind = kind,
        .count = static_cast<int32_t>(count),
        .boxes = pointers.as<Real>(boxes),
        .scores = {ranks.const_data_ptr(), ranks.scalar_type() == at::kDouble},
        .labels = pointers.indices(labels),
        .threshold = static_cast<Real>(threshold),
        .kept = kept.mutable_data_ptr<int64_t>()};
    launch(check.op, boxes.device(), [&](auto backend) { kernels::boxes::suppress(backend, args); });
  });
  return kept.resize_({kept.select(0, count).item<int64_t>()});  // the only synchronisation
}

template <class Op, BoxKind kKind>
Tensor host(const Tensor& boxes, const Tensor& scores, double iou_threshold, const OptionalTensor& labels) {
  return suppress({Op::kName}, kKind, boxes, scores, iou_threshold, or_undefined(labels));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  const char* schema = "(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None) -> Tensor";
  Nms::define_detached<host<Nms, BoxKind::kRectangle>>(library, schema, Sizes::kFromData);
  NmsBev::define_detached<host<NmsBev, BoxKind::kBev>>(library, schema, Sizes::kFromData);
  Nms3d::define_detached<host<Nms3d, BoxKind::kCuboid>>(library, schema, Sizes::kFromData);
}

}  // namespace myop::boxes::suppression

namespace myop {

Tensor nms(const Tensor& boxes, const Tensor& scores, double iou_threshold, const OptionalTensor& labels) {
  return boxes::suppression::Nms::call(boxes, scores, iou_threshold, labels);
}

Tensor nms_bev(const Tensor& boxes, const Tensor& scores, double iou_threshold,
               const OptionalTensor& labels) {
  return boxes::suppression::NmsBev::call(boxes, scores, iou_threshold, labels);
}

Tensor nms3d(const Tensor& boxes, const Tensor& scores, double iou_threshold, const OptionalTensor& labels) {
  return boxes::suppression::Nms3d::call(boxes, scores, iou_threshold, labels);
}

}  // namespace myop
