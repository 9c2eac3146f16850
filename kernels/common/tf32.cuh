// Products of float matrices on tensor cores (sm_80 and later), at nearly full precision.
//
// Each factor is the sum of two TF32 numbers, and three of the four products are kept (Ootomo and Yokota
// 2022). Tensor cores round sums towards zero, so a long sum should be added up outside them.
#pragma once

#include <array>
#include <cstdint>

namespace myop::kernels {

// An 8 x 8 piece of a factor. Lane 4 g + t holds two elements of line g, a row on the left or a column on the
// right. Which two does not matter, as long as it follows from t alone and both factors agree.
// kExact says that the values came from a 16-bit type, and so need no second term.
template <bool kExact>
struct Piece {
  float2 high;
  float2 low;

  Piece() = default;
  __device__ __forceinline__ Piece(float x, float y) : high{x, y} {
    if constexpr (!kExact) {
      const auto cut = [](float value) { return __uint_as_float(__float_as_uint(value) & 0xffffe000); };
      high = {cut(x), cut(y)};
      low = {x - high.x, y - high.y};
    }
  }
};

// Of a 16 x 8 result, lane 4 g + t holds columns 2 t and 2 t + 1: of row g in `top`, and g + 8 in `bottom`.
struct PieceSums {
  float2 top{};
  float2 bottom{};
};

__device__ __forceinline__ void multiply_add_tf32(PieceSums& sums, float2 top, float2 bottom, float2 right) {
#if __CUDA_ARCH__ >= 800
  const auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums.top.x), "+f"(sums.top.y), "+f"(sums.bottom.x), "+f"(sums.bottom.y)
      : "r"(bits(top.x)), "r"(bits(bottom.x)), "r"(bits(top.y)), "r"(bits(bottom.y)), "r"(bits(right.x)),
        "r"(bits(right.y)));
#else
  __trap();
#endif
}

// sums += left * right, where left is rows 0 to 7 and rows 8 to 15.
template <bool kExactLeft, bool kExactRight>
__device__ __forceinline__ void multiply_add(PieceSums& sums, const std::array<Piece<kExactLeft>, 2>& left,
                                             const Piece<kExactRight>& right) {
  const auto& [top, bottom] = left;
  if constexpr (!kExactLeft) multiply_add_tf32(sums, top.low, bottom.low, right.high);
  if constexpr (!kExactRight) multiply_add_tf32(sums, top.high, bottom.high, right.low);
  multiply_add_tf32(sums, top.high, bottom.high, right.high);
}

}  // namespace myop::kernels
