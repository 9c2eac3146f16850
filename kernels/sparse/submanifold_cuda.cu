#include "kernels/primitives/sort.h"
#include "kernels/sparse/map.cuh"

namespace myop::kernels::sparse {
namespace {

struct KeyOfRow {
  const Sites& sites;

  __device__ __forceinline__ uint64_t operator()(int32_t row) const { return sites.grid.key(sites[row]); }
};

__global__ void insert_sites_kernel(const __grid_constant__ Sites sites, const HashTable table,
                                    int32_t* repeats) {
  const int64_t row = global_thread();
  if (row == 0) *repeats = 0;
  if (row >= sites.count) return;
  const Site site = sites[row];
  if (site.batch == Site::kOffGrid)
    fail("myop::submanifold_map: indices must lie within batch_size and shape");
  if (site.batch >= 0) table.insert(sites.grid.key(site), static_cast<int32_t>(row), KeyOfRow{sites});
}

constexpr int kRowsPerWarp = 16;
constexpr int kRowsAtOnce = 4;

// A warp takes some rows, with a tap in each lane.
template <bool kWholeKeys>
__global__ void __launch_bounds__(kBlockSize, 4)
    find_neighbors_kernel(const __grid_constant__ Sites sites, const Window window, const HashTable table,
                          const __grid_constant__ TapMask tap_mask, const KernelMap map,
                          uint32_t* sort_keys) {
  if (global_thread() / kWarpSize * kRowsPerWarp >= sites.count) return;
  const auto first = static_cast<int32_t>(global_thread() / kWarpSize * kRowsPerWarp);
  const int rows = min(static_cast<int32_t>(sites.count) - first, kRowsPerWarp);
  const Site own = lane_id() < rows ? sites[first + lane_id()] : Site{Site::kPadding, {}};
  const uint64_t own_key = sites.grid.key(own);
  const uint32_t real = ballot(own.batch >= 0);
  const auto key_of = std::get < kWholeKeys ? 0 : 1 > (std::pair(nullptr, KeyOfRow{sites}));
  // Most sites have their whole window on the grid.
  bool inner = true;
  MYOP_UNROLL
  for (int axis = 0; axis < kAxes; ++axis) {
    const int32_t reach = window.size[axis] / 2 * window.dilation[axis];
    inner &= own.at[axis] >= reach && own.at[axis] + reach < sites.grid.shape[axis];
  }
  const uint32_t near_edge = ballot(!inner) & real;

  const int centre = map.taps / 2;
  uint32_t own_mask = 0;
  int32_t lowest = -1;
  for (int tap = lane_id(); tap - lane_id() < map.taps; tap += kWarpSize) {
    const Coordinates offset = window.offset(tap);
    const uint64_t key_offset = sites.grid.key({0, offset});
    const uint32_t bit = tap_mask.bit(tap);
    uint32_t wanted = tap < map.taps ? real : 0;
    for (uint32_t rest = near_edge; rest != 0; rest &= rest - 1) {
      if (!stays_inside(shuffle(own, lowest_bit(rest)), offset, sites.grid))
        wanted &= ~(1U << lowest_bit(rest));
    }
    const bool has_centre = tap / kWarpSize == centre / kWarpSize;
    const int stored_rows = tap < map.taps ? rows : 0;
    int32_t* column = map.neighbors + int64_t{first} * map.taps + tap;
    for (int done = 0; done < rows; done += kRowsAtOnce) {
      std::array<uint64_t, kRowsAtOnce> keys;
      std::array<int32_t, kRowsAtOnce> entries;
      MYOP_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) {
        keys[i] = shuffle(own_key, done + i) + key_offset;
        entries[i] = (real >> (done + i) & 1) != 0 ? kNoNeighbor : kPaddingRow;
      }
      table.find(keys, wanted >> done & ((1U << kRowsAtOnce) - 1), key_of, entries);
      MYOP_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i, column += map.taps) {
        const uint32_t mask = warp_or(entries[i] >= 0 ? bit : 0);
        const int32_t at_centre = shuffle(entries[i], centre % kWarpSize);
        if (lane_id() == done + i) own_mask |= mask, lowest = has_centre ? at_centre : lowest;
        const int32_t entry = tap == centre && entries[i] >= 0 ? first + done + i : entries[i];
        if (done + i < stored_rows) *column = entry;
      }
    }
  }
  if (lane_id() >= rows) return;
  const int32_t row = first + lane_id();
  sort_keys[row] = tap_mask.sort_key(own_mask);
  map.lowest[row] = lowest < 0 ? row : lowest;
  if (lowest >= 0 && lowest != row) *map.repeats = 1;
}

}  // namespace

void submanifold_map(Cuda cuda, const Sites& sites, const Window& window, const KernelMap& map) {
  HashTable table(sites.count, sites.grid.cells());
  uint32_t* sort_keys = take_table(cuda, table, sites.count);
  const TapMask tap_mask(window);
  insert_sites_kernel<<<blocks_for(sites.count + 1, kBlockSize), kBlockSize, 0, cuda.stream>>>(sites, table,
                                                                                               map.repeats);
  const auto find_neighbors =
      table.has_whole_keys() ? find_neighbors_kernel<true> : find_neighbors_kernel<false>;
  find_neighbors<<<blocks_for(sites.count + 1, kBlockSize / kWarpSize * kRowsPerWarp), kBlockSize, 0,
                   cuda.stream>>>(sites, window, table, tap_mask, map, sort_keys);
  primitives::argsort(cuda, sort_keys, sites.count, nullptr, tap_mask.bits(), map.order);
}

}  // namespace myop::kernels::sparse
