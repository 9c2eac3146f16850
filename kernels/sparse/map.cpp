// The CPU's maps need no hash table. Among sorted keys, the neighbours at one tap are sorted too, so each tap
// is a merge.
#include "kernels/sparse/map.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/primitives/sort.h"

namespace myop::kernels::sparse {
namespace {

using primitives::KeysAndValues;

KeysAndValues sorted(AnyCpu cpu, KeysAndValues pairs, int64_t count, const Grid& grid) {
  if (std::is_sorted(pairs.keys, pairs.keys + count)) return pairs;
  return primitives::sort_by_key(cpu, pairs, count, static_cast<int>(std::bit_width(grid.cells())));
}

KeysAndValues take_pairs(AnyCpu cpu, int64_t count) {
  return {cpu.workspace.take<uint64_t>(count), cpu.workspace.take<int32_t>(count)};
}

// The CPU's kernels need no order. This one serves a plan that is moved to a GPU.
void start_plan(const KernelMap& map) {
  *map.repeats = 0;
  std::iota(map.lowest, map.lowest + map.inputs, 0);
  std::iota(map.order, map.order + map.outputs, 0);
  if (!map.submanifold) std::iota(map.reverse_order, map.reverse_order + map.inputs, 0);
}

// The first of keys [0, count) that is not below `key`, found by doubling steps from a guess.
int64_t lower_bound_near(const uint64_t* keys, int64_t count, int64_t guess, uint64_t key) {
  if (guess > 0 && keys[guess - 1] >= key) return std::lower_bound(keys, keys + guess, key) - keys;
  int64_t step = 1;
  for (; guess + step <= count && keys[guess + step - 1] < key; step *= 2) guess += step;
  return std::lower_bound(keys + guess, keys + std::min(guess + step - 1, count), key) - keys;
}

}  // namespace

void submanifold_map(AnyCpu cpu, const Sites& sites, const Window& window, const KernelMap& map) {
  const Grid& grid = sites.grid;
  const int taps = map.taps;
  start_plan(map);
  KeysAndValues pairs = take_pairs(cpu, sites.count);
  int64_t count = 0;
  for (int32_t row = 0; row < sites.count; ++row) {
    const Site site = sites[row];
    if (site.batch < 0) {
      std::fill_n(map.neighbors + int64_t{row} * taps, taps, kPaddingRow);
      continue;
    }
    pairs.keys[count] = grid.key(site);
    pairs.values[count++] = row;
  }
  pairs = sorted(cpu, pairs, count, grid);
  for (int64_t i = 1; i < count; ++i) {
    if (pairs.keys[i] == pairs.keys[i - 1])
      map.lowest[pairs.values[i]] = map.lowest[pairs.values[i - 1]], *map.repeats = 1;
  }

  // The taps along the last axis lie close together, and share a cursor.
  const int line_taps = window.size[kAxes - 1];
  const int32_t gap = window.dilation[kAxes - 1];
  const auto length = static_cast<uint32_t>(grid.shape[kAxes - 1]);
  std::vector<Coordinates> offsets(taps / line_taps);
  std::vector<uint64_t> key_offsets(offsets.size());
  for (size_t line = 0; line < offsets.size(); ++line) {
    offsets[line] = window.offset(static_cast<int>(line) * line_taps + line_taps / 2);
    key_offsets[line] = grid.key({0, offsets[line]});
  }
  parallel_for(count, int64_t{4} * taps, [&](int64_t begin, int64_t end) {
    const uint64_t* keys = pairs.keys;
    std::vector<int64_t> cursors(offsets.size());
    for (int64_t i = begin; i < end; ++i) {
      const int32_t row = pairs.values[i];
      const Site site = sites[row];
      int32_t* entries = map.neighbors + int64_t{row} * taps;
      std::fill_n(entries, taps, kNoNeighbor);
      for (size_t line = 0; line < offsets.size(); ++line) {
        if (!stays_inside(site, offsets[line], grid)) continue;
        int64_t cursor = -1;
        for (int tap = 0; tap < line_taps; ++tap) {
          const int32_t shift = (tap - line_taps / 2) * gap;
          if (static_cast<uint32_t>(site.at[kAxes - 1] + shift) >= length) continue;
          const uint64_t key = keys[i] + key_offsets[line] + shift;
          if (cursor < 0) cursor = cursors[line] = lower_bound_near(keys, count, cursors[line], key);
          if (cursor < count && keys[cursor] < key) cursor = lower_bound_near(keys, count, cursor + 1, key);
          if (cursor < count && keys[cursor] == key) entries[line * line_taps + tap] = pairs.values[cursor];
        }
      }
      entries[taps / 2] = row;
    }
  });
}

void strided_map(AnyCpu cpu, const StridedMapArgs& args) {
  const Sites& sites = args.sites;
  const Window& window = args.window;
  std::vector<uint64_t> keys;
  std::vector<int32_t> rows;
  for (int32_t row = 0; row < sites.count; ++row) {
    const Site site = sites[row];
    if (site.batch < 0) continue;
    window.for_each_output(site, args.grid,
                           [&](int, uint64_t key) { keys.push_back(key), rows.push_back(row); });
  }
  const auto count = std::ssize(keys);
  const KeysAndValues pairs = sorted(cpu, {keys.data(), rows.data()}, count, args.grid);
  const auto starts_run = [&](int64_t i) { return i == 0 || pairs.keys[i] != pairs.keys[i - 1]; };
  int64_t outputs = 0;
  for (int64_t i = 0; i < count; ++i) outputs += starts_run(i) ? 1 : 0;

  const StridedResults results = args.allocate(outputs);
  const KernelMap& map = results.map;
  const int64_t taps = map.taps;
  start_plan(map);
  std::fill(std::fill_n(map.neighbors, outputs * taps, kNoNeighbor), map.neighbors + map.outputs * taps,
            kPaddingRow);
  for (int64_t row = outputs; row < map.outputs; ++row)
    args.grid.store({Site::kPadding, {}}, results.indices, row);
  parallel_for(sites.count, taps, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      std::fill_n(map.reverse + row * taps, taps, sites[row].batch < 0 ? kPaddingRow : kNoNeighbor);
  });

