#include "ops/depth/geometry.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace myop::depth {
namespace {

using kernels::ceil_div;
using kernels::depth::Axis;
using kernels::depth::kMostCoordinate;
using kernels::depth::Range;

bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

Axis make_axis(int64_t size, const Options& options, int axis) {
  const int64_t stride = options.stride.at(axis);
  const int64_t kernel = options.kernel.at(axis).expect_int();
  const int64_t dilation = kernel == 1 ? 1 : options.dilation.at(axis);
  const int64_t padding = options.padding.at(axis);
  const int64_t common = std::gcd(stride, dilation);
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  return {.size = narrow(size),
          .windows = narrow((size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1),
          .kernel = narrow(kernel),
          .stride = narrow(stride),
          .padding = narrow(padding),
          .dilation = narrow(dilation),
          .clipped = options.pooling,
          .tap_step = narrow(stride / common),
          .window_step = narrow(dilation / common)};
}

// The size of the fewest equal pieces of at most `most`.
int64_t even_share(int64_t count, int64_t most) {
  return ceil_div(count, ceil_div(count, std::clamp<int64_t>(most, 1, count)));
}

Range piece_of(Range range, int64_t first, int64_t size) {
  return {static_cast<int>(range.first + first * range.step),
          static_cast<int>(std::min(size, range.count - first)), range.step};
}

}  // namespace

Pair checked_pair(const Check& check, const char* name, at::IntArrayRef values, int64_t least) {
  TORCH_CHECK(values.size() == 1 || values.size() == 2, check.op, ": ", name,
              " must be one number or two, got ", values);
  for (const int64_t value : values) {
    TORCH_CHECK(value >= least && value < kMostCoordinate, check.op, ": ", name, " must be at least ", least,
                " and below 2^30, got ", values);
  }
  return {values.front(), values.back()};
}

std::array<c10::SymInt, 4> checked_result_sizes(const Check& check, const Tensor& input, const Tensor& depth,
                                                const Options& options, const c10::SymInt& channels) {
  check.shape({"depth", depth},
              {{"B", input.sym_size(0)}, 1, {"H", input.sym_size(2)}, {"W", input.sym_size(3)}});
  check.floating({"input", input});
  check.floating({"depth", depth});
  check.same_device({"depth", depth}, {"input", input});
  TORCH_CHECK(options.alpha >= 0 && options.alpha <= std::numeric_limits<float>::max(), check.op,
              ": alpha must be a finite float32 number of at least 0, got ", options.alpha);

  std::array<c10::SymInt, 4> sizes{input.sym_size(0), channels};
  for (int axis = 0; axis < 2; ++axis) {
    const c10::SymInt side = input.sym_size(2 + axis);
    const c10::SymInt padded = side + 2 * options.padding.at(axis);
    const c10::SymInt extent = (options.kernel.at(axis) - 1) * options.dilation.at(axis) + 1;
    TORCH_CHECK(holds(side.sym_gt(0)), check.op, ": input must have at least one row and one column, got ",
                input.sym_sizes());
    // A symbolic side is left unbounded, or torch.export would ask its caller for this limit.
    TORCH_CHECK(padded.maybe_as_int().value_or(0) < kMostCoordinate, check.op,
                ": input must have sides below 2^30 with their padding, got ", input.sym_sizes());
    TORCH_CHECK(holds(padded.sym_ge(extent)), check.op, ": a window spans ", extent,
                axis == 0 ? " rows" : " columns", ", but input has only ", padded, " with its padding");
    sizes.at(2 + axis) = (padded - extent) / options.stride.at(axis) + 1;
  }
  return sizes;
}

void check_grad(const Check& check, const Tensor& grad, const Tensor& input,
                const std::array<c10::SymInt, 4>& sizes) {
  check.shape({"grad", grad}, {{"B", sizes[0]}, {"O", sizes[1]}, {"H'", sizes[2]}, {"W'", sizes[3]}});
  check.same_dtype({"grad", grad}, {"input", input});
  check.same_device({"grad", grad}, {"input", input});
}

bool is_channels_last(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_stride(1).sym_eq(1)) &&
         TORCH_GUARD_OR_FALSE(tensor.sym_stride(3).sym_ge(tensor.sym_size(1))) &&
         TORCH_GUARD_OR_FALSE(tensor.sym_stride(0).sym_gt(1));
}

