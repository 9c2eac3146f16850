#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/myop.h"
#include "ops/points/clouds.h"

namespace myop::points::chamfer {
namespace {

using Chamfer = Operator<"myop::chamfer_distance",
                         Tensor(const Tensor&, const Tensor&, const OptionalTensor&, const OptionalTensor&)>;

// For each cloud, the mean squared distance from its queries to their nearest points.
Tensor one_way(const Tensor& queries, const Tensor& points, const OptionalTensor& query_offsets,
               const OptionalTensor& offsets) {
  const Tensor dist2 = std::get<0>(knn(points, queries, 1, {}, offsets, query_offsets));
  if (offsets.has_value()) {
    return segment_reduce(dist2, *query_offsets, "mean").squeeze(1).masked_fill(offsets->diff().eq(0), 0);
  }
  const Tensor rows = is_flat(points) ? dist2.t() : dist2.squeeze(2);
  const bool is_empty = TORCH_GUARD_OR_FALSE(points.sym_size(-2).sym_eq(0)) ||
                        TORCH_GUARD_OR_FALSE(queries.sym_size(-2).sym_eq(0));
  return is_empty ? rows.narrow(1, 0, 0).sum(1) : rows.mean(1);
}

Tensor body(const Tensor& a, const Tensor& b, const OptionalTensor& a_offsets,
            const OptionalTensor& b_offsets) {
  const Check check{Chamfer::kName};
  const Tensor a_starts = or_undefined(a_offsets);
  const Tensor b_starts = or_undefined(b_offsets);
  check_clouds(check, {"a", a});
  check_beside(check, {"b", b}, {"a", a});
  check_clouds(check, {"b", b});
  check_offsets_pair(check, {"a_offsets", a_starts}, {"b_offsets", b_starts}, {"a", a});
  // knn would find these faults too, but under its own names.
  if (a_starts.defined() && !at::areAnyTensorSubclassLike({a, b, a_starts, b_starts})) {
    check_offsets(check.op, {"a_offsets", a_starts}, a.size(0));
    check_offsets(check.op, {"b_offsets", b_starts}, b.size(0));
  }
  // Widened once, so that the two gradients to a cloud are summed before they are rounded.
  const at::ScalarType type = working_type(a, b);
  const Tensor first = a.to(type);
  const Tensor second = b.to(type);
  return one_way(first, second, if_defined(a_starts), if_defined(b_starts))
      .add(one_way(second, first, if_defined(b_starts), if_defined(a_starts)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Chamfer::define_composite<body>(
      library, "(Tensor a, Tensor b, Tensor? a_offsets=None, Tensor? b_offsets=None) -> Tensor");
}

}  // namespace myop::points::chamfer

namespace myop {

Tensor chamfer_distance(const Tensor& a, const Tensor& b, const OptionalTensor& a_offsets,
                        const OptionalTensor& b_offsets) {
  return points::chamfer::Chamfer::call(a, b, a_offsets, b_offsets);
}

}  // namespace myop
