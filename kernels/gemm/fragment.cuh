// 16 x 16 matrices spread over a warp's registers, and their matmuls on tensor cores (sm_80 and later).
//
// Operands and results share one layout, in which a lane holds four consecutive columns of two rows. So a
// fragment is loaded with two wide accesses, and one matmul feeds the next one without leaving the registers.
// The hardware's own layout differs by a permutation of rows and columns, which cancels in a * b^T.
#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/scalar.h"
#include "kernels/gemm/tf32x3.cuh"

namespace myop::kernels::gemm {

constexpr int kFragmentSize = 16;

// Four consecutive elements.
template <class T>
struct alignas(4 * sizeof(T)) Quad {
  uint32_t words[sizeof(T)];
};

template <>
struct alignas(16) Quad<float> {
  float values[4];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

template <class T>
using Fragment = std::array<Quad<T>, 2>;

__device__ __forceinline__ int fragment_row(int half) {
  const int group = threadIdx.x % kWarpSize / 4;
  return group / 2 * 4 + 2 * half + group % 2;
}

__device__ __forceinline__ int fragment_column() {
  return threadIdx.x % 4 * 4;
}

template <class T>
__device__ __forceinline__ Quad<T> narrow(const Quad<float>& quad) {
  if constexpr (std::is_same_v<T, float>) {
    return quad;
  } else {
    const auto pair = [](float x, float y) {
      if constexpr (std::is_same_v<T, Half>) {
        return __floats2half2_rn(x, y);
      } else {
        return __floats2bfloat162_rn(x, y);
      }
    };
    const std::array pairs{pair(quad[0], quad[1]), pair(quad[2], quad[3])};
    Quad<T> result;
    memcpy(&result, &pairs, sizeof(result));
    return result;
  }
}

template <class T>
__device__ __forceinline__ Quad<float> widen(const Quad<T>& quad) {
  T elements[4];
  memcpy(elements, &quad, sizeof(quad));
  return {cast<float>(elements[0]), cast<float>(elements[1]), cast<float>(elements[2]),
          cast<float>(elements[3])};
}

template <class T>
__device__ __forceinline__ Fragment<T> transposed(const Fragment<T>& fragment) {
  Fragment<T> result;
  MYOP_UNROLL
  for (int half = 0; half < 2; ++half) {
    MYOP_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      if constexpr (std::is_same_v<T, float>) {
        constexpr int kLowHalves = 0x5410;
        constexpr int kHighHalves = 0x7632;
        const uint32_t x = __float_as_uint(fragment[half][2 * pair]);
        const uint32_t y = __float_as_uint(fragment[half][2 * pair + 1]);
        const uint32_t low = ptx::movmatrix_trans(__byte_perm(x, y, kLowHalves));
        const uint32_t high = ptx::movmatrix_trans(__byte_perm(x, y, kHighHalves));
        result[pair][2 * half] = __uint_as_float(__byte_perm(low, high, kLowHalves));
        result[pair][2 * half + 1] = __uint_as_float(__byte_perm(low, high, kHighHalves));
      } else {
        result[pair].words[half] = ptx::movmatrix_trans(fragment[half].words[pair]);
      }
    }
  }
  return result;
}

// sums += a * b^T
template <class T>
__device__ __forceinline__ void multiply_add(Fragment<float>& sums, const Fragment<T>& a,
                                             const Fragment<T>& b) {
  MYOP_UNROLL
  for (int half = 0; half < 2; ++half) {
    float* top = sums[0].values + 2 * half;
    float* bottom = sums[1].values + 2 * half;
    if constexpr (std::is_same_v<T, float>) {
      const auto operand = [](const Quad<float>& row, int k) { return Tf32x3<false>(row[k], row[k + 1]); };
      MmaAccumulator part{{top[0], top[1]}, {bottom[0], bottom[1]}};
      multiply_add(part, std::array{operand(a[0], 0), operand(a[1], 0)}, operand(b[half], 0));
      multiply_add(part, std::array{operand(a[0], 2), operand(a[1], 2)}, operand(b[half], 2));
      top[0] = part.top.x, top[1] = part.top.y, bottom[0] = part.bottom.x, bottom[1] = part.bottom.y;
    } else {
      ptx::mma<T>(top[0], top[1], bottom[0], bottom[1],
                  {a[0].words[0], a[1].words[0], a[0].words[1], a[1].words[1]},
                  {b[half].words[0], b[half].words[1]});
    }
  }
}

__device__ __forceinline__ void add(Quad<float>& sum, const Quad<float>& term, float factor = 1) {
  MYOP_UNROLL
  for (int i = 0; i < 4; ++i) sum[i] += factor * term[i];
}

__device__ __forceinline__ Quad<float> scaled(const Quad<float>& quad, float factor) {
  return {quad[0] * factor, quad[1] * factor, quad[2] * factor, quad[3] * factor};
}

__device__ __forceinline__ bool is_finite(const Quad<float>& quad) {
  return isfinite(fabsf(quad[0]) + fabsf(quad[1]) + fabsf(quad[2]) + fabsf(quad[3]));
}

}  // namespace myop::kernels::gemm
