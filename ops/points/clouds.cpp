#include "ops/points/clouds.h"

namespace myop::points {

void check_points(const Check& check, const Tensor& points) {
  check.shape({"points", points}, {"B", "N", 3});
  check.floating({"points", points});
  check.countable({"points", points}, 1, "points in a cloud");
}

void check_beside_points(const Check& check, Argument argument, const Tensor& points, const char* count,
                         Extent width) {
  check.shape(argument, {{"B", points.sym_size(0)}, count, std::move(width)});
  check.floating(argument);
  check.same_device(argument, {"points", points});
}

CloudArguments::CloudArguments(const char* op, const Tensor& points, const OptionalTensor& lengths)
    : op_(op), points_(points), lengths_(or_undefined(lengths)) {
  const Check check{op};
  check_points(check, points);
  if (!lengths_.defined()) return;
  check.shape({"lengths", lengths_}, {{"B", points.sym_size(0)}});
  check.index({"lengths", lengths_});
  check.same_device({"lengths", lengths_}, {"points", points});
}

bool CloudArguments::prepare_launch(const Tensor& index) {
  if (points_.is_meta()) return false;
  checked_lengths_.emplace(op_, Argument{"lengths", lengths_}).check_range(points_.size(1) + 1);
  if (has_elements(points_) && has_elements(index)) return true;
  index.fill_(-1);
  return false;
}

}  // namespace myop::points
