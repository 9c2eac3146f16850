#include "kernels/sparse/map.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"
#include "ops/sparse/geometry.h"

namespace myop::sparse::maps {
namespace {

using at::IntArrayRef;
using at::OptionalIntArrayRef;
using c10::SymInt;
using c10::SymIntArrayRef;
using kernels::sparse::KernelMap;
using StridedTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

using Submanifold =
    Operator<"myop::submanifold_map", std::tuple<Tensor, Tensor>(const Tensor&, SymIntArrayRef, SymInt,
                                                                 IntArrayRef, OptionalIntArrayRef, bool)>;
using Strided =
    Operator<"myop::strided_map",
             StridedTensors(const Tensor&, SymIntArrayRef, SymInt, IntArrayRef, IntArrayRef,
                            OptionalIntArrayRef, OptionalIntArrayRef, OptionalIntArrayRef, bool, bool)>;
using Padded =
    Operator<"myop::padded_strided_map",
             StridedTensors(const Tensor&, SymIntArrayRef, SymInt, SymInt, IntArrayRef, IntArrayRef,
                            OptionalIntArrayRef, OptionalIntArrayRef, OptionalIntArrayRef, bool, bool)>;

struct MapTensors {
  Tensor neighbors;
  Tensor reverse;
  Tensor plan;

  // The plan has room for `pairs_per_input` times the inputs, and without any for no pairs.
  MapTensors(const Tensor& indices, const SymInt& outputs, int64_t taps, bool submanifold,
             int64_t pairs_per_input) {
    const auto options = indices.options().dtype(at::kInt);
    const SymInt inputs = indices.sym_size(0);
    neighbors = new_output({outputs, taps}, options);
    if (!submanifold) reverse = new_output({inputs, taps}, options);
    const SymInt pair_words =
        pairs_per_input == 0 ? 0 : KernelMap::pair_words(taps, inputs * pairs_per_input);
    plan = new_output({KernelMap::plan_words(outputs, inputs, submanifold) + pair_words}, options);
  }

