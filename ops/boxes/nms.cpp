// nms, nms_bev and nms3d.
#include "kernels/boxes/suppress.h"
#include "ops/common/indices.h"
#include "ops/common/reals.h"
#include "ops/common/workspace.h"
#include "ops/myop.h"

namespace myop {
namespace {

using kernels::BoxKind;
using Signature = Tensor(In, In, double, Maybe);

using Nms = Operator<"myop::nms", Signature>;
using NmsBev = Operator<"myop::nms_bev", Signature>;
using Nms3d = Operator<"myop::nms3d", Signature>;

Tensor suppress(const Check& check, BoxKind kind, In boxes, In scores, double threshold, In labels) {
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
  const IndexArray classes(check.op, {"labels", labels});
  with_reals(working_type(boxes), [&]<class Real>(Reals<Real>& reals) {
    const kernels::SuppressArgs<Real> args{
        .kind = kind,
        .count = static_cast<int32_t>(count),
        .boxes = reals.read(boxes),
        .scores = {ranks.const_data_ptr(), ranks.scalar_type() == at::kDouble},
        .labels = classes.view(),
        .threshold = static_cast<Real>(threshold),
        .kept = kept.mutable_data_ptr<int64_t>()};
    TensorWorkspace workspace(boxes.device());
    launch(check.op, boxes.device(), [&](auto backend) { kernels::suppress(backend, args, workspace); });
  });
  return kept.resize_({kept.select(0, count).item<int64_t>()});  // the only synchronisation
}

template <class Op, BoxKind kKind>
Tensor host(In boxes, In scores, double iou_threshold, Maybe labels) {
  return suppress({Op::kName}, kKind, boxes, scores, iou_threshold, or_undefined(labels));
}

}  // namespace

Tensor nms(In boxes, In scores, double iou_threshold, Maybe labels) {
  return Nms::call(boxes, scores, iou_threshold, labels);
}

Tensor nms_bev(In boxes, In scores, double iou_threshold, Maybe labels) {
  return NmsBev::call(boxes, scores, iou_threshold, labels);
}

Tensor nms3d(In boxes, In scores, double iou_threshold, Maybe labels) {
  return Nms3d::call(boxes, scores, iou_threshold, labels);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  const char* schema = "(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None) -> Tensor";
  Nms::define_detached<host<Nms, BoxKind::kRectangle>>(library, schema, Sizes::kFromData);
  NmsBev::define_detached<host<NmsBev, BoxKind::kFromAbove>>(library, schema, Sizes::kFromData);
  Nms3d::define_detached<host<Nms3d, BoxKind::kCuboid>>(library, schema, Sizes::kFromData);
}

}  // namespace myop
