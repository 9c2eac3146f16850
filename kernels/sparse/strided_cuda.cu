// Each input puts the keys of its outputs into a hash set. Sorted, those are the output rows, which each
// input then looks up to fill both tables.
#include "kernels/primitives/scan.cuh"
#include "kernels/primitives/sort.h"
#include "kernels/sparse/map.cuh"

namespace myop::kernels::sparse {
namespace {

struct Layer {
  Sites sites;
  Window window;
  Grid grid;
};

// A slot holds a key plus one, so that zeros clear the set and its counters alike.
struct KeySet {
  unsigned long long* slots;
  uint64_t size;
  unsigned long long* count;
  uint32_t* listed;

  // Whether the key is new.
  __device__ __forceinline__ bool insert(uint64_t key) const {
    for (uint64_t slot = __umul64hi(uint64_t{primitives::hash(key)} << 32, size);;
         slot = slot + 1 == size ? 0 : slot + 1) {
      const uint64_t found = atomicCAS(slots + slot, 0, key + 1);
      if (found == 0 || found == key + 1) return found == 0;
    }
  }
};

__global__ void collect_outputs_kernel(const Layer layer, const KeySet set,
                                       const __grid_constant__ Message bad_index) {
  const int64_t row = global_thread();
  int fresh = 0;
  if (row < layer.sites.count) {
    const Site site = layer.sites[row];
    if (site.batch == Site::kOffGrid) fail(bad_index);
    if (site.batch >= 0)
      layer.window.for_each_output(site, layer.grid,
                                   [&](int, uint64_t key) { fresh += set.insert(key) ? 1 : 0; });
  }
  const int total = primitives::block_scan(fresh).total;
  if (threadIdx.x == 0) atomicAdd(set.count, total);
}

constexpr int kSlotsPerThread = 8;

// In no particular order.
__global__ void list_keys_kernel(const KeySet set, uint64_t capacity, uint64_t* keys,
                                 const __grid_constant__ Message overflow) {
  if (*set.count > capacity) {
    if (global_thread() == 0) fail(overflow);
    return;
  }
  uint64_t words[kSlotsPerThread];
  int count = 0;
  MYOP_UNROLL
  for (int i = 0; i < kSlotsPerThread; ++i) {
    const uint64_t slot = (uint64_t{blockIdx.x} * kSlotsPerThread + i) * kBlockSize + threadIdx.x;
    words[i] = slot < set.size ? set.slots[slot] : 0;
    count += words[i] != 0 ? 1 : 0;
  }
  __shared__ uint32_t start;
  const primitives::BlockScan scan = primitives::block_scan(count);
  if (threadIdx.x == 0) start = atomicAdd(set.listed, scan.total);
  __syncthreads();
  uint64_t* to = keys + start + scan.start;
  MYOP_UNROLL
  for (const uint64_t word : words) {
    if (word != 0) *to++ = word - 1;
  }
}

struct Outputs {
  const uint64_t* keys;  // sorted
  const uint32_t* count;
  HashTable table;
  uint32_t* masks;  // of their taps, and then their sort keys

