// A warp for each query, whose lanes take consecutive cells of its window.
#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/points/voxel_query.h"

namespace myop::kernels::points {
namespace {

// A lane's cell, which moves on by a warp's width without a division.
class Cursor {
 public:
  __device__ Cursor(const VoxelWindow& window, const std::array<int32_t, 3>& grid) : sizes_(window.sizes) {
    const auto split = [&](int32_t number) -> std::array<int32_t, 3> {
      // Exact for numbers up to a warp's width.
      const auto divide = [](int32_t a, int32_t b) { return static_cast<int32_t>(__fdividef(a + 0.5F, b)); };
      const int32_t line = divide(number, sizes_[2]);
      const int32_t plane = divide(line, sizes_[1]);
      return {plane, line - plane * sizes_[1], number - line * sizes_[2]};
    };
    const auto offset_of = [&](const std::array<int32_t, 3>& cell) {
      return (int64_t{cell[0]} * grid[1] + cell[1]) * grid[2] + cell[2];
    };
    cell_ = split(lane_id());
    step_ = split(kWarpSize);
    offset_ = window.first + offset_of(cell_);
    stride_ = offset_of(step_);
    line_gap_ = grid[2] - sizes_[2];
    plane_gap_ = int64_t{grid[1] - sizes_[1]} * grid[2];
  }

  __device__ __forceinline__ bool is_inside() const { return cell_[0] < sizes_[0]; }
  __device__ __forceinline__ int64_t offset() const { return offset_; }

  __device__ __forceinline__ void advance() {
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) cell_[axis] += step_[axis];
    offset_ += stride_;
    if (cell_[2] >= sizes_[2]) cell_[2] -= sizes_[2], ++cell_[1], offset_ += line_gap_;
    if (cell_[1] >= sizes_[1]) cell_[1] -= sizes_[1], ++cell_[0], offset_ += plane_gap_;
  }

 private:
  std::array<int32_t, 3> sizes_, cell_, step_;
  int64_t offset_, stride_, plane_gap_;
  int32_t line_gap_;
};

template <class Index, class Real>
__global__ void __launch_bounds__(kBlockSize) voxel_query_kernel(const VoxelQueryArgs<Real> args) {
  constexpr int kLoadsInFlight = 4;
  const int64_t query = global_thread() / kWarpSize;
  if (query >= args.queries) return;
  if (!args.has_valid_batch(query)) return fail(kBadVoxelBatch);
  const VoxelWindow window = args.window(query);
  const Position<Real> centre = position_at(args.centres, query);
  int64_t* index = args.index + query * args.k;

  int64_t found = 0;
  bool valid = true;
  if (!window.is_empty()) {
    for (Cursor cursor(window, args.grid); found < args.k && ballot(cursor.is_inside());) {
      std::array<Index, kLoadsInFlight> rows;
      Index common = -1;
      MYOP_UNROLL
      for (Index& row : rows) {
        row = cursor.is_inside() ? __ldg(static_cast<const Index*>(args.table.data) + cursor.offset()) : -1;
        common &= row;
        cursor.advance();
      }
      if (!ballot(common != -1)) continue;
      std::array<bool, kLoadsInFlight> near;
      MYOP_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        valid &= args.is_valid_row(rows[i]);
        near[i] = rows[i] >= 0 && valid && args.is_near(rows[i], centre);
      }
      MYOP_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t hits = ballot(near[i]);
        if (near[i] && found + rank_among(hits) < args.k) index[found + rank_among(hits)] = rows[i];
        found += __popc(hits);
      }
    }
  }
  for (int64_t place = found + lane_id(); place < args.k; place += kWarpSize) index[place] = -1;
  if (!valid) fail(kBadVoxelRow);
}

}  // namespace

template <class Backend, class Real>
const char* voxel_query(Backend cuda, const VoxelQueryArgs<Real>& args) {
  const auto kernel = args.table.wide ? voxel_query_kernel<int64_t, Real> : voxel_query_kernel<int32_t, Real>;
  kernel<<<blocks_for(args.queries * kWarpSize, kBlockSize), kBlockSize, 0, cuda.stream>>>(args);
  return nullptr;
}

template const char* voxel_query(Cuda, const VoxelQueryArgs<float>&);
template const char* voxel_query(Cuda, const VoxelQueryArgs<double>&);

}  // namespace myop::kernels::points
