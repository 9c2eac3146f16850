#include "kernels/points/voxel_query.h"

#include <algorithm>
#include <atomic>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/simd.h"

namespace myop::kernels::points {
namespace {

// False if it meets a row that is not valid.
template <class Index, class Real>
bool search_window(const VoxelQueryArgs<Real>& args, int64_t query) {
  const VoxelWindow window = args.window(query);
  const Position<Real> centre = position_at(args.centres, query);
  int64_t* index = args.index + query * args.k;
  std::fill_n(index, args.k, -1);
  if (window.is_empty()) return true;
  int64_t found = 0;
  for (int64_t z = 0; z < window.sizes[0]; ++z) {
    for (int64_t y = 0; y < window.sizes[1]; ++y) {
      const Index* line =
          static_cast<const Index*>(args.table.data) + window.first + (z * args.grid[1] + y) * args.grid[2];
      // Most lines are empty, which shows without a branch for each cell.
      Index common = -1;
      for (int32_t x = 0; x < window.sizes[2]; ++x) common &= line[x];
      if (common == -1) continue;
      for (int32_t x = 0; x < window.sizes[2]; ++x) {
        if (!args.is_valid_row(line[x])) return false;
        if (line[x] < 0 || !args.is_near(line[x], centre)) continue;
        index[found++] = line[x];
        if (found == args.k) return true;
      }
    }
  }
  return true;
}

}  // namespace

template <class Backend, class Real>
const char* voxel_query(Backend, const VoxelQueryArgs<Real>& args) {
  constexpr int64_t kWorkPerQuery = 512;
  const auto search = args.table.wide ? search_window<int64_t, Real> : search_window<int32_t, Real>;
  std::atomic<const char*> fault = nullptr;
  parallel_for(args.queries, kWorkPerQuery, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      if (!args.has_valid_batch(query)) {
        fault = kBadVoxelBatch;
      } else if (!search(args, query)) {
        fault = kBadVoxelRow;
      }
    }
  });
  return fault;
}

template const char* voxel_query(ThisCpu, const VoxelQueryArgs<float>&);
template const char* voxel_query(ThisCpu, const VoxelQueryArgs<double>&);

}  // namespace myop::kernels::points
