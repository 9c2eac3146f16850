// A block lists the points that a box holds, in their order.
#pragma once

#include "kernels/boxes/shapes_math.h"
#include "kernels/primitives/scan.cuh"

namespace myop::kernels::boxes {

// It passes over the cloud until it has `limit`, and returns how many it has written.
template <int kThreads, class Real>
__device__ __forceinline__ int32_t list_points(const Enclosure<Real>& box, const Real* xyz, int32_t size,
                                               int32_t limit, int32_t* index) {
  constexpr int kRows = 8;
  int32_t found = 0;
  for (int32_t start = 0; start < size && found < limit; start += kRows * kThreads) {
    const int32_t first = start + warp_id() * kRows * kWarpSize + lane_id();
    std::array<uint32_t, kRows> hits;
    int count = 0;
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Real* point = xyz + int64_t{min(first + row * kWarpSize, size - 1)} * 3;
      hits[row] = ballot(box.holds(__ldg(point), __ldg(point + 1), __ldg(point + 2)) &
                         (first + row * kWarpSize < size));
      count += __popc(hits[row]);
    }
    const auto scan = primitives::block_scan_of_warps(count);
    int32_t row_start = found + scan.start;
    found += scan.total;
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (hits[row] == 0) continue;
      const int32_t place = row_start + rank_among(hits[row]);
      if ((hits[row] >> lane_id() & 1) && place < limit) index[place] = first + row * kWarpSize;
      row_start += __popc(hits[row]);
    }
  }
  return min(found, limit);
}

}  // namespace myop::kernels::boxes
