// A bilinear sample with zeros outside the image, which is what both deformable operators are made of.
// Its corners are numbered row by row: 0 and 1 above, 2 and 3 below.
#pragma once

#include <array>
#include <cmath>

#include "kernels/common/scalar.h"
#include "kernels/deform/deform.h"

namespace myop::kernels::deform {

constexpr int kCorners = 4;

// A position along one axis, as the pixel at or before it and the way from there to the next.
template <class A>
struct Coordinate {
  int cell;
  A fraction;

  // The offset is split before `pixel` is added, so that it keeps its precision anywhere in the image.
  template <class P>
  MYOP_INLINE static Coordinate beside(int pixel, P offset) {
    const P near = clamped(offset);
    const P whole = std::floor(near);
    return {pixel + static_cast<int>(whole), static_cast<A>(std::isnan(offset) ? offset : near - whole)};
  }

  // For a location that spans `size` pixels from 0 to 1.
  template <class P>
  MYOP_INLINE static Coordinate within(int size, P location) {
#ifdef __CUDA_ARCH__
    // The second fma gives what the first rounded off, as doubles would. Most GPUs are slow at those.
    if constexpr (std::is_same_v<P, float>) {
      const float scale = static_cast<float>(size);
      const float near = fminf(fmaxf(location, -1.F), 1.75F);
      const float whole = floorf(fmaf(near, scale, -0.5F));
      const float rest = fmaf(near, scale, -0.5F - whole);
      const bool outside = near != location;
      return {outside ? -2 : static_cast<int>(whole) - (rest < 0),
              isnan(location) ? location : rest + (rest < 0 ? 1.F : 0.F)};
    }
#endif
    return beside(0, std::isinf(location) ? location : static_cast<double>(location) * size - 0.5);
  }

 private:
  // Still beyond any image from any window. A NaN becomes a number.
  template <class P>
  MYOP_INLINE static P clamped(P offset) {
    constexpr P kFar = conv::kMaxCoordinate;
    return min_of(max_of(offset, -kFar), kFar);
  }
};

template <class A>
struct SampleGradient {
  A y;
  A x;
  A scale;
};

// What a sample is within its cell.
template <class A>
struct Bilinear {
  A y;
  A x;
  A scale;  // the mask, or the attention weight

  MYOP_INLINE std::array<A, kCorners> weights() const {
    const A above = scale * (1 - y);
    const A below = scale * y;
    return {above * (1 - x), above * x, below * (1 - x), below * x};
  }

  // From the dot product of the sample's gradient with each corner.
  MYOP_INLINE SampleGradient<A> gradient(const std::array<A, kCorners>& dots) const {
    const A above = (1 - x) * dots[0] + x * dots[1];
    const A below = (1 - x) * dots[2] + x * dots[3];
    return {scale * (below - above), scale * ((1 - y) * (dots[1] - dots[0]) + y * (dots[3] - dots[2])),
            (1 - y) * above + y * below};
  }
};

// Pixels are numbered row by row, through all the images or levels at hand.
constexpr uint32_t kNoPixel = UINT32_MAX;
using CornerPixels = std::array<uint32_t, kCorners>;

template <class A>
struct Sample {
  int y;  // of corner 0
  int x;
  uint32_t pixel;   // likewise, modulo 2^32
  uint32_t inside;  // a bit for each corner that lies in the image
  Bilinear<A> bilinear;

  // `first` is the image's first pixel.
  MYOP_INLINE static Sample of(Coordinate<A> y, Coordinate<A> x, A scale, uint32_t first, uint32_t height,
                               uint32_t width) {
    const auto row = static_cast<uint32_t>(y.cell);
    const auto column = static_cast<uint32_t>(x.cell);
    const uint32_t columns = (column < width ? 1 : 0) | (column + 1 < width ? 2 : 0);
    return {y.cell,
            x.cell,
            first + row * width + column,
            (row < height ? columns : 0) | (row + 1 < height ? columns << 2 : 0),
            {y.fraction, x.fraction, scale}};
  }

  MYOP_INLINE uint32_t corner(uint32_t which, uint32_t width) const {
    return (inside >> which & 1) != 0 ? pixel + which / 2 * width + which % 2 : kNoPixel;
  }

