#include "kernels/points/voxel_query.h"

#include "ops/myop.h"
#include "ops/points/clouds.h"

namespace myop::points::voxel_search {
namespace {

using VoxelQuery = Operator<"myop::voxel_query", Tensor(const Tensor&, const Tensor&, const Tensor&,
                                                        const Tensor&, at::IntArrayRef, double, int64_t)>;

Tensor host(const Tensor& points, const Tensor& table, const Tensor& queries, const Tensor& query_cells,
            at::IntArrayRef reach, double radius, int64_t k) {
  const Check check{VoxelQuery::kName};
  check.shape({"points", points}, {"N", 3});
  check_clouds(check, {"points", points});
  check_beside(check, {"queries", queries}, {"points", points});
  check.shape({"table", table}, {"B", "Z", "Y", "X"});
  check.shape({"query_cells", query_cells}, {{"M", queries.sym_size(0)}, 4});
  for (const Argument& cells : {Argument{"table", table}, Argument{"query_cells", query_cells}}) {
    check.index(cells);
    check.same_device(cells, {"points", points});
  }
  for (int axis = 1; axis < 4; ++axis) check.countable({"table", table}, axis, "cells on an axis");
  TORCH_CHECK(reach.size() == 3 && std::ranges::min(reach) >= 0, check.op,
              ": reach must be three numbers that are not negative, got ", reach);
  TORCH_CHECK(radius >= 0, check.op, ": radius must be at least 0, got ", radius);
  TORCH_CHECK(k >= 0, check.op, ": k must not be negative, got ", k);

  Tensor index = new_output({queries.sym_size(0), k}, points.options().dtype(at::kLong));
  if (!has_elements(index)) return index;
  dispatch_real(working_type(points, queries), [&]<class Real>() {
    Pointers pointers;
    kernels::points::VoxelQueryArgs<Real> args{
        .points = points.size(0),
        .queries = queries.size(0),
        .batch = table.size(0),
        .k = k,
        .radius2 = saturated<Real>(saturated<Real>(radius) * saturated<Real>(radius)),
        .xyz = pointers.as<Real>(points),
        .table = pointers.indices(table),
        .centres = pointers.as<Real>(queries),
        .cells = pointers.indices(query_cells),
        .index = index.mutable_data_ptr<int64_t>()};
    for (int axis = 0; axis < 3; ++axis) {
      args.grid[axis] = static_cast<int32_t>(table.size(1 + axis));
      args.reach[axis] = std::min(reach[axis], kernels::points::VoxelQueryArgs<Real>::kMaxReach);
    }
    const char* fault = nullptr;
    launch(check.op, points.device(),
           [&](auto backend) { fault = kernels::points::voxel_query(backend, args); });
    TORCH_CHECK_INDEX(fault == nullptr, fault);
  });
  return index;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  VoxelQuery::define_detached<host>(
      library,
      "(Tensor points, Tensor table, Tensor queries, Tensor query_cells, int[3] reach, float radius, int k) "
      "-> Tensor");
}

}  // namespace myop::points::voxel_search

namespace myop {

Tensor voxel_query(const Tensor& points, const Tensor& table, const Tensor& queries,
                   const Tensor& query_cells, at::IntArrayRef reach, double radius, int64_t k) {
  return points::voxel_search::VoxelQuery::call(points, table, queries, query_cells, reach, radius, k);
}

}  // namespace myop
