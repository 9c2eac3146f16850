#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/attention/partition_math.h"
#include "kernels/common/parallel.h"
#include "kernels/common/simd.h"

namespace myop::kernels {
namespace {

// Vectors run along the coordinates as they lie, a stretch of points at a time. What belongs to an axis is
// repeated to match.
constexpr int kStretchPoints = 16;
constexpr int kStretchSize = 3 * kStretchPoints;
using Stretch = std::array<float, kStretchSize>;

Stretch repeated(const Coordinates& values) {
  Stretch stretch;
  for (int i = 0; i < kStretchSize; ++i) stretch[i] = values[i % 3];
  return stretch;
}

// Calls body(first point, points, coordinates). A short stretch is filled up with its first point.
template <class Body>
MYOP_INLINE void for_each_stretch(const WindowGrid& grid, int64_t begin, int64_t end, const Body& body) {
  for (int64_t first = begin; first < end; first += kStretchPoints) {
    const auto count = static_cast<int>(std::min<int64_t>(kStretchPoints, end - first));
    Stretch xyz;
    if (count == kStretchPoints) {
      std::memcpy(xyz.data(), grid.xyz + 3 * first, sizeof(xyz));
    } else {
      xyz = repeated(point_at(grid, first));
      std::copy_n(grid.xyz + 3 * first, 3 * count, xyz.data());
    }
    body(first, count, xyz);
  }
}

// Of the finite points. With none, the least is greater than the most.
struct Bounds {
  Coordinates least{FLT_MAX, FLT_MAX, FLT_MAX};
  Coordinates most{-FLT_MAX, -FLT_MAX, -FLT_MAX};
  bool all_finite = true;

  MYOP_INLINE void include(const Bounds& other) {
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      least[axis] = std::min(least[axis], other.least[axis]);
      most[axis] = std::max(most[axis], other.most[axis]);
    }
    all_finite = all_finite && other.all_finite;
  }
};

Bounds find_bounds(const WindowGrid& grid, int64_t begin, int64_t end) {
  Bounds bounds;
  Stretch least = repeated(bounds.least);
  Stretch most = repeated(bounds.most);
  Stretch zeros{};  // unless a coordinate is not finite
  for_each_stretch(grid, begin, end, [&](int64_t, int, const Stretch& xyz) MYOP_INLINE_LAMBDA {
    for (int i = 0; i < kStretchSize; ++i) {
      least[i] = xyz[i] < least[i] ? xyz[i] : least[i];
      most[i] = xyz[i] > most[i] ? xyz[i] : most[i];
      zeros[i] += 0 * xyz[i];
    }
  });
  bounds.all_finite = zeros == Stretch{};
  for (int i = 0; bounds.all_finite && i < kStretchSize; i += 3) {
    bounds.include({{least[i], least[i + 1], least[i + 2]}, {most[i], most[i + 1], most[i + 2]}});
  }
  for (int64_t i = begin; !bounds.all_finite && i < end; ++i) {
    const Coordinates point = point_at(grid, i);
    if (is_finite(point)) bounds.include({point, point});
  }
  return bounds;
}

Bounds find_bounds(const WindowGrid& grid) {
  Bounds bounds;
  std::mutex mutex;
  parallel_for(grid.points, 1, [&](int64_t begin, int64_t end) {
    const Bounds part = find_bounds(grid, begin, end);
    const std::lock_guard lock(mutex);
    bounds.include(part);
  });
  return bounds;
}

// Stable, on the bits from `first_bit` up to `end_bit`. The result is in either array.
const uint64_t* radix_sort(uint64_t* keys, uint64_t* spare, int64_t count, int first_bit, int end_bit) {
  constexpr int kMostDigitBits = 12;
  if (first_bit == end_bit) return keys;
  const int digit_bits = ceil_div(end_bit - first_bit, ceil_div(end_bit - first_bit, kMostDigitBits));
  const size_t digits = size_t{1} << digit_bits;
  const int threads = useful_threads(count);
  const auto share = ceil_div<int64_t>(count, threads);
  std::vector<int64_t> starts;
  for (int bit = first_bit; bit < end_bit; bit += digit_bits) {
    // Calls body(key, its thread's counter for its digit).
    const auto for_each_key = [&](const auto& body) {
      parallel_tasks(threads, [&, bit, digits, keys](int thread) {
        int64_t* counters = starts.data() + thread * digits;
        const int64_t end = std::min((thread + 1) * share, count);
        for (int64_t i = thread * share; i < end; ++i) body(keys[i], counters[keys[i] >> bit & (digits - 1)]);
      });
    };
    starts.assign(threads * digits, 0);
    for_each_key([](uint64_t, int64_t& counter) { ++counter; });
    int64_t total = 0;
    for (size_t digit = 0; digit < digits; ++digit) {
      for (size_t i = digit; i < starts.size(); i += digits) total += std::exchange(starts[i], total);
    }
    for_each_key([spare](uint64_t key, int64_t& start) { spare[start++] = key; });
    std::swap(keys, spare);
  }
  return keys;
}

// Entry i of the results is written only after key i is read, so the keys may lie in either.
template <class Key, class Point, class SameWindow>
void write_results(const WindowPartitionArgs& args, const Key* keys, const Point& point,
                   const SameWindow& same_window) {
  const int64_t points = args.grid.points;
  int64_t windows = 0;
  Key previous = keys[0];
  for (int64_t i = 0; i < points; ++i) {
    const Key key = keys[i];
    args.order[i] = point(key);
    args.offsets[windows] = i;
    windows += i == 0 || !same_window(previous, key) ? 1 : 0;
    previous = key;
  }
  std::fill(args.offsets + windows, args.offsets + points + 1, points);
}

// The usual case, in which a window's number and a point's index share one word. False if they do not.
bool partition_by_word(const WindowPartitionArgs& args, const Bounds& bounds) {
  const WindowGrid& grid = args.grid;
  const auto width = [](uint64_t most) { return static_cast<int>(std::bit_width(most)); };
  std::array<int, 4> shifts{width(grid.points - 1)};
  for (int axis = 0; axis < 3; ++axis) {
    const float last = window_on_axis(grid, axis, bounds.most[axis], bounds.least[axis]);
    if (last < 0 || last >= 0x1p31F) return false;
    shifts[axis + 1] = shifts[axis] + width(static_cast<uint64_t>(last));
  }
  int64_t least_batch = INT64_MAX;
  int64_t most_batch = INT64_MIN;
  for (int64_t i = 0; i < grid.points; ++i) {
    least_batch = std::min(least_batch, batch_of(args, i));
    most_batch = std::max(most_batch, batch_of(args, i));
  }
  const int alone_bit =
      shifts[3] + width(static_cast<uint64_t>(most_batch) - static_cast<uint64_t>(least_batch));
  if (alone_bit > 63) return false;

  auto* keys = reinterpret_cast<uint64_t*>(args.order);
  parallel_for(grid.points, 3, [=](int64_t begin, int64_t end) {
    const std::array settings{repeated(bounds.least), repeated(grid.shift), repeated(grid.window_size)};
    for_each_stretch(grid, begin, end, [&](int64_t first, int count, const Stretch& xyz) MYOP_INLINE_LAMBDA {
      std::array<int32_t, kStretchSize> numbers;
      for (int i = 0; i < kStretchSize; ++i) {
        const float number = window_number(xyz[i], settings[0][i], settings[1][i], settings[2][i]);
        numbers[i] = static_cast<int32_t>(std::abs(number) < 0x1p31F ? number : 0);
      }
      for (int i = 0; i < count; ++i) {
        uint64_t window = static_cast<uint64_t>(batch_of(args, first + i) - least_batch) << shifts[3];
        MYOP_UNROLL
        for (int axis = 0; axis < 3; ++axis)
          window |= static_cast<uint64_t>(numbers[3 * i + axis]) << shifts[axis];
        if (!bounds.all_finite && !is_finite(point_at(grid, first + i))) window = uint64_t{1} << alone_bit;
        keys[first + i] = window | static_cast<uint64_t>(first + i);
      }
    });
  });
  const uint64_t point_mask = (uint64_t{1} << shifts[0]) - 1;
  write_results(
      args,
      radix_sort(keys, reinterpret_cast<uint64_t*>(args.offsets), grid.points, shifts[0],
                 alone_bit + (bounds.all_finite ? 0 : 1)),
      [=](uint64_t key) { return static_cast<int64_t>(key & point_mask); },
      [=](uint64_t a, uint64_t b) { return (a ^ b) <= point_mask && a >> alone_bit == 0; });
  return true;
}

}  // namespace

