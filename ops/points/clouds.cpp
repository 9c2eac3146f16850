#include "ops/points/clouds.h"

namespace myop::points {

CloudArguments::CloudArguments(const char* op, const Tensor& points, const OptionalTensor& lengths)
    : op_(op), points_(points), lengths_(or_undefined(lengths)) {
  const Check check{op};
  check.clouds(points);
  if (!lengths_.defined()) return;
  check.shape({"lengths", lengths_}, {{"B", points.sym_size(0)}});
  check.index({"lengths", lengths_});
  check.same_device({"lengths", lengths_}, {"points", points});
}

bool CloudArguments::prepare_launch(const Tensor& index) const {
  if (points_.is_meta()) return false;
  check_range(op_, {"lengths", lengths_}, points_.size(1) + 1);
  if (has_elements(points_) && has_elements(index)) return true;
  index.fill_(-1);
  return false;
}

}  // namespace myop::points
