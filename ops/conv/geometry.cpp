#include "ops/conv/geometry.h"

#include <algorithm>

namespace myop::conv {

using kernels::conv::kMaxCoordinate;
using kernels::conv::Range;

Pair checked_pair(const Check& check, const char* name, at::IntArrayRef values, int64_t minimum) {
  TORCH_CHECK(values.size() == 1 || values.size() == 2, check.op, ": ", name,
              " must be one number or two, got ", values);
  for (const int64_t value : values) {
    TORCH_CHECK(value >= minimum && value < kMaxCoordinate, check.op, ": ", name, " must be at least ",
                minimum, " and below 2^30, got ", values);
  }
  return {values.front(), values.back()};
}

Options checked_options(const Check& check, const Tensor& input, const Tensor& weight, at::IntArrayRef stride,
                        at::IntArrayRef padding, at::IntArrayRef dilation) {
  check.shape({"input", input}, {"B", "C", "H", "W"});
  check.shape({"weight", weight}, {"O", "C / groups", "kH", "kW"});
  for (const c10::SymInt& size : weight.sym_sizes())
    TORCH_CHECK(holds(size.sym_gt(0)), check.op, ": weight must not be empty, got ", weight.sym_sizes());
  check.floating({"input", input});
  check.same_dtype({"weight", weight}, {"input", input});
  check.same_device({"weight", weight}, {"input", input});
  return {.kernel = {weight.sym_size(2), weight.sym_size(3)},
          .stride = checked_pair(check, "stride", stride, 1),
          .padding = checked_pair(check, "padding", padding, 0),
          .dilation = checked_pair(check, "dilation", dilation, 1)};
}

void check_bias(const Check& check, const Tensor& bias, const Tensor& input, const Tensor& weight) {
  if (!bias.defined()) return;
  check.shape({"bias", bias}, {{"O", weight.sym_size(0)}});
  check.same_dtype({"bias", bias}, {"input", input});
  check.same_device({"bias", bias}, {"input", input});
}

Sizes4 checked_result_sizes(const Check& check, const Tensor& input, const Options& options,
                            const c10::SymInt& channels) {
  Sizes4 sizes{input.sym_size(0), channels};
  for (int axis = 0; axis < 2; ++axis) {
    const c10::SymInt side = input.sym_size(2 + axis);
    const c10::SymInt padded = side + 2 * options.padding.at(axis);
    const c10::SymInt extent = (options.kernel.at(axis) - 1) * options.dilation.at(axis) + 1;
    TORCH_CHECK(holds(side.sym_gt(0)), check.op, ": input must have at least one row and one column, got ",
                input.sym_sizes());
    // A symbolic side is left unbounded, or torch.export would ask its caller for this limit.
    TORCH_CHECK(padded.maybe_as_int().value_or(0) < kMaxCoordinate, check.op,
                ": input must have sides below 2^30 with their padding, got ", input.sym_sizes());
    TORCH_CHECK(holds(padded.sym_ge(extent)), check.op, ": a window spans ", extent,
                axis == 0 ? " rows" : " columns", ", but input has only ", padded, " with its padding");
    sizes.at(2 + axis) = (padded - extent) / options.stride.at(axis) + 1;
  }
  return sizes;
}

void check_grad(const Check& check, const Tensor& grad, const Tensor& input, const Sizes4& sizes) {
  check.shape({"grad", grad}, {{"B", sizes[0]}, {"O", sizes[1]}, {"H'", sizes[2]}, {"W'", sizes[3]}});
  check.same_dtype({"grad", grad}, {"input", input});
  check.same_device({"grad", grad}, {"input", input});
}

bool is_channels_last(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_stride(1).sym_eq(1)) &&
         TORCH_GUARD_OR_FALSE(tensor.sym_stride(3).sym_ge(tensor.sym_size(1))) &&
         TORCH_GUARD_OR_FALSE(tensor.sym_stride(0).sym_gt(1));
}

Image image_of(const Tensor& tensor) {
  return {data_or_null(tensor), tensor.stride(0), tensor.stride(1), tensor.stride(2), tensor.stride(3)};
}

kernels::conv::Geometry fprop_geometry(const Tensor& input, const Options& options) {
  const auto along = [&](int axis) {
    return kernels::conv::Axis::of(input.size(2 + axis), options.kernel.at(axis).expect_int(),
                                   options.stride.at(axis), options.padding.at(axis),
                                   options.dilation.at(axis), options.pooling);
  };
  return kernels::conv::Geometry::fprop({along(0), along(1)}, input.size(0));
}

int64_t affordable_pixels(int64_t bytes_per_pixel, at::Device device) {
  // A GPU needs large GEMMs to stay busy; a CPU gains from a workspace that stays in its cache.
  const int64_t bytes = int64_t{device.is_cuda() ? 256 : 16} << 20;
  return std::max<int64_t>(bytes / bytes_per_pixel, 1);
}

Image image_of(const Tensor& part, const Box& box) {
  Image image = image_of(part);
  image.origin = image.offset({box.first_image, box.rows.first, box.columns.first});
  return image;
}

Tensor view_of(const Tensor& tensor, const Box& box) {
  const auto along = [](const Tensor& whole, int dim, Range range) {
    return whole.slice(dim, range.first, range.first + int64_t{range.count - 1} * range.step + 1, range.step);
  };
  return along(along(tensor.narrow(0, box.first_image, box.images), 2, box.rows), 3, box.columns);
}

kernels::gemm::Weights weights_of(const Tensor& filter) {
  return {data_or_null(filter),
          filter.stride(0),
          filter.stride(1),
          filter.stride(2),
          filter.stride(3),
          filter.stride(4),
          static_cast<int>(filter.size(4))};
}

}  // namespace myop::conv
