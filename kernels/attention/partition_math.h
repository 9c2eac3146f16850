// The float32 arithmetic of windows and bins. The least point lies exactly on an edge, and trained tables
// depend on the side that it takes, so every step rounds as it does in torch.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/attention/partition.h"

namespace myop::kernels {

using Coordinates = std::array<float, 3>;

MYOP_INLINE Coordinates point_at(const WindowGrid& grid, int64_t i) {
  return {grid.xyz[3 * i], grid.xyz[3 * i + 1], grid.xyz[3 * i + 2]};
}

MYOP_INLINE bool is_finite(const Coordinates& point) {
  return std::abs(point[0]) <= FLT_MAX && std::abs(point[1]) <= FLT_MAX && std::abs(point[2]) <= FLT_MAX;
}

MYOP_INLINE bool is_batch_number(double value) {
  return std::abs(value) < 0x1p63 && value == std::floor(value);
}

MYOP_INLINE int64_t batch_of(const WindowPartitionArgs& args, int64_t i) {
  if (args.floating_batch != nullptr) return static_cast<int64_t>(args.floating_batch[i]);
  return args.batch ? args.batch[i] : 0;
}

// A whole number that is not negative, or infinity.
MYOP_INLINE float window_on_axis(const WindowGrid& grid, int axis, float coordinate, float least) {
  return std::floor((coordinate + grid.shift[axis] - least) / grid.window_size[axis]);
}

// Sorts as (batch, z, y, x, point), for windows of any number. Such floats sort as their 31 bits do.
struct WindowKey {
  static constexpr int kPointBits = 35;
  uint64_t batch;
  uint64_t high;
  uint64_t low;

  static MYOP_INLINE WindowKey of(const WindowPartitionArgs& args, int64_t i, const Coordinates& least) {
    const Coordinates point = point_at(args.grid, i);
    if (!is_finite(point)) return {UINT64_MAX, UINT64_MAX, static_cast<uint64_t>(i)};
    const auto bits = [&](int axis) -> uint64_t {
      return __builtin_bit_cast(uint32_t,
                                std::abs(window_on_axis(args.grid, axis, point[axis], least[axis])));
    };
    const uint64_t x = bits(0);
    return {static_cast<uint64_t>(batch_of(args, i)) ^ (uint64_t{1} << 63),
            bits(2) << 33 | bits(1) << 2 | x >> 29, x << kPointBits | static_cast<uint64_t>(i)};
  }

  MYOP_INLINE int64_t point() const { return static_cast<int64_t>(low & ((uint64_t{1} << kPointBits) - 1)); }

  MYOP_INLINE bool shares_window_with(const WindowKey& other) const {
    return batch == other.batch && high == other.high && (low ^ other.low) >> kPointBits == 0 &&
           high != UINT64_MAX;
  }

  MYOP_INLINE bool operator<(const WindowKey& other) const {
    if (batch != other.batch) return batch < other.batch;
    return high != other.high ? high < other.high : low < other.low;
  }
};

// fmod(a, b) for a >= 0 and b > 0. Doubles give it exactly, and far faster, while the quotient is small.
MYOP_INLINE float positive_remainder(float a, float b) {
  const double quotient = std::floor(static_cast<double>(a) / b);
  return quotient < 0x1p24 ? static_cast<float>(a - quotient * b) : std::fmod(a, b);
}

MYOP_INLINE int32_t bin_on_axis(const WindowBinsArgs& args, int axis, float coordinate, float least) {
  const float inside =
      positive_remainder(coordinate - least + args.grid.shift[axis], args.grid.window_size[axis]);
  const float size = args.bin_size[axis];
  // torch's floor division takes off the remainder, divides, and rounds half down.
  const float quotient = (inside - positive_remainder(inside, size)) / size;
  const float bin = std::floor(quotient) + (quotient - std::floor(quotient) > 0.5F ? 1.F : 0.F);
  return bin < 0x1p31F ? static_cast<int32_t>(bin) : 0;
}

MYOP_INLINE void store_bins(const WindowBinsArgs& args, int64_t i, const Coordinates& least) {
  const Coordinates point = point_at(args.grid, i);
  MYOP_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    args.bins[3 * i + axis] = is_finite(point) ? bin_on_axis(args, axis, point[axis], least[axis]) : 0;
  }
}

}  // namespace myop::kernels
