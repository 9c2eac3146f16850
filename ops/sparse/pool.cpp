#include "kernels/sparse/map.h"
#include "ops/common/indices.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"
#include "ops/primitives/segments.h"

namespace myop::sparse::pool {
namespace {

using Pool = Operator<"myop::sparse_pool", Tensor(const Tensor&, const Tensor&, std::string_view)>;
using Backward = Operator<"myop::_sparse_pool_backward",
                          Tensor(const Tensor&, const Tensor&, const Tensor&, std::string_view)>;
constexpr Check kCheck{Pool::kName};

// Each row of the table is a segment.
primitives::Segments checked_segments(const Tensor& features, const Tensor& neighbors,
                                      std::string_view reduce) {
  kCheck.shape({"features", features}, {"N", "C"});
  kCheck.floating({"features", features});
  kCheck.countable({"features", features}, 0, "rows");
  kCheck.shape({"neighbors", neighbors}, {"M", "taps"});
  kCheck.index({"neighbors", neighbors});
  kCheck.countable({"neighbors", neighbors}, 1, "taps");
  kCheck.same_device({"neighbors", neighbors}, {"features", features});
  primitives::Segments segments{kCheck.op, primitives::reduction_named(kCheck.op, reduce)};
  if (!features.is_meta())
    segments.order =
        check_range(kCheck.op, {"neighbors", neighbors}, features.size(0), kernels::sparse::kPaddingRow);
  return segments;
}

Tensor host(const Tensor& features, const Tensor& neighbors, std::string_view reduce) {
  const primitives::Segments segments = checked_segments(features, neighbors, reduce);
  Tensor out = new_output({neighbors.sym_size(0), features.sym_size(1)}, features.options());
  if (has_elements(out)) primitives::apply_segments(segments, features, out);
  return out;
}

Tensor backward_host(const Tensor& grad, const Tensor& features, const Tensor& neighbors,
                     std::string_view reduce) {
  const primitives::Segments segments = checked_segments(features, neighbors, reduce);
  kCheck.shape({"grad", grad}, {{"M", neighbors.sym_size(0)}, {"C", features.sym_size(1)}});
  kCheck.same_dtype({"grad", grad}, {"features", features});
  kCheck.same_device({"grad", grad}, {"features", features});
  if (!has_elements(features)) return new_output(features.sym_sizes(), features.options());
  return primitives::segments_gradient(segments, features, grad);
}

struct PoolGradient : Gradient<PoolGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& features, const Tensor& neighbors,
                        std::string_view reduce) {
    context->save_for_backward({features, neighbors});
    context->saved_data["reduce"] = std::string(reduce);
    return Pool::call_below_autograd(features, neighbors, reduce);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    const variable_list saved = context->get_saved_variables();
    return {Backward::call(grad[0], saved[0], saved[1], context->saved_data["reduce"].toStringRef()), {}, {}};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Pool::define<host, PoolGradient>(library, "(Tensor features, Tensor neighbors, str reduce) -> Tensor");
  Backward::define_without_gradient<backward_host>(
      library, "(Tensor grad, Tensor features, Tensor neighbors, str reduce) -> Tensor");
}

}  // namespace myop::sparse::pool

namespace myop {

Tensor sparse_pool(const Tensor& features, const Tensor& neighbors, std::string_view reduce) {
  return sparse::pool::Pool::call(features, neighbors, reduce);
}

}  // namespace myop
