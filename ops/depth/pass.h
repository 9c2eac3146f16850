// What both depth-aware operators check, and how they describe a pass to the kernels.
#pragma once

#include <limits>

#include "kernels/depth/depth.h"
#include "ops/common/pointers.h"
#include "ops/conv/geometry.h"

namespace myop::depth {

using conv::affordable_pixels;
using conv::image_of;
using conv::view_of;
using kernels::conv::Box;
using kernels::conv::for_each_part;
using kernels::depth::Geometry;
using kernels::depth::Pass;
using kernels::gemm::Channels;

inline constexpr const char* kDepthconv = "myop::depthconv";

inline void check_depth(const Check& check, const Tensor& input, const Tensor& depth, double alpha) {
  check.shape({"depth", depth},
              {{"B", input.sym_size(0)}, 1, {"H", input.sym_size(2)}, {"W", input.sym_size(3)}});
  check.floating({"input", input});
  check.floating({"depth", depth});
  check.same_device({"depth", depth}, {"input", input});
  TORCH_CHECK(alpha >= 0 && alpha <= std::numeric_limits<float>::max(), check.op,
              ": alpha must be a finite float32 number of at least 0, got ", alpha);
}

// What a checked call comes to.
struct Checked {
  conv::Options options;
  conv::Sizes4 sizes;  // of the result
  at::MemoryFormat format;
};

// Over all windows.
inline Geometry fprop_geometry(Pointers& pointers, const Tensor& depth, const Checked& checked,
                               double alpha) {
  const at::ScalarType wide = accumulator_type(depth);
  return {conv::fprop_geometry(depth, checked.options),
          {pointers.dense(depth, wide), wide == at::kDouble, alpha}};
}

inline Pass make_pass(const Geometry& geometry, Channels channels, const Tensor& source,
                      const Tensor& target) {
  return {geometry, kernel_dtype(source), channels, image_of(source), image_of(target)};
}

}  // namespace myop::depth
