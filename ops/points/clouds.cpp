#include "ops/points/clouds.h"

namespace myop::points {

void check_clouds(const Check& check, Argument points) {
  const bool flat = is_flat(points.tensor);
  flat ? check.shape(points, {"N", 3}) : check.shape(points, {"B", "N", 3});
  check.floating(points);
  check.countable(points, flat ? 0 : 1, flat ? "points" : "points in a cloud");
}

void check_beside(const Check& check, Argument queries, Argument points) {
  is_flat(points.tensor) ? check.shape(queries, {"M", 3})
                         : check.shape(queries, {{"B", points.tensor.sym_size(0)}, "M", 3});
  check.floating(queries);
  check.same_device(queries, points);
}

void check_offsets_pair(const Check& check, Argument offsets, Argument second, Argument points) {
  TORCH_CHECK(offsets.tensor.defined() == second.tensor.defined(), check.op, ": ", offsets.name, " and ",
              second.name, " must be given together");
  if (!offsets.tensor.defined()) return;
  TORCH_CHECK(is_flat(points.tensor), check.op, ": with offsets, ", points.name, " must be [N, 3], got ",
              points.tensor.sym_sizes());
  check_offsets_shape(check, offsets);
  check.same_device(offsets, points);
  check.shape(second, {{"B + 1", offsets.tensor.sym_size(0)}});
  check.index(second);
  check.same_device(second, points);
}

CloudArguments::CloudArguments(const char* op, const Tensor& points, const OptionalTensor& lengths,
                               const OptionalTensor& offsets, const char* row_offsets_name,
                               const OptionalTensor& row_offsets)
    : op_(op),
      points_(points),
      lengths_(or_undefined(lengths)),
      offsets_(or_undefined(offsets)),
      row_offsets_name_(row_offsets_name),
      row_offsets_(or_undefined(row_offsets)) {
  const Check check{op};
  check_clouds(check, {"points", points});
  check_offsets_pair(check, {"offsets", offsets_}, {row_offsets_name, row_offsets_}, {"points", points});
  if (!lengths_.defined()) return;
  TORCH_CHECK(!is_flat(points), op, ": with lengths, points must be [B, N, 3], got ", points.sym_sizes());
  check.shape({"lengths", lengths_}, {{"B", points.sym_size(0)}});
  check.index({"lengths", lengths_});
  check.same_device({"lengths", lengths_}, {"points", points});
}

bool CloudArguments::prepare_launch(const Tensor& index) {
  if (points_.is_meta()) return false;
  check_range(op_, {"lengths", lengths_}, points_.size(-2) + 1);
  if (offsets_.defined()) {
    const bool same = row_offsets_.is_same(offsets_) && index.size(0) == points_.size(0);
    offsets_ = check_offsets(op_, {"offsets", offsets_}, points_.size(0));
    row_offsets_ = same ? offsets_ : check_offsets(op_, {row_offsets_name_, row_offsets_}, index.size(0));
  }
  if (has_elements(points_) && has_elements(index)) return true;
  index.fill_(-1);
  return false;
}

kernels::points::Ranges CloudArguments::ranges(Pointers& pointers, const Tensor& rows,
                                               const Tensor& offsets) const {
  if (!is_flat(points_)) return {rows.size(0), rows.size(0) * rows.size(1), rows.size(1), {}};
  return {offsets.defined() ? offsets.size(0) - 1 : 1, rows.size(0), rows.size(0), pointers.indices(offsets)};
}

}  // namespace myop::points