  MYOP_INLINE CornerPixels corners(uint32_t width) const {
    return {corner(0, width), corner(1, width), corner(2, width), corner(3, width)};
  }
};

// Positions and scales come in any floating type. Every thread takes the same branch, which is cheaper than
// sixteen times the kernels.

MYOP_INLINE double load_double(Floats array, int64_t i) {
  if (array.dtype == DType::kFloat64) return static_cast<const double*>(array.data)[i];
  if (array.dtype == DType::kFloat32) return static_cast<const float*>(array.data)[i];
  if (array.dtype == DType::kFloat16) return cast<float>(static_cast<const Half*>(array.data)[i]);
  return cast<float>(static_cast<const BFloat16*>(array.data)[i]);
}

// Nothing happens without data.
template <class A>
MYOP_INLINE void store(Floats array, int64_t i, A value) {
  if (array.data == nullptr) return;
  if (array.dtype == DType::kFloat32) {
    static_cast<float*>(array.data)[i] = static_cast<float>(value);
  } else if (array.dtype == DType::kFloat16) {
    static_cast<Half*>(array.data)[i] = cast<Half>(value);
  } else if (array.dtype == DType::kBFloat16) {
    static_cast<BFloat16*>(array.data)[i] = cast<BFloat16>(value);
  } else {
    static_cast<double*>(array.data)[i] = value;
  }
}

#ifdef __CUDACC__
// The two widths have a register each. With one, the load that is skipped would wait for the other.
struct FloatBits {
  float wide;
  uint32_t narrow;

  __device__ __forceinline__ static FloatBits load(Floats array, int64_t i, bool wanted) {
    const bool is_wide = array.dtype == DType::kFloat32;
    const char* at = static_cast<const char*>(array.data) + (i << (is_wide ? 2 : 1));
    FloatBits bits{};
    if (wanted && is_wide) bits.wide = __ldg(reinterpret_cast<const float*>(at));
    if (wanted && !is_wide) bits.narrow = __ldg(reinterpret_cast<const uint16_t*>(at));
    return bits;
  }

  __device__ __forceinline__ float value(DType dtype) const {
    const float other = __uint_as_float(__float_as_uint(wide) + (narrow << 16));
    return dtype == DType::kFloat16 ? __half2float(__ushort_as_half(narrow)) : other;
  }
};

using SampleBits = std::array<FloatBits, 3>;
#endif

// Where a sample's y, x and scale lie. Without data the scale is 1.
struct SampleIndex {
  int64_t y;
  int64_t x;
  int64_t scale;
};

struct SampleArrays {
  Floats positions;
  Floats scales;

  MYOP_INLINE bool has_doubles() const {
    return positions.dtype == DType::kFloat64 || scales.dtype == DType::kFloat64;
  }

#ifdef __CUDACC__
  // Unless there are doubles. Converting only later lets the loads overlap.
  __device__ __forceinline__ SampleBits load_bits(SampleIndex at) const {
    return {FloatBits::load(positions, at.y, true), FloatBits::load(positions, at.x, true),
            FloatBits::load(scales, at.scale, scales.data != nullptr)};
  }

  __device__ __forceinline__ float3 convert(const SampleBits& bits) const {
    return {bits[0].value(positions.dtype), bits[1].value(positions.dtype),
            scales.data != nullptr ? bits[2].value(scales.dtype) : 1};
  }
#endif

  // Returns make(y, x, scale), where y and x have a type that holds them exactly.
  template <class A, class Make>
  MYOP_INLINE Sample<A> read(SampleIndex at, const Make& make) const {
#ifdef __CUDA_ARCH__
    if (std::is_same_v<A, float> && !has_doubles()) {
      const auto [y, x, scale] = convert(load_bits(at));
      return make(y, x, scale);
    }
#endif
    return make(load_double(positions, at.y), load_double(positions, at.x),
                static_cast<A>(scales.data != nullptr ? load_double(scales, at.scale) : 1));
  }

  template <class A>
  MYOP_INLINE void write(SampleIndex at, SampleGradient<A> gradient) const {
    store(positions, at.y, gradient.y);
    store(positions, at.x, gradient.x);
    store(scales, at.scale, gradient.scale);
  }

  MYOP_INLINE bool has_data() const {
    return positions.data != nullptr || scales.data != nullptr;
  }
};

}  // namespace myop::kernels::deform
