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

  // For a position beyond any image. An infinite one then counts for nothing, and a NaN stays one.
  template <class P>
  MYOP_INLINE static Coordinate outside(P position) {
    return {-2, position != position ? static_cast<A>(position) : A{0}};  // NOLINT(misc-redundant-expression)
  }

  // The offset is split before `pixel` is added, so that it keeps its precision anywhere in the image.
  template <class P>
  MYOP_INLINE static Coordinate beside(int pixel, P offset) {
    if (!(std::abs(offset) <= conv::kMaxCoordinate)) return outside(offset);
    const P whole = std::floor(offset);
    return {pixel + static_cast<int>(whole), static_cast<A>(offset - whole)};
  }

  // For a location that spans `size` pixels from 0 to 1.
  template <class P>
  MYOP_INLINE static Coordinate within(int size, P location) {
#ifdef __CUDA_ARCH__
    // The second fma gives what the first rounded off, as doubles would. Most GPUs are slow at those.
    if constexpr (std::is_same_v<P, float>) {
      const float scale = static_cast<float>(size);
      const float position = fmaf(location, scale, -0.5F);
      if (!(fabsf(position) <= conv::kMaxCoordinate)) return outside(location);
      const float whole = floorf(position);
      const float rest = fmaf(location, scale, -0.5F - whole);
      return {static_cast<int>(whole) - (rest < 0), static_cast<A>(rest < 0 ? rest + 1 : rest)};
    }
#endif
    return beside(0, static_cast<double>(location) * size - 0.5);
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

template <class A>
struct Sample {
  int y;  // of corner 0
  int x;
  unsigned inside;  // a bit for each corner that lies in the image
  Bilinear<A> bilinear;

  MYOP_INLINE static Sample of(Coordinate<A> y, Coordinate<A> x, A scale, int height, int width) {
    const auto lies_in = [](unsigned position, unsigned size) { return position < size; };
    const unsigned columns = (lies_in(x.cell, width) ? 1 : 0) | (lies_in(x.cell + 1U, width) ? 2 : 0);
    const unsigned inside =
        (lies_in(y.cell, height) ? columns : 0) | (lies_in(y.cell + 1U, height) ? columns << 2 : 0);
    // A cell far away would overflow an address.
    return {inside != 0 ? y.cell : 0, inside != 0 ? x.cell : 0, inside, {y.fraction, x.fraction, scale}};
  }
};

// How far the corners of a sample lie from corner 0, in elements.
struct CornerSteps {
  int64_t row;
  int64_t column;

  MYOP_INLINE int64_t to(int corner) const { return corner / 2 * row + corner % 2 * column; }
};

// A sample with the places of its first channel: at corner 0 in the source, and in the columns or the result.
template <class A>
struct PlacedSample : Sample<A> {
  int64_t source;
  int64_t target;

  // Or -1.
  MYOP_INLINE int64_t corner(int which, CornerSteps steps) const {
    return (this->inside >> which & 1) != 0 ? source + steps.to(which) : -1;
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
  __device__ __forceinline__ uint3 load_bits(SampleIndex at) const {
    const auto bits = [](Floats array, int64_t i) -> uint32_t {
      return array.dtype == DType::kFloat32 ? __ldg(static_cast<const uint32_t*>(array.data) + i)
                                            : __ldg(static_cast<const uint16_t*>(array.data) + i);
    };
    return {bits(positions, at.y), bits(positions, at.x),
            scales.data != nullptr ? bits(scales, at.scale) : 0};
  }

  __device__ __forceinline__ float3 convert(uint3 bits) const {
    const auto number = [](Floats array, uint32_t word) {
      const float wide = __uint_as_float(word << (array.dtype == DType::kBFloat16 ? 16 : 0));
      return array.dtype == DType::kFloat16 ? __half2float(__ushort_as_half(word)) : wide;
    };
    return {number(positions, bits.x), number(positions, bits.y),
            scales.data != nullptr ? number(scales, bits.z) : 1};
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
