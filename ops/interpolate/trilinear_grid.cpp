#include "ops/interpolate/sample.h"
#include "ops/myop.h"

namespace myop::interpolate::dense_grid {
namespace {

using TrilinearGrid =
    Operator<"myop::trilinear_grid", Tensor(const Tensor&, const Tensor&, std::string_view, bool)>;

Mode grid_mode(std::string_view padding, bool align_corners) {
  TORCH_CHECK(padding == "zeros" || padding == "border", TrilinearGrid::kName,
              R"(: padding must be "zeros" or "border", got ")", padding, "\"");
  return {.on_grid = true, .border = padding == "border", .align_corners = align_corners};
}

Tensor host(const Tensor& grid, const Tensor& points, std::string_view padding, bool align_corners) {
  return sample(TrilinearGrid::kName, grid, points, std::nullopt, grid_mode(padding, align_corners));
}

Tensor decomposition(const Tensor& grid, const Tensor& points, std::string_view padding, bool align_corners) {
  return sample_decomposition(TrilinearGrid::kName, grid, points, grid_mode(padding, align_corners));
}

struct TrilinearGridGradient : Gradient<TrilinearGridGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& grid, const Tensor& points,
                        std::string_view padding, bool align_corners) {
    Tensor out = TrilinearGrid::call_below_autograd(grid, points, padding, align_corners);
    save_sample(context, grid, points, std::nullopt, grid_mode(padding, align_corners));
    return out;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return sample_backward(context, grads[0]);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  TrilinearGrid::define<host, TrilinearGridGradient, decomposition>(
      library, R"((Tensor grid, Tensor points, str padding="zeros", bool align_corners=True) -> Tensor)");
}

}  // namespace myop::interpolate::dense_grid

namespace myop {

Tensor trilinear_grid(const Tensor& grid, const Tensor& points, std::string_view padding,
                      bool align_corners) {
  return interpolate::dense_grid::TrilinearGrid::call(grid, points, padding, align_corners);
}

}  // namespace myop