kernels::depth::Image image_of(const Tensor& tensor) {
  return {data_or_null(tensor), tensor.stride(0), tensor.stride(1), tensor.stride(2), tensor.stride(3)};
}

Windows make_windows(const Tensor& wide_depth, const Options& options) {
  return {make_axis(wide_depth.size(2), options, 0), make_axis(wide_depth.size(3), options, 1),
          wide_depth.const_data_ptr(), wide_depth.scalar_type() == at::kDouble, options.alpha};
}

Sweep forward_sweep(const Windows& windows, int64_t images) {
  const Box all{0, images, {0, windows.y.windows}, {0, windows.x.windows}};
  return {windows, all, false, windows.y.kernel, windows.x.kernel};
}

Sweep backward_sweep(const Windows& windows, int64_t images) {
  const Box all{0, images, {0, windows.y.size}, {0, windows.x.size}};
  return {windows, all, true, ceil_div(windows.y.kernel, windows.y.tap_step),
          ceil_div(windows.x.kernel, windows.x.tap_step)};
}

int64_t affordable_pixels(int64_t bytes_per_pixel, at::Device device) {
  // A GPU needs large products to stay busy; a CPU gains from a workspace that stays in its cache.
  const int64_t bytes = int64_t{device.is_cuda() ? 256 : 16} << 20;
  return std::max<int64_t>(bytes / bytes_per_pixel, 1);
}

void for_each_part(const Sweep& sweep, int64_t most_pixels, c10::function_ref<void(const Sweep&)> body) {
  const Box& all = sweep.targets;
  const int64_t columns = even_share(all.columns.count, most_pixels);
  const int64_t rows = even_share(all.rows.count, most_pixels / all.columns.count);
  const int64_t images = even_share(all.images, most_pixels / all.columns.count / all.rows.count);
  Sweep part = sweep;
  for (int64_t image = 0; image < all.images; image += images) {
    for (int64_t row = 0; row < all.rows.count; row += rows) {
      for (int64_t column = 0; column < all.columns.count; column += columns) {
        part.targets = {all.first_image + image, std::min(images, all.images - image),
                        piece_of(all.rows, row, rows), piece_of(all.columns, column, columns)};
        body(part);
      }
    }
  }
}

Box sources_of(const Sweep& sweep) {
  const auto along = [&](const Axis& axis, Range targets) {
    const int last = targets.first + (targets.count - 1) * targets.step;
    if (sweep.backward) return axis.windows_over(targets.first, last);
    const int first = std::clamp(axis.start(targets.first), 0, axis.size);
    return Range{first, std::clamp(axis.start(last) + axis.extent(), first, axis.size) - first};
  };
  const Box& box = sweep.targets;
  return {box.first_image, box.images, along(sweep.windows.y, box.rows), along(sweep.windows.x, box.columns)};
}

int64_t pixels_within_sources(const Sweep& sweep, int64_t most_sources) {
  const Box& all = sweep.targets;
  const auto span = [&](const Axis& axis, Range targets, int64_t most) {
    const int64_t distance = (std::clamp<int64_t>(most, 1, targets.count) - 1) * targets.step;
    return sweep.backward ? std::min<int64_t>((distance + axis.extent()) / axis.stride + 1, axis.windows)
                          : std::min<int64_t>(distance * axis.stride + axis.extent(), axis.size);
  };
  const auto sources = [&](int64_t pixels) {
    return span(sweep.windows.y, all.rows, pixels / all.columns.count) *
           span(sweep.windows.x, all.columns, pixels);
  };
  const int64_t most = std::max(most_sources, 2 * sources(1));
  int64_t pixels = all.pixels() / all.images;
  if (sources(pixels) <= most)
    return pixels * std::clamp<int64_t>(most_sources / sources(pixels), 1, all.images);
  while (sources(pixels) > most) pixels /= 2;
  return pixels;
}

kernels::depth::Image image_of(const Tensor& part, const Box& box) {
  kernels::depth::Image image = image_of(part);
  image.origin = image.offset({box.first_image, box.rows.first, box.columns.first});
  return image;
}

Tensor view_of(const Tensor& tensor, const Box& box) {
  const auto along = [](const Tensor& whole, int dim, Range range) {
    return whole.slice(dim, range.first, range.first + int64_t{range.count - 1} * range.step + 1, range.step);
  };
  return along(along(tensor.narrow(0, box.first_image, box.images), 2, box.rows), 3, box.columns);
}

}  // namespace myop::depth
