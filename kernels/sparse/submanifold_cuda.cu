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

__global__ void find_neighbors_kernel(const __grid_constant__ Sites sites, const Window window,
                                      const HashTable table, const __grid_constant__ TapMask tap_mask,
                                      const KernelMap map, uint32_t* sort_keys) {
  const int64_t first = first_row_of_warp();
  if (first >= sites.count) return;
  const int rows = static_cast<int>(min(sites.count - first, int64_t{kRowsPerWarp}));
  const Site own = sites[first + min(lane_id(), rows - 1)];
  const uint64_t own_key = sites.grid.key(own);
  uint32_t own_mask = 0;
  for (int first_tap = 0; first_tap < map.taps; first_tap += kWarpSize) {
    const int tap = first_tap + lane_id();
    const Coordinates offset = window.offset(tap);
    const uint64_t key_offset = sites.grid.key({0, offset});
    const uint32_t bit = tap_mask.bit(tap);
    for (int i = 0; i < rows; ++i) {
      const Site site = shuffle(own, i);
      const uint64_t key = shuffle(own_key, i) + key_offset;
      const auto row = static_cast<int32_t>(first + i);
      int32_t entry = site.batch < 0 ? kPaddingRow : kNoNeighbor;
      if (tap < map.taps && site.batch >= 0 && stays_inside(site, offset, sites.grid))
        entry = table.find(key, KeyOfRow{sites});
      if (tap == map.taps / 2) {
        map.lowest[row] = entry < 0 ? row : entry;
        if (entry >= 0 && entry != row) *map.repeats = 1, entry = row;
      }
      if (tap < map.taps) map.neighbors[int64_t{row} * map.taps + tap] = entry;
      const uint32_t mask = warp_or(entry >= 0 ? bit : 0);
      if (lane_id() == i) own_mask |= mask;
    }
  }
  if (lane_id() < rows) sort_keys[first + lane_id()] = tap_mask.sort_key(own_mask);
}

}  // namespace

void submanifold_map(Cuda cuda, const Sites& sites, const Window& window, const KernelMap& map) {
  HashTable table(sites.count, sites.grid.cells());
  uint32_t* sort_keys = take_table(cuda, table, sites.count);
  const TapMask tap_mask(window);
  insert_sites_kernel<<<blocks_for(sites.count + 1, kBlockSize), kBlockSize, 0, cuda.stream>>>(sites, table,
                                                                                               map.repeats);
  find_neighbors_kernel<<<blocks_for_rows(sites.count + 1), kBlockSize, 0, cuda.stream>>>(
      sites, window, table, tap_mask, map, sort_keys);
  primitives::argsort(cuda, sort_keys, sites.count, nullptr, tap_mask.bits(), map.order);
}

}  // namespace myop::kernels::sparse