template <>
void window_partition(ThisCpu, const WindowPartitionArgs& args) {
  const Bounds bounds = find_bounds(args.grid);
  if (partition_by_word(args, bounds)) return;
  std::vector<WindowKey> keys(args.grid.points);
  for (int64_t i = 0; i < args.grid.points; ++i) keys[i] = WindowKey::of(args, i, bounds.least);
  std::sort(keys.begin(), keys.end());
  write_results(
      args, keys.data(), [](const WindowKey& key) { return key.point(); },
      [](const WindowKey& a, const WindowKey& b) { return a.shares_window_with(b); });
}

template <>
void window_bins(ThisCpu, const WindowBinsArgs& args) {
  const WindowGrid& grid = args.grid;
  const Bounds bounds = find_bounds(grid);
  bool ordinary = bounds.all_finite;
  for (int axis = 0; axis < 3; ++axis) {
    const float windows =
        (bounds.most[axis] - bounds.least[axis] + grid.shift[axis]) / grid.window_size[axis];
    ordinary = ordinary && std::max(windows, grid.window_size[axis] / args.bin_size[axis]) < kSmallQuotient;
  }
  parallel_for(grid.points, 8, [&](int64_t begin, int64_t end) {
    if (!ordinary) {
      for (int64_t i = begin; i < end; ++i) store_bins(args, i, bounds.least);
      return;
    }
    const std::array settings{repeated(bounds.least), repeated(grid.shift), repeated(grid.window_size),
                              repeated(args.bin_size)};
    for_each_stretch(grid, begin, end, [&](int64_t first, int count, const Stretch& xyz) MYOP_INLINE_LAMBDA {
      std::array<int32_t, kStretchSize> bins;
      for (int i = 0; i < kStretchSize; ++i)
        bins[i] = bin_number<true>(xyz[i], settings[0][i], settings[1][i], settings[2][i], settings[3][i]);
      std::copy_n(bins.data(), 3 * count, args.bins + 3 * first);
    });
  });
}

}  // namespace myop::kernels
