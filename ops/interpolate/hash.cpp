#include "ops/interpolate/hash.h"

#include <ATen/Context.h>

#include <bit>
#include <cmath>
#include <limits>

#include "kernels/interpolate/interpolate.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/primitives/scatter.h"

namespace myop::interpolate {
namespace {

using Levels = std::vector<kernels::interpolate::HashLevel>;

// Each step is rounded to float32, as in tiny-cuda-nn. Going through float64 makes that rounding the correct
// one with any C library, and a last bit can change the size of the table.
float level_scale(const HashLayout& layout, int64_t level) {
  const auto log_scale = static_cast<float>(std::log2(double{static_cast<float>(layout.per_level_scale)}));
  const double growth = std::exp2(double{static_cast<float>(level) * log_scale});
  const volatile float product =  // or a compiler might fuse it with the subtraction
      static_cast<float>(std::min(growth, 0x1p40)) * static_cast<float>(layout.base_resolution);
  return product - 1;
}

kernels::interpolate::HashLevel make_level(float scale, int64_t first_row, int64_t log2_table_size,
                                           int64_t dims) {
  const auto side = static_cast<uint32_t>(std::ceil(scale)) + 1;
  const double vertices = std::pow(side, dims);
  const double maximum = std::ldexp(1, static_cast<int>(log2_table_size));
  const auto rows = static_cast<uint32_t>(std::min(8 * std::ceil(vertices / 8), maximum));
  const bool hashed = vertices > rows;
  return {.first_row = first_row,
          .scale = scale,
          .rows = rows,
          .mask = std::has_single_bit(rows) ? rows - 1 : ~0U,
          .factors = hashed ? std::array{2654435761U, 805459861U, 3674653429U}
                            : std::array{side, side * side, side * side * side},
          .hashed = hashed};
}

int64_t rows_of(const Levels& levels) {
  return levels.back().first_row + levels.back().rows;
}

Levels check_hash_layout(const Check& check, c10::SymIntArrayRef size, const Tensor& points,
                         const OptionalTensor& direction, const HashLayout& layout) {
  check.shape({"points", points}, {"N", "D"});
  const int64_t dims = points.sym_size(1).guard_int(__FILE__, __LINE__);
  TORCH_CHECK(dims >= 2 && dims <= kernels::interpolate::kMaxHashDims, check.op,
              ": points must be [N, 2], [N, 3] or [N, 4], got ", points.sym_sizes());
  Levels levels = layout.checked_levels(check.op, dims);
  check.shape("table", size, {{"rows", rows_of(levels)}, "F"});
  TORCH_SYM_CHECK(size[1].sym_le(std::numeric_limits<int32_t>::max() / layout.levels), check.op,
                  ": levels times table's channels must be below 2^31, got ", layout.levels, " x ", size[1]);
  check.floating({"points", points});
  if (direction.has_value()) check.like({"direction", *direction}, {"points", points});
  return levels;
}

Levels check_table(const Check& check, const Tensor& table, const Tensor& points,
                   const OptionalTensor& direction, const HashLayout& layout) {
  check.floating({"table", table});
  Levels levels = check_hash_layout(check, table.sym_sizes(), points, direction, layout);
  check.same_device({"points", points}, {"table", table});
  return levels;
}

void check_hash_grad(const Check& check, const Tensor& grad, const Tensor& points,
                     const c10::SymInt& columns) {
  check.floating({"grad", grad});
  check.shape({"grad", grad}, {{"N", points.sym_size(0)}, {"levels * F", columns}});
  check.same_device({"grad", grad}, {"points", points});
}

// The type in which the kernels take the geometry.
at::ScalarType geometry_type(const Tensor& features, int64_t channels, const Tensor& points,
                             const HashLayout& layout, const Levels& levels) {
  const float finest = std::max(levels.front().scale, levels.back().scale);
  const bool wide = finest > kernels::interpolate::kMaxFloatAxis ||
                    (channels % 2 == 1 && !kernels::interpolate::is_usual(points.size(1), layout.smoothstep));
  return wide ? at::kDouble : working_type(features, points);
}

// One of `table` and `grad` may be undefined.
kernels::interpolate::HashArgs hash_args(Pointers& pointers, const Tensor& table, const Tensor& grad,
                                         const Tensor& points, const OptionalTensor& direction,
                                         const HashLayout& layout, const Levels& levels, const Tensor& out) {
  const Tensor& features = table.defined() ? table : grad;
  const int64_t channels = table.defined() ? table.size(1) : grad.size(1) / std::ssize(levels);
  const at::ScalarType geometry = geometry_type(features, channels, points, layout, levels);
  return {.dtype = kernel_dtype(features),
          .wide = geometry == at::kDouble,
          .smoothstep = layout.smoothstep,
          .dims = static_cast<int>(points.size(1)),
          .count = points.size(0),
          .channels = channels,
          .columns = std::ssize(levels) * channels,
          .points = pointers.dense(points, geometry),
          .direction = pointers.dense(or_undefined(direction), geometry),
          .table = pointers.dense(table),
          .grad = pointers.dense(grad),
          .out = out.mutable_data_ptr()};
}

void splat_in_order(const char* op, kernels::interpolate::HashArgs args, const Levels& levels,
                    const Tensor& grad, const Tensor& sums) {
  const Tensor weights = new_output({args.count, 1 << args.dims}, sums.options());
  const Tensor rows = new_output(weights.sym_sizes(), sums.options().dtype(at::kLong));
  args.out = weights.mutable_data_ptr();
  for (int64_t level = 0; level < std::ssize(levels); ++level) {
    launch_cuda(op, sums.device(), [&](auto cuda) {
      kernels::interpolate::hash_list_corners(cuda, args, levels[level], rows.mutable_data_ptr<int64_t>());
    });
    primitives::scatter_add(op, grad.narrow(1, level * args.channels, args.channels).unsqueeze(0), rows,
                            weights, sums.unsqueeze(0));
  }
}

int64_t table_rows(int64_t levels, int64_t log2_table_size, int64_t base_resolution, double per_level_scale,
                   int64_t dims) {
  const HashLayout layout{levels, log2_table_size, base_resolution, per_level_scale};
  return rows_of(layout.checked_levels("myop::hash_encode", dims));
}

}  // namespace

Levels HashLayout::checked_levels(const char* op, int64_t dims) const {
  constexpr int64_t kMaxLevels = 1 << 16;
  TORCH_CHECK(levels >= 1 && levels <= kMaxLevels, op, ": levels must be from 1 to ", kMaxLevels, ", got ",
              levels);
  TORCH_CHECK(log2_table_size >= 0 && log2_table_size <= 31, op,
              ": log2_table_size must be from 0 to 31, got ", log2_table_size);
  TORCH_CHECK(base_resolution >= 1, op, ": base_resolution must be positive, got ", base_resolution);
  TORCH_CHECK(per_level_scale >= std::numeric_limits<float>::min() &&
                  per_level_scale <= std::numeric_limits<float>::max(),
              op, ": per_level_scale must be a positive float32, got ", per_level_scale);
  Levels found;
  found.reserve(levels);
  for (int64_t level = 0; level < levels; ++level) {
    const float scale = level_scale(*this, level);
    TORCH_CHECK(scale >= 0 && scale < 0x1p31F, op,
                ": base_resolution and per_level_scale must keep each resolution from 1 to below 2^31, got ",
                scale + 1, " on level ", level);
    found.push_back(make_level(scale, found.empty() ? 0 : rows_of(found), log2_table_size, dims));
  }
  return found;
}

Levels check_hash_sample(const char* op, const Tensor& table, const Tensor& points,
                         const HashLayout& layout) {
  return check_table({op}, table, points, std::nullopt, layout);
}

Tensor hash_sample(const char* op, const Tensor& table, const Tensor& points, const OptionalTensor& direction,
                   const HashLayout& layout) {
  const Levels levels = check_table({op}, table, points, direction, layout);
  Tensor out = new_output({points.sym_size(0), table.sym_size(1) * layout.levels}, table.options());
  if (!has_elements(out)) return out;

  Pointers pointers;
  const auto args = hash_args(pointers, table, {}, points, direction, layout, levels, out);
  launch(op, out.device(), [&](auto backend) { kernels::interpolate::hash_sample(backend, args, levels); });
  return out;
}

Tensor hash_splat(const char* op, const Tensor& grad, const Tensor& points, const OptionalTensor& direction,
                  c10::SymIntArrayRef size, const HashLayout& layout) {
  const Levels levels = check_hash_layout({op}, size, points, direction, layout);
  check_hash_grad({op}, grad, points, size[1] * layout.levels);
  if (grad.is_meta()) return new_output(size, grad.options());

  const Tensor sums = new_output(size, grad.options().dtype(accumulator_type(grad))).zero_();
  if (grad.numel() > 0) {
    Pointers pointers;
    const auto args = hash_args(pointers, {}, grad, points, direction, layout, levels, sums);
    if (grad.is_cuda() && at::globalContext().deterministicAlgorithms()) {
      splat_in_order(op, args, levels, grad, sums);
    } else {
      launch(op, grad.device(),
             [&](auto backend) { kernels::interpolate::hash_splat(backend, args, levels); });
    }
  }
  return sums.dtype() == grad.dtype() ? sums : new_output(size, grad.options()).copy_(sums);
}

Tensor hash_point_grad(const char* op, const Tensor& grad, const Tensor& table, const Tensor& points,
                       const OptionalTensor& direction, const HashLayout& layout) {
  const Levels levels = check_table({op}, table, points, direction, layout);
  check_hash_grad({op}, grad, points, table.sym_size(1) * layout.levels);
  Check{op}.same_dtype({"grad", grad}, {"table", table});
  if (grad.is_meta()) return new_output(points.sym_sizes(), points.options());
  if (grad.numel() == 0) return points.new_zeros(points.sizes());

  const Tensor out =
      new_output(points.sym_sizes(),
                 points.options().dtype(geometry_type(table, table.size(1), points, layout, levels)));
  Pointers pointers;
  const auto args = hash_args(pointers, table, grad, points, direction, layout, levels, out);
  launch(op, out.device(),
         [&](auto backend) { kernels::interpolate::hash_point_grad(backend, args, levels); });
  return out.to(points.scalar_type());
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  library.def(
      "_hash_rows(int levels, int log2_table_size, int base_resolution, float per_level_scale, int dims=3) "
      "-> int",
      table_rows);
}

}  // namespace myop::interpolate