  int32_t output = -1;
  Site site{};
  for (int64_t i = 0; i < count; ++i) {
    if (starts_run(i)) args.grid.store(site = args.grid.site(pairs.keys[i]), results.indices, ++output);
    const int32_t input = pairs.values[i];
    const Site other = sites[input];
    const Coordinates& fine = (window.transposed ? site : other).at;
    const Coordinates& coarse = (window.transposed ? other : site).at;
    int64_t tap = 0;
    for (int axis = kAxes - sites.grid.dims; axis < kAxes; ++axis) {
      const int32_t distance = fine[axis] + window.padding[axis] - coarse[axis] * window.stride[axis];
      tap = tap * window.size[axis] +
            (window.dilation[axis] == 1 ? distance : distance / window.dilation[axis]);
    }
    map.reverse[input * taps + tap] = output;
    // The sort is stable, so the lowest row of a site comes first.
    int32_t& entry = map.neighbors[output * taps + tap];
    if (entry < 0) {
      entry = input;
    } else {
      map.lowest[input] = entry, *map.repeats = 1;
    }
  }
}

void list_pairs(AnyCpu, const KernelMap& map) {
  const int taps = map.listed_taps();
  const int threads = useful_threads(map.outputs * taps);
  std::vector<int64_t> cursors(static_cast<size_t>(threads) * taps);
  // Calls body(pair, its thread's cursor for its tap).
  const auto for_each_pair = [&](const auto& body) {
    parallel_tasks(threads, [&](int thread) {
      std::vector own(cursors.begin() + int64_t{thread} * taps, cursors.begin() + int64_t{thread + 1} * taps);
      for (int64_t row = map.outputs * thread / threads; row < map.outputs * (thread + 1) / threads; ++row) {
        const int32_t* entries = map.neighbors + row * map.taps;
        for (int tap = 0; tap < taps; ++tap) {
          if (entries[tap] >= 0 && map.lists(row, tap))
            body(Pair{static_cast<int32_t>(row), entries[tap]}, own[tap]);
        }
      }
      std::copy(own.begin(), own.end(), cursors.begin() + int64_t{thread} * taps);
    });
  };
  for_each_pair([](Pair, int64_t& count) { ++count; });
  int64_t total = 0;
  for (int tap = 0; tap < taps; ++tap) {
    map.pair_offsets[tap] = total;
    for (size_t i = tap; i < cursors.size(); i += taps) total += std::exchange(cursors[i], total);
  }
  std::fill(map.pair_offsets + taps, map.pair_offsets + map.taps + 1, total);
  for_each_pair([pairs = map.pairs](Pair pair, int64_t& cursor) { pairs[cursor++] = pair; });
  std::fill(map.pairs + total, map.pairs + map.pair_capacity, Pair{});
}

}  // namespace myop::kernels::sparse
