// A ball query that finds its points through a dense table of the voxels that hold them (Deng et al. 2021).
#pragma once

#include "kernels/points/clouds_math.h"

namespace myop::kernels::points {

constexpr const char* kBadVoxelBatch =
    "myop::voxel_query: the first column of query_cells must lie in [0, B)";
constexpr const char* kBadVoxelRow = "myop::voxel_query: table must lie in [-1, N)";

// The cells that a query searches, as z, y and x.
struct VoxelWindow {
  int64_t first;  // in the table
  std::array<int32_t, 3> sizes;

  MYOP_INLINE bool is_empty() const { return sizes[0] == 0 || sizes[1] == 0 || sizes[2] == 0; }
};

template <class Real>
struct VoxelQueryArgs {
  static constexpr int64_t kMaxReach = int64_t{1} << 61;

  int64_t points;
  int64_t queries;
  int64_t batch;
  std::array<int32_t, 3> grid;  // at most 2^30 each
  std::array<int64_t, 3> reach;
  int64_t k;
  Real radius2;         // finite
  const Real* xyz;      // [points, 3]
  Indices table;        // [batch, *grid]
  const Real* centres;  // [queries, 3]
  Indices cells;        // [queries, 4]
  int64_t* index;       // [queries, k]

  MYOP_INLINE bool has_valid_batch(int64_t query) const {
    return cells[4 * query] >= 0 && cells[4 * query] < batch;
  }
  MYOP_INLINE bool is_valid_row(int64_t row) const { return row >= -1 && row < points; }
  MYOP_INLINE bool is_near(int64_t row, const Position<Real>& centre) const {
    return distance2(position_at(xyz, row), centre) <= radius2;
  }

  MYOP_INLINE VoxelWindow window(int64_t query) const {
    const auto clamp = [](int64_t value, int64_t low, int64_t high) {
      return min_of(max_of(value, low), high);
    };
    VoxelWindow window{cells[4 * query], {}};
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t cell = clamp(cells[4 * query + 1 + axis], -2 * kMaxReach, 2 * kMaxReach);
      const int64_t low = clamp(cell - reach[axis], 0, grid[axis]);
      window.sizes[axis] = static_cast<int32_t>(clamp(cell + reach[axis] + 1, 0, grid[axis]) - low);
      window.first = window.first * grid[axis] + low;
    }
    return window;
  }
};

// A bad value is found only where it is read. It returns the message on the CPU, and otherwise null.
template <class Backend, class Real>
const char* voxel_query(Backend backend, const VoxelQueryArgs<Real>& args);

}  // namespace myop::kernels::points
