#include "ops/interpolate/sample.h"
#include "ops/myop.h"

namespace myop::interpolate::hash_grid {
namespace {

using HashEncode = Operator<"myop::hash_encode", Tensor(const Tensor&, const Tensor&, int64_t, int64_t,
                                                        int64_t, double, std::string_view)>;

bool is_smoothstep(std::string_view interpolation) {
  TORCH_CHECK(interpolation == "linear" || interpolation == "smoothstep", HashEncode::kName,
              R"(: interpolation must be "linear" or "smoothstep", got ")", interpolation, "\"");
  return interpolation == "smoothstep";
}

Tensor host(const Tensor& table, const Tensor& points, int64_t levels, int64_t log2_table_size,
            int64_t base_resolution, double per_level_scale, std::string_view interpolation) {
  return hash_sample(
      HashEncode::kName, table, points, std::nullopt,
      {levels, log2_table_size, base_resolution, per_level_scale, is_smoothstep(interpolation)});
}

Tensor decomposition(const Tensor& table, const Tensor& points, int64_t levels, int64_t log2_table_size,
                     int64_t base_resolution, double per_level_scale, std::string_view interpolation) {
  return hash_decomposition(
      HashEncode::kName, table, points,
      {levels, log2_table_size, base_resolution, per_level_scale, is_smoothstep(interpolation)});
}

struct HashEncodeGradient : Gradient<HashEncodeGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& table, const Tensor& points, int64_t levels,
                        int64_t log2_table_size, int64_t base_resolution, double per_level_scale,
                        std::string_view interpolation) {
    Tensor out = HashEncode::call_below_autograd(table, points, levels, log2_table_size, base_resolution,
                                                 per_level_scale, interpolation);
    const HashLayout layout{levels, log2_table_size, base_resolution, per_level_scale,
                            is_smoothstep(interpolation)};
    save_sample(context, table, points, std::nullopt, {.hash = layout});
    return out;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list results = sample_backward(context, grads[0]);
    results.resize(7);
    return results;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  HashEncode::define<host, HashEncodeGradient, decomposition>(
      library,
      "(Tensor table, Tensor points, int levels, int log2_table_size, int base_resolution, "
      R"(float per_level_scale, str interpolation="linear") -> Tensor)");
}

}  // namespace myop::interpolate::hash_grid

namespace myop {

Tensor hash_encode(const Tensor& table, const Tensor& points, int64_t levels, int64_t log2_table_size,
                   int64_t base_resolution, double per_level_scale, std::string_view interpolation) {
  return interpolate::hash_grid::HashEncode::call(table, points, levels, log2_table_size, base_resolution,
                                                  per_level_scale, interpolation);
}

}  // namespace myop
