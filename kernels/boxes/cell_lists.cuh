// The points of each cell of each box, in their order. The host never learns how many there are, so each box
// has room for all.
#pragma once

#include "kernels/boxes/list_points.cuh"
#include "kernels/boxes/roiaware.h"

namespace myop::kernels::boxes {

// A cell of more points is too long for one thread.
constexpr int32_t kMaxShortCell = 64;

struct alignas(8) CellRange {
  int32_t count;
  int32_t start;  // within its box's points
};

struct CellLists {
  int32_t size;  // of the cloud
  Divisor<int32_t> cells;
  int32_t* long_count;
  CellRange* ranges;    // [boxes, cells]
  int32_t* points;      // [boxes, size]
  int32_t* long_cells;  // in no order

  __device__ __forceinline__ const int32_t* points_of(int32_t cell, const CellRange& range) const {
    return points + cells.divide(cell) * size + range.start;
  }
};

constexpr int kListThreads = 1024;

// A block for each box sorts its points by counting. `scratch` is [boxes, 2, size].
template <class Real>
__global__ void __launch_bounds__(kListThreads)
    list_cells_kernel(const RoiAwareArgs<Real> args, const CellLists lists, int32_t* scratch,
                      Enclosure<Real>* boxes) {
  __shared__ int32_t used;
  const auto box = Enclosure<Real>::read(args.cloud.values + int64_t{blockIdx.x} * kBoxValues, 0);
  if (threadIdx.x == 0) used = 0, boxes[blockIdx.x] = box;
  int32_t* inside = scratch + int64_t{blockIdx.x} * 2 * lists.size;
  int32_t* ranks = inside + lists.size;
  CellRange* ranges = lists.ranges + blockIdx.x * args.cells;
  const int32_t count = list_points<kListThreads>(box, args.cloud.xyz, lists.size, lists.size, inside);
  __syncthreads();
  // Calls body(place in the list, cell) for each point.
  const auto for_each_point = [&](const auto& body) {
    for (int32_t i = threadIdx.x; i < count; i += kListThreads) body(i, args.cell_of(box, inside[i]));
    __syncthreads();
  };
  for_each_point([&](int32_t i, int32_t cell) { ranks[i] = cell; });

  // One warp counts, so that the ranks within a cell follow the points' order.
  constexpr int kInFlight = 8;
  for (int32_t first = 0; first < count && warp_id() == 0; first += kInFlight * kWarpSize) {
    std::array<int32_t, kInFlight> cells, earlier{};
    std::array<uint32_t, kInFlight> peers;
    const auto place = [&](int j) { return first + j * kWarpSize + lane_id(); };
    MYOP_UNROLL
    for (int j = 0; j < kInFlight; ++j) cells[j] = place(j) < count ? ranks[place(j)] : -1;
    MYOP_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      peers[j] = __match_any_sync(kFullMask, cells[j]);
      if (cells[j] >= 0 && rank_among(peers[j]) == 0)
        earlier[j] = atomicAdd_block(&ranges[cells[j]].count, __popc(peers[j]));
      __syncwarp();
    }
    MYOP_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      const int32_t rank = shuffle(earlier[j], lowest_bit(peers[j])) + rank_among(peers[j]);
      if (cells[j] >= 0) ranks[place(j)] = rank;
    }
  }
  __syncthreads();

  // A cell's first point claims its room. Where that lies changes no result.
  for_each_point([&](int32_t i, int32_t cell) {
    if (ranks[i] != 0) return;
    const int32_t kept = min(ranges[cell].count, args.max_points);
    ranges[cell] = {kept, atomicAdd(&used, kept)};
    if (kept > kMaxShortCell)
      lists.long_cells[atomicAdd(lists.long_count, 1)] = blockIdx.x * args.cells + cell;
  });
  for_each_point([&](int32_t i, int32_t cell) {
    if (ranks[i] < args.max_points)
      lists.points[blockIdx.x * lists.size + ranges[cell].start + ranks[i]] = inside[i];
  });
}

// For boxes that have at most 2^30 cells, and as many pairs with points. It also writes their Enclosures.
template <class Real>
CellLists list_cells(Cuda cuda, const RoiAwareArgs<Real>& args, Enclosure<Real>* boxes) {
  const int64_t pairs = args.cloud.boxes * args.cloud.points;
  const int64_t counters = args.cloud.boxes * args.cells + 1;
  auto* zeros = cuda.workspace.take<CellRange>(counters);
  check(cudaMemsetAsync(zeros, 0, counters * sizeof(CellRange), cuda.stream));
  auto* words = cuda.workspace.take<int32_t>(3 * pairs + pairs / kMaxShortCell);
  const CellLists lists{static_cast<int32_t>(args.cloud.points),
                        Divisor<int32_t>(args.cells),
                        &zeros->count,
                        zeros + 1,
                        words,
                        words + 3 * pairs};
  list_cells_kernel<<<blocks_for(args.cloud.boxes, 1), kListThreads, 0, cuda.stream>>>(args, lists,
                                                                                       words + pairs, boxes);
  return lists;
}

}  // namespace myop::kernels::boxes
