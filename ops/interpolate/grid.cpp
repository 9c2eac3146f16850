// trilinear_grid and bilinear_grid.
#include "ops/interpolate/sample.h"
#include "ops/myop.h"

namespace myop::interpolate::dense_grid {
namespace {

template <OperatorName kName, int kDims>
struct GridOperator : Gradient<GridOperator<kName, kDims>> {
  using Op = Operator<kName, Tensor(const Tensor&, const Tensor&, std::string_view, bool)>;

  static Mode mode(std::string_view padding, bool align_corners) {
    TORCH_CHECK(padding == "zeros" || padding == "border", Op::kName,
                R"(: padding must be "zeros" or "border", got ")", padding, "\"");
    return {.grid_dims = kDims, .border = padding == "border", .align_corners = align_corners};
  }
  static Tensor host(const Tensor& grid, const Tensor& points, std::string_view padding, bool align_corners) {
    return sample(Op::kName, grid, points, std::nullopt, mode(padding, align_corners));
  }
  static Tensor decomposition(const Tensor& grid, const Tensor& points, std::string_view padding,
                              bool align_corners) {
    return sample_decomposition(Op::kName, grid, points, mode(padding, align_corners));
  }
  static Tensor forward(AutogradContext* context, const Tensor& grid, const Tensor& points,
                        std::string_view padding, bool align_corners) {
    Tensor out = Op::call_below_autograd(grid, points, padding, align_corners);
    save_sample(context, grid, points, std::nullopt, mode(padding, align_corners));
    return out;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return sample_backward(context, grads[0]);
  }
  static void define(torch::Library& library) {
    Op::template define<host, GridOperator, decomposition>(
        library, R"((Tensor grid, Tensor points, str padding="zeros", bool align_corners=True) -> Tensor)");
  }
};

using TrilinearGrid = GridOperator<"myop::trilinear_grid", 3>;
using BilinearGrid = GridOperator<"myop::bilinear_grid", 2>;

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  TrilinearGrid::define(library);
  BilinearGrid::define(library);
}

}  // namespace myop::interpolate::dense_grid

namespace myop {

Tensor trilinear_grid(const Tensor& grid, const Tensor& points, std::string_view padding,
                      bool align_corners) {
  return interpolate::dense_grid::TrilinearGrid::Op::call(grid, points, padding, align_corners);
}

Tensor bilinear_grid(const Tensor& grid, const Tensor& points, std::string_view padding, bool align_corners) {
  return interpolate::dense_grid::BilinearGrid::Op::call(grid, points, padding, align_corners);
}

}  // namespace myop
