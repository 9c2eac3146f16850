#include "ops/sparse/geometry.h"

#include <numeric>

namespace myop::sparse {
namespace {

using kernels::sparse::Coordinates;
using kernels::sparse::Grid;
using kernels::sparse::kAxes;

// The sum of three such numbers, and so any coordinate on the way, fits an int32.
constexpr int64_t kMaxSize = int64_t{1} << 29;

// The axes before the first, and all if none is given, get `neutral`.
Coordinates per_axis(const Check& check, const char* name, at::OptionalIntArrayRef given, int dims,
                     int32_t neutral, bool may_be_negative = false) {
  const int64_t minimum = may_be_negative ? -kMaxSize : neutral;
  Coordinates result{neutral, neutral, neutral, neutral};
  if (!given.has_value()) return result;
  const at::IntArrayRef values = *given;
  const auto in_range = [=](int64_t value) { return value >= minimum && value <= kMaxSize; };
  TORCH_CHECK((values.size() == 1 || std::ssize(values) == dims) &&
                  std::all_of(values.begin(), values.end(), in_range),
              check.op, ": ", name, " must be one number from ", minimum, " to 2^29, or one for each of ",
              dims, " axes, got ", values);
  for (int axis = 0; axis < dims; ++axis)
    result[kAxes - dims + axis] = static_cast<int32_t>(values[values.size() == 1 ? 0 : axis]);
  return result;
}

Grid grid_of(const Check& check, const char* name, at::IntArrayRef shape, int64_t batch_size) {
  const auto dims = static_cast<int>(shape.size());
  auto cells = static_cast<double>(std::max<int64_t>(batch_size, 1));
  for (const int64_t size : shape)
    cells *= size >= 1 && size <= kMaxSize ? static_cast<double>(size) : 0x1p63;
  TORCH_CHECK(cells < 0x1p63, check.op, ": ", name,
              " must be from 1 to 2^29 on each axis, with fewer than 2^63 sites in the batch, got ", shape);
  return {dims, static_cast<int32_t>(batch_size), per_axis(check, name, shape, dims, 1)};
}

}  // namespace

int checked_dims(const Check& check, const at::Tensor& indices, c10::SymIntArrayRef shape) {
  TORCH_CHECK(!shape.empty() && shape.size() <= kAxes, check.op, ": shape must have one to four axes, got ",
              shape);
  const auto dims = static_cast<int>(shape.size());
  check.shape({"indices", indices}, {"N", 1 + dims});
  check.index({"indices", indices});
  check.countable({"indices", indices}, 0, "rows");
  return dims;
}

Geometry checked_geometry(const Check& check, int dims, const WindowArguments& arguments) {
  kernels::sparse::Window window{.size = per_axis(check, "kernel_size", arguments.kernel_size, dims, 1),
                                 .stride = per_axis(check, "stride", arguments.stride, dims, 1),
                                 .padding = per_axis(check, "padding", arguments.padding, dims, 0),
                                 .dilation = per_axis(check, "dilation", arguments.dilation, dims, 1),
                                 .transposed = arguments.transposed};
  const Coordinates output_padding =
      per_axis(check, "output_padding", arguments.output_padding, dims, 0, arguments.transposed);
  int64_t taps = 1;
  for (int axis = 0; axis < kAxes; ++axis) {
    taps *= window.size[axis];
    TORCH_CHECK(taps <= kMaxTaps && int64_t{window.size[axis] - 1} * window.dilation[axis] <= kMaxSize,
                check.op,
                ": kernel_size must have at most 2^20 taps, and span at most 2^29 with its dilation, got ",
                arguments.kernel_size);
    TORCH_CHECK(window.transposed || output_padding[axis] == 0, check.op,
                ": output_padding must be 0 unless transposed, got ", output_padding[axis]);
    const int32_t common = std::gcd(window.stride[axis], window.dilation[axis]);
    window.period[axis] = window.transposed ? 1 : window.stride[axis] / common;
    window.step[axis] = window.transposed ? window.dilation[axis] : -window.dilation[axis] / common;
  }
  return {window, output_padding};
}

Grid checked_grid(const Check& check, c10::SymIntArrayRef shape, const c10::SymInt& batch_size) {
  TORCH_CHECK(batch_size >= 0 && batch_size <= kMaxSize, check.op,
              ": batch_size must be from 0 to 2^29, got ", batch_size);
  c10::SmallVector<int64_t, kAxes> sizes;
  for (const c10::SymInt& size : shape) sizes.push_back(size.expect_int());
  return grid_of(check, "shape", sizes, batch_size.expect_int());
}

Grid output_grid(const Check& check, const Grid& input, const Geometry& geometry) {
  const kernels::sparse::Window& window = geometry.window;
  c10::SmallVector<int64_t, kAxes> shape;
  for (int axis = kAxes - input.dims; axis < kAxes; ++axis) {
    const int64_t size = input.shape[axis];
    const int64_t loss =
        int64_t{window.size[axis] - 1} * window.dilation[axis] - 2 * int64_t{window.padding[axis]};
    if (window.transposed) {
      shape.push_back((size - 1) * window.stride[axis] + loss + geometry.output_padding[axis] + 1);
    } else {
      shape.push_back(size > loss ? (size - loss - 1) / window.stride[axis] + 1 : 0);
    }
  }
  return grid_of(check, "the result's shape", shape, input.batch_size);
}

void check_sites(const Check& check, const kernels::sparse::Sites& sites, const at::Tensor& indices) {
  const Grid& grid = sites.grid;
  for (int64_t row = 0; row < sites.count; ++row) {
    if (sites[row].batch != kernels::sparse::Site::kOffGrid) continue;
    const at::Tensor site = indices[row].to(at::kLong).contiguous();
    TORCH_CHECK_INDEX(false, check.op, ": indices must lie within batch_size and shape, which are ",
                      grid.batch_size, " and ", at::ArrayRef(grid.shape).slice(kAxes - grid.dims), ", got ",
                      at::IntArrayRef(site.const_data_ptr<int64_t>(), site.numel()), " in row ", row);
  }
}

}  // namespace myop::sparse
