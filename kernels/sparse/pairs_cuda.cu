// Compacts a table into a list of pairs for each tap: a count for each tap and group of rows, a scan, and a
// fill.
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/primitives/scan.h"
#include "kernels/sparse/map.h"

namespace myop::kernels::sparse {
namespace {

constexpr int kGroupRows = kWarpSize;

// `starts` is [1 + listed taps x groups]. A warp takes a group, with a tap in each lane.
template <bool kFill>
__global__ void list_pairs_kernel(const KernelMap map, int64_t groups, int64_t* starts) {
  const int64_t group = global_thread() / kWarpSize;
  auto first = static_cast<int32_t>(min(group, groups) * kGroupRows);
  const int taps = map.listed_taps();
  for (int tap = lane_id(); group < groups && tap < taps; tap += kWarpSize) {
    ptx::opaque(first);  // or this loop keeps every row's address in registers
    const int32_t* column = map.neighbors + int64_t{first} * map.taps + tap;
    const int rows = static_cast<int>(map.outputs) - first;
    int32_t entries[kGroupRows];
    MYOP_UNROLL
    for (int i = 0; i < kGroupRows; ++i, column += map.taps) entries[i] = i < rows ? *column : kNoNeighbor;
    const bool repeats = *map.repeats != 0;
    int64_t cursor = kFill ? starts[tap * groups + group] : 0;
    MYOP_UNROLL
    for (int i = 0; i < kGroupRows; ++i) {
      if (entries[i] < 0 || (repeats && !map.lists(first + i, tap))) continue;
      if constexpr (kFill) map.pairs[cursor] = {first + i, entries[i]};
      ++cursor;
    }
    if constexpr (!kFill) starts[tap * groups + group + 1] = cursor;
  }
  if constexpr (kFill) {
    const int64_t threads = int64_t{gridDim.x} * kBlockSize;
    for (int64_t tap = global_thread(); tap <= map.taps; tap += threads)
      map.pair_offsets[tap] = starts[min(tap, int64_t{taps}) * groups];
    // Like any result, a plan is the same in every run.
    for (int64_t i = starts[taps * groups] + global_thread(); i < map.pair_capacity; i += threads)
      map.pairs[i] = {};
  } else if (global_thread() == 0) {
    starts[0] = 0;
  }
}

}  // namespace

void list_pairs(Cuda cuda, const KernelMap& map) {
  const Workspace::Scope scope(cuda.workspace);
  const auto groups = std::max<int64_t>(ceil_div<int64_t>(map.outputs, kGroupRows), 1);
  const int64_t counts = 1 + map.listed_taps() * groups;
  auto* starts = cuda.workspace.take<int64_t>(counts);
  const unsigned blocks = blocks_for(groups * kWarpSize, kBlockSize);
  list_pairs_kernel<false><<<blocks, kBlockSize, 0, cuda.stream>>>(map, groups, starts);
  primitives::inclusive_sum(cuda, starts, counts);
  list_pairs_kernel<true><<<blocks, kBlockSize, 0, cuda.stream>>>(map, groups, starts);
}

}  // namespace myop::kernels::sparse