  __device__ __forceinline__ uint64_t operator()(int32_t row) const { return keys[row]; }
};

// Sets the block's rows of a table to kNoNeighbor, or to kPaddingRow where the row's thread says so.
__device__ __forceinline__ void clear_rows(int32_t* table, int64_t rows, int taps, bool padding) {
  const int64_t first = int64_t{blockIdx.x} * kBlockSize;
  const auto entries = static_cast<int>(min(rows - first, int64_t{kBlockSize}) * taps);
  const bool any_real = __syncthreads_or(!padding);
  const int32_t value = any_real ? kNoNeighbor : kPaddingRow;
  int32_t* to = table + first * taps;
  for (int i = threadIdx.x; i < entries / 4; i += kBlockSize)
    reinterpret_cast<int4*>(to)[i] = {value, value, value, value};
  if (threadIdx.x < entries % 4) to[entries - 1 - threadIdx.x] = value;
  __syncthreads();
  if (!any_real || !padding || global_thread() >= rows) return;
  for (int tap = 0; tap < taps; ++tap) table[global_thread() * taps + tap] = kPaddingRow;
}

__global__ void start_outputs_kernel(const Grid grid, const Outputs outputs, const StridedResults results) {
  const int64_t row = global_thread();
  const bool real = row < *outputs.count;
  if (real) outputs.table.insert(outputs.keys[row], static_cast<int32_t>(row), outputs);
  if (row < results.map.outputs)
    grid.store(real ? grid.site(outputs.keys[row]) : Site{Site::kPadding, {}}, results.indices, row);
  if (row < results.map.outputs) outputs.masks[row] = 0;
  if (row == 0) *results.map.repeats = 0;
  clear_rows(results.map.neighbors, results.map.outputs, results.map.taps, !real);
}

// Away from the borders an input's first tap tells all of its taps, so that is its sort key.
__global__ void link_inputs_kernel(const Layer layer, const Outputs outputs, const KernelMap map,
                                   const __grid_constant__ TapMask tap_mask, uint32_t* first_taps) {
  const int64_t row = global_thread();
  const Site site = row < map.inputs ? layer.sites[row] : Site{Site::kPadding, {}};
  clear_rows(map.reverse, map.inputs, map.taps, site.batch < 0);
  if (row >= map.inputs) return;
  int first_tap = map.taps;
  if (site.batch >= 0) {
    layer.window.for_each_output(site, layer.grid, [&](int tap, uint64_t key) {
      const int32_t output = outputs.table.find(key, outputs);
      map.reverse[row * map.taps + tap] = output;
      // Without its sign, kNoNeighbor is the greatest number.
      atomicMin(reinterpret_cast<uint32_t*>(map.neighbors) + int64_t{output} * map.taps + tap,
                static_cast<uint32_t>(row));
      atomicOr(outputs.masks + output, tap_mask.bit(tap));
      first_tap = min(first_tap, tap);
    });
  }
  first_taps[row] = first_tap;
}

// A thread for each input, and for each output.
__global__ void finish_rows_kernel(const KernelMap map, const __grid_constant__ TapMask tap_mask,
                                   const uint32_t* first_taps, uint32_t* sort_keys) {
  if (const int64_t input = global_thread(); input < map.inputs) {
    const uint32_t tap = first_taps[input];
    const auto lowest = tap < map.taps
                            ? map.neighbors[int64_t{map.reverse[input * map.taps + tap]} * map.taps + tap]
                            : static_cast<int32_t>(input);
    map.lowest[input] = lowest;
    if (lowest != input) *map.repeats = 1;
  }
  if (global_thread() < map.outputs)
    sort_keys[global_thread()] = tap_mask.sort_key(sort_keys[global_thread()]);
}

int bits_of(uint64_t greatest) {
  return static_cast<int>(std::bit_width(greatest));
}

}  // namespace

void strided_map(Cuda cuda, const StridedMapArgs& args) {
  const Layer layer{args.sites, args.window, args.grid};
  const int64_t inputs = args.sites.count;
  const unsigned input_blocks = blocks_for(inputs + 1, kBlockSize);
  const uint64_t max_keys = std::min<uint64_t>(inputs * args.window.max_outputs(), args.grid.cells());
  KeySet set{nullptr, max_keys + max_keys / 2 + 1};
  set.slots = cuda.workspace.take<unsigned long long>(static_cast<int64_t>(set.size) + 2);
  set.count = set.slots + set.size;
  set.listed = reinterpret_cast<uint32_t*>(set.count + 1);
  check(cudaMemsetAsync(set.slots, 0, (set.size + 2) * sizeof(uint64_t), cuda.stream));
  collect_outputs_kernel<<<input_blocks, kBlockSize, 0, cuda.stream>>>(layer, set, Message(args.bad_index));

  const int64_t rows = args.capacity >= 0 ? args.capacity : static_cast<int64_t>(read_back(cuda, set.count));
  const StridedResults results = args.allocate(rows);
  const KernelMap& map = results.map;
  auto* keys = cuda.workspace.take<uint64_t>(rows);
  list_keys_kernel<<<blocks_for(static_cast<int64_t>(set.size), kBlockSize * kSlotsPerThread), kBlockSize, 0,
                     cuda.stream>>>(set, rows, keys, Message(args.overflow));
  Outputs outputs{primitives::argsort(cuda, keys, rows, set.listed, bits_of(args.grid.cells()), nullptr),
                  set.listed, HashTable(rows, args.grid.cells())};
  uint32_t* first_taps = take_table(cuda, outputs.table, inputs + rows);
  outputs.masks = first_taps + inputs;
  const TapMask tap_mask(args.window);
  start_outputs_kernel<<<blocks_for(rows + 1, kBlockSize), kBlockSize, 0, cuda.stream>>>(args.grid, outputs,
                                                                                         results);
  link_inputs_kernel<<<input_blocks, kBlockSize, 0, cuda.stream>>>(layer, outputs, map, tap_mask, first_taps);
  finish_rows_kernel<<<std::max(input_blocks, blocks_for(rows, kBlockSize)), kBlockSize, 0, cuda.stream>>>(
      map, tap_mask, first_taps, outputs.masks);
  primitives::argsort(cuda, outputs.masks, rows, nullptr, tap_mask.bits(), map.order);
  primitives::argsort(cuda, first_taps, inputs, nullptr, bits_of(map.taps), map.reverse_order);
}

}  // namespace myop::kernels::sparse
