#include <algorithm>
#include <bit>
#include <mutex>
#include <numeric>
#include <vector>

#include "kernels/attention/partition_math.h"
#include "kernels/common/parallel.h"
#include "kernels/common/simd.h"

namespace myop::kernels {
namespace {

// Of the finite points. With none, the least is greater than the most.
struct Bounds {
  Coordinates least{FLT_MAX, FLT_MAX, FLT_MAX};
  Coordinates most{-FLT_MAX, -FLT_MAX, -FLT_MAX};

  MYOP_INLINE void include(const Coordinates& low, const Coordinates& high) {
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      least[axis] = std::min(least[axis], low[axis]);
      most[axis] = std::max(most[axis], high[axis]);
    }
  }
};

Bounds find_bounds(const WindowGrid& grid) {
  Bounds bounds;
  std::mutex mutex;
  parallel_for(grid.points, 3, [&](int64_t begin, int64_t end) {
    Bounds part;
    for (int64_t i = begin; i < end; ++i) {
      const Coordinates point = point_at(grid, i);
      if (is_finite(point)) part.include(point, point);
    }
    const std::lock_guard lock(mutex);
    bounds.include(part.least, part.most);
  });
  return bounds;
}

// Stable, on the bits from `first_bit` up to `end_bit`. The result is in either array.
const uint64_t* radix_sort(uint64_t* keys, uint64_t* spare, int64_t count, int first_bit, int end_bit) {
  constexpr int kMostDigitBits = 12;
  const int digit_bits = ceil_div(end_bit - first_bit, ceil_div(end_bit - first_bit, kMostDigitBits));
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
  std::vector<int64_t> starts;
  for (int bit = first_bit; bit < end_bit; bit += digit_bits) {
    starts.assign(mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++starts[keys[i] >> bit & mask];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
    for (int64_t i = 0; i < count; ++i) spare[starts[keys[i] >> bit & mask]++] = keys[i];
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
  parallel_for(grid.points, 3, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Coordinates point = point_at(grid, i);
      uint64_t window = uint64_t{1} << alone_bit;
      if (is_finite(point)) {
        window = static_cast<uint64_t>(batch_of(args, i) - least_batch) << shifts[3];
        MYOP_UNROLL
        for (int axis = 0; axis < 3; ++axis) {
          const auto number =
              static_cast<int64_t>(window_on_axis(grid, axis, point[axis], bounds.least[axis]));
          window |= static_cast<uint64_t>(number) << shifts[axis];
        }
      }
      keys[i] = window | static_cast<uint64_t>(i);
    }
  });
  const uint64_t point_mask = (uint64_t{1} << shifts[0]) - 1;
  write_results(
      args,
      radix_sort(keys, reinterpret_cast<uint64_t*>(args.offsets), grid.points, shifts[0], alone_bit + 1),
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
  const Coordinates least = find_bounds(args.grid).least;
  parallel_for(args.grid.points, 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) store_bins(args, i, least);
  });
}

}  // namespace myop::kernels
