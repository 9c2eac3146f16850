// 3xTF32: matmuls of float on tensor cores (sm_80 and later), at nearly full precision.
//
// Each operand is the sum of two TF32 numbers, and three of the four products are kept (Ootomo and Yokota
// 2022). Tensor cores round sums towards zero, so a long sum should be added up outside them.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/cuda/ptx.cuh"

namespace myop::kernels::gemm {

// 8 x 8 elements of an operand. Lane 4 g + t holds two elements of line g, a row of A or a column of B. Which
// two does not matter, as long as it follows from t alone and both operands agree. kExact says that the
// values came from a 16-bit type, and so need no second term.
template <bool kExact>
struct Tf32x3 {
  float2 high;
  float2 low;

  Tf32x3() = default;
  __device__ __forceinline__ Tf32x3(float x, float y) : high{x, y} {
    if constexpr (!kExact) {
      const auto cut = [](float value) { return __uint_as_float(__float_as_uint(value) & 0xffffe000); };
      high = {cut(x), cut(y)};
      low = {x - high.x, y - high.y};
    }
  }
};

// Of a 16 x 8 result, lane 4 g + t holds columns 2 t and 2 t + 1: of row g in `top`, and g + 8 in `bottom`.
struct MmaAccumulator {
  float2 top{};
  float2 bottom{};
};

__device__ __forceinline__ void multiply_add_tf32(MmaAccumulator& sums, float2 top, float2 bottom, float2 b) {
  const auto bits = [](float value) { return __float_as_uint(value); };
  ptx::mma<float>(sums.top.x, sums.top.y, sums.bottom.x, sums.bottom.y,
                  {bits(top.x), bits(bottom.x), bits(top.y), bits(bottom.y)}, {bits(b.x), bits(b.y)});
}

// sums += a * b, where a is rows 0 to 7 and rows 8 to 15.
template <bool kExactA, bool kExactB>
__device__ __forceinline__ void multiply_add(MmaAccumulator& sums, const std::array<Tf32x3<kExactA>, 2>& a,
                                             const Tf32x3<kExactB>& b) {
  const auto& [top, bottom] = a;
  if constexpr (!kExactA) multiply_add_tf32(sums, top.low, bottom.low, b.high);
  if constexpr (!kExactB) multiply_add_tf32(sums, top.high, bottom.high, b.low);
  multiply_add_tf32(sums, top.high, bottom.high, b.high);
}

}  // namespace myop::kernels::gemm