  KernelMap kernel_map() const {
    KernelMap map{.outputs = neighbors.size(0),
                  .inputs = (reverse.defined() ? reverse : neighbors).size(0),
                  .taps = static_cast<int>(neighbors.size(1)),
                  .submanifold = !reverse.defined(),
                  .neighbors = data_as<int32_t>(neighbors),
                  .reverse = data_as<int32_t>(reverse)};
    map.use_plan(data_as<int32_t>(plan), plan.numel());
    return map;
  }
};

kernels::sparse::Sites checked_sites(const Check& check, Pointers& pointers, const Tensor& indices,
                                     SymIntArrayRef shape, const SymInt& batch_size) {
  const kernels::sparse::Sites sites{checked_grid(check, shape, batch_size), pointers.indices(indices),
                                     indices.size(0)};
  if (indices.is_cpu()) check_sites(check, sites, indices);
  return sites;
}

// NOLINTBEGIN(*-value-param): the dispatcher passes a SymInt by value
std::tuple<Tensor, Tensor> submanifold_host(const Tensor& indices, SymIntArrayRef shape, SymInt batch_size,
                                            IntArrayRef kernel_size, OptionalIntArrayRef dilation,
                                            bool training) {
  const Check check{Submanifold::kName};
  const auto window = checked_geometry(check, checked_dims(check, indices, shape),
                                       {.kernel_size = kernel_size, .dilation = dilation})
                          .window;
  TORCH_CHECK(window.taps() % 2 == 1, check.op, ": kernel_size must be odd, got ", kernel_size);
  const MapTensors tensors(indices, indices.sym_size(0), window.taps(), true,
                           training ? window.taps() / 2 + 1 : 0);
  if (!indices.is_meta()) {
    Pointers pointers;
    const auto sites = checked_sites(check, pointers, indices, shape, batch_size);
    const KernelMap map = tensors.kernel_map();
    launch(check.op, indices.device(), [&](auto backend) {
      kernels::sparse::submanifold_map(backend, sites, window, map);
      if (training) kernels::sparse::list_pairs(backend, map);
    });
  }
  return {tensors.neighbors, tensors.plan};
}

StridedTensors build_strided(const Check& check, const Tensor& indices, SymIntArrayRef shape,
                             const SymInt& batch_size, const std::optional<SymInt>& capacity,
                             const WindowArguments& arguments, bool training) {
  const int dims = checked_dims(check, indices, shape);
  const Geometry geometry = checked_geometry(check, dims, arguments);
  StridedTensors results;
  const auto allocate = [&](const SymInt& rows) {
    MapTensors tensors(indices, rows, geometry.window.taps(), false,
                       training ? geometry.window.max_outputs() : 0);
    results = {new_output({rows, 1 + dims}, tensors.plan.options()), tensors.neighbors, tensors.reverse,
               tensors.plan};
    return tensors;
  };
  const int64_t known_capacity = capacity.has_value() ? capacity->maybe_as_int().value_or(0) : 0;
  TORCH_CHECK(known_capacity >= 0 && known_capacity <= kernels::sparse::kMaxRows, check.op,
              ": capacity must be from 0 to 2^30, got ", known_capacity);
  if (indices.is_meta() && capacity.has_value()) return allocate(*capacity), results;

  Pointers pointers;
  const int64_t limit = capacity.has_value() ? known_capacity : kernels::sparse::kMaxRows;
  const std::string bad_index = std::string(check.op) + ": indices must lie within batch_size and shape";
  const std::string overflow =
      std::string(check.op) + ": the output sites must fit the capacity of " + std::to_string(limit);
  kernels::sparse::StridedMapArgs args{.sites = checked_sites(check, pointers, indices, shape, batch_size),
                                       .window = geometry.window,
                                       .capacity = capacity.has_value() ? limit : -1,
                                       .bad_index = bad_index.c_str(),
                                       .overflow = overflow.c_str()};
  args.grid = output_grid(check, args.sites.grid, geometry);
  KernelMap map{};
  args.allocate = [&](int64_t count) {
    TORCH_CHECK(count <= limit, overflow, ", got ", count);
    map = allocate(capacity.value_or(count)).kernel_map();
    return kernels::sparse::StridedResults{data_as<int32_t>(std::get<0>(results)), map};
  };
  launch(check.op, indices.device(), [&](auto backend) {
    kernels::sparse::strided_map(backend, args);
    if (training) kernels::sparse::list_pairs(backend, map);
  });
  return results;
}

StridedTensors strided_host(const Tensor& indices, SymIntArrayRef shape, SymInt batch_size,
                            IntArrayRef kernel_size, IntArrayRef stride, OptionalIntArrayRef padding,
                            OptionalIntArrayRef dilation, OptionalIntArrayRef output_padding, bool transposed,
                            bool training) {
  return build_strided({Strided::kName}, indices, shape, batch_size, std::nullopt,
                       {kernel_size, stride, padding, dilation, output_padding, transposed}, training);
}

StridedTensors padded_host(const Tensor& indices, SymIntArrayRef shape, SymInt batch_size, SymInt capacity,
                           IntArrayRef kernel_size, IntArrayRef stride, OptionalIntArrayRef padding,
                           OptionalIntArrayRef dilation, OptionalIntArrayRef output_padding, bool transposed,
                           bool training) {
  return build_strided({Padded::kName}, indices, shape, batch_size, capacity,
                       {kernel_size, stride, padding, dilation, output_padding, transposed}, training);
}
// NOLINTEND(*-value-param)

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Submanifold::define_without_gradient<submanifold_host>(
      library,
      "(Tensor indices, SymInt[] shape, SymInt batch_size, int[] kernel_size, int[]? dilation=None, bool "
      "training=True) -> "
      "(Tensor neighbors, Tensor plan)");
  const std::string sites = "(Tensor indices, SymInt[] shape, SymInt batch_size, ";
  const std::string rest =
      "int[] kernel_size, int[] stride, int[]? padding=None, int[]? dilation=None, int[]? "
      "output_padding=None, "
      "bool transposed=False, bool training=True) -> (Tensor out_indices, Tensor neighbors, Tensor reverse, "
      "Tensor plan)";
  Strided::define_without_gradient<strided_host>(library, (sites + rest).c_str(), Sizes::kFromData);
  Padded::define_without_gradient<padded_host>(library, (sites + "SymInt capacity, " + rest).c_str());
}

}  // namespace myop::sparse::maps

namespace myop {

std::tuple<Tensor, Tensor> submanifold_map(const Tensor& indices, at::IntArrayRef shape, int64_t batch_size,
                                           at::IntArrayRef kernel_size, at::OptionalIntArrayRef dilation,
                                           bool training) {
  return sparse::maps::Submanifold::call(indices, c10::fromIntArrayRefSlow(shape), batch_size, kernel_size,
                                         dilation, training);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> strided_map(
    const Tensor& indices, at::IntArrayRef shape, int64_t batch_size, at::IntArrayRef kernel_size,
    at::IntArrayRef stride, at::OptionalIntArrayRef padding, at::OptionalIntArrayRef dilation,
    at::OptionalIntArrayRef output_padding, bool transposed, bool training) {
  return sparse::maps::Strided::call(indices, c10::fromIntArrayRefSlow(shape), batch_size, kernel_size,
                                     stride, padding, dilation, output_padding, transposed, training);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> padded_strided_map(
    const Tensor& indices, at::IntArrayRef shape, int64_t batch_size, int64_t capacity,
    at::IntArrayRef kernel_size, at::IntArrayRef stride, at::OptionalIntArrayRef padding,
    at::OptionalIntArrayRef dilation, at::OptionalIntArrayRef output_padding, bool transposed,
    bool training) {
  return sparse::maps::Padded::call(indices, c10::fromIntArrayRefSlow(shape), batch_size, capacity,
                                    kernel_size, stride, padding, dilation, output_padding, transposed,
                                    training);
}

}  // namespace myop
