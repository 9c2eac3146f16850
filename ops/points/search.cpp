// knn and ball_query.
#include <limits>

#include "ops/common/workspace.h"
#include "ops/myop.h"
#include "ops/points/clouds.h"
#include "ops/points/scatter.h"

namespace myop {
namespace {

using Knn = Operator<"myop::knn", Two(In, In, int64_t, Maybe)>;
using KnnBackward = Operator<"myop::_knn_backward", Two(In, In, In, In, int64_t)>;
using BallQuery = Operator<"myop::ball_query", Tensor(In, In, double, int64_t, Maybe)>;

enum Input { kPoints, kQueries };

Tensor new_index(const char* op, In points, In queries, int64_t k) {
  points::check_beside_points({op}, {"queries", queries}, points, "M", 3);
  TORCH_CHECK(k >= 0, op, ": k must not be negative, got ", k);
  return new_output({points.sym_size(0), queries.sym_size(1), k}, points.options().dtype(at::kLong));
}

template <class Real>
kernels::SearchArgs<Real> search_args(Reals<Real>& reals, const points::CloudArguments& clouds, In queries,
                                      In index) {
  return {clouds.view(reals), index.size(1), index.size(2), reals.read(queries),
          index.mutable_data_ptr<int64_t>()};
}

Two knn_host(In points, In queries, int64_t k, Maybe lengths) {
  const char* op = Knn::kName;
  points::CloudArguments clouds(op, points, lengths);
  const Tensor index = new_index(op, points, queries, k);
  const Tensor dist2 = new_output(index.sym_sizes(), points.options().dtype(working_type(points, queries)));
  if (!clouds.prepare_launch(index)) {
    if (has_elements(dist2)) dist2.fill_(std::numeric_limits<double>::infinity());
    return {dist2, index};
  }
  with_reals(dist2.scalar_type(), [&](auto& reals) {
    const auto args = search_args(reals, clouds, queries, index);
    TensorWorkspace workspace(points.device());
    launch(op, points.device(),
           [&](auto backend) { kernels::nearest_points(backend, args, reals.write(dist2), workspace); });
  });
  return {dist2, index};
}

Two knn_backward_host(In grad, In points, In queries, In index, int64_t wanted) {
  const Check check{KnnBackward::kName};
  points::check_points(check, points);
  points::check_beside_points(check, {"queries", queries}, points, "M", 3);
  check.shape({"index", index}, {{"B", points.sym_size(0)}, {"M", queries.sym_size(1)}, "k"});
  check.index({"index", index});
  check.same_device({"index", index}, {"points", points});
  check.shape({"grad", grad}, {{"B", index.sym_size(0)}, {"M", index.sym_size(1)}, {"k", index.sym_size(2)}});
  check.floating({"grad", grad});
  check.same_device({"grad", grad}, {"points", points});
  if (points.is_meta()) {
    return {new_gradient(points, is_wanted(wanted, kPoints), points),
            new_gradient(queries, is_wanted(wanted, kQueries), queries)};
  }

  const IndexArray neighbours = IndexArray(check.op, {"index", index}).check_range(points.size(1), -1);
  const auto working = points.options().dtype(working_type(points, queries));
  const int64_t pairs = index.size(1) * index.size(2);
  const Tensor to_queries = new_output(queries.sym_sizes(), working);
  const Tensor terms =
      is_wanted(wanted, kPoints) ? new_output({points.size(0), pairs, 3}, working) : Tensor();
  if (has_elements(to_queries)) {
    with_reals(to_queries.scalar_type(), [&]<class Real>(Reals<Real>& reals) {
      const kernels::KnnBackwardArgs<Real> args{.size = points.size(1),
                                                .queries = index.size(1),
                                                .k = index.size(2),
                                                .batch = index.size(0),
                                                .points = reals.read(points),
                                                .xyz = reals.read(queries),
                                                .index = neighbours.view(),
                                                .grad = reals.read(grad),
                                                .to_queries = reals.write(to_queries),
                                                .to_neighbours = reals.write(terms)};
      launch(check.op, points.device(), [&](auto backend) { kernels::knn_backward(backend, args); });
    });
  }
  const Tensor to_points = terms.defined()
                               ? points::scatter(check.op, terms, neighbours, /*weights=*/{}, points.size(1))
                               : Tensor();
  return {finished_gradient(to_points, is_wanted(wanted, kPoints), points),
          finished_gradient(to_queries, is_wanted(wanted, kQueries), queries)};
}

struct KnnGradient : Gradient<KnnGradient> {
  static variable_list forward(AutogradContext* context, In points, In queries, int64_t k, Maybe lengths) {
    auto [dist2, index] = Knn::call_below_autograd(points, queries, k, lengths);
    context->save_for_backward({points, queries, index});
    return {dist2, index};
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, {saved[kPoints], saved[kQueries]});
    auto [to_points, to_queries] =
        KnnBackward::call(grads[0], saved[kPoints], saved[kQueries], saved[2], wanted);
    return only_wanted({to_points, to_queries, Tensor(), Tensor()}, wanted);
  }
};

Tensor ball_query_host(In points, In queries, double radius, int64_t k, Maybe lengths) {
  const char* op = BallQuery::kName;
  points::CloudArguments clouds(op, points, lengths);
  TORCH_CHECK(radius >= 0, op, ": radius must be at least 0, got ", radius);
  Tensor index = new_index(op, points, queries, k);
  if (!clouds.prepare_launch(index)) return index;
  with_reals(working_type(points, queries), [&]<class Real>(Reals<Real>& reals) {
    const auto args = search_args(reals, clouds, queries, index);
    const Real radius2 = saturated<Real>(radius) * saturated<Real>(radius);
    TensorWorkspace workspace(points.device());
    launch(op, points.device(),
           [&](auto backend) { kernels::points_in_balls(backend, args, radius2, workspace); });
  });
  return index;
}

}  // namespace

Two knn(In points, In queries, int64_t k, Maybe lengths) {
  return Knn::call(points, queries, k, lengths);
}

Tensor ball_query(In points, In queries, double radius, int64_t k, Maybe lengths) {
  return BallQuery::call(points, queries, radius, k, lengths);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Knn::define<knn_host, KnnGradient>(
      library,
      "(Tensor points, Tensor queries, int k, Tensor? lengths=None) -> (Tensor dist2, Tensor index)");
  KnnBackward::define_without_gradient<knn_backward_host>(
      library, "(Tensor grad, Tensor points, Tensor queries, Tensor index, int wanted) -> (Tensor, Tensor)");
  BallQuery::define_detached<ball_query_host>(
      library, "(Tensor points, Tensor queries, float radius, int k, Tensor? lengths=None) -> Tensor");
}

}  // namespace myop
