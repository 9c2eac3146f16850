// Sums a gradient over the rows of each site. The host cannot know whether any site repeats, so this is one
// launch that ends at once if none does.
#include <cooperative_groups.h>

#include <utility>

#include "kernels/primitives/ordered_scatter.cuh"
#include "kernels/sparse/policies.cuh"

namespace myop::kernels::sparse {
namespace {

constexpr int kThreads = 512;
constexpr int kPartColumns = kWarpSize;  // that are summed at once, which bounds the workspace

template <class T>
struct Merge {
  const int32_t* repeats;
  const int32_t* lowest;
  int64_t rows;
  int64_t columns;
  const T* from;
  T* to;
  Acc<T>* sums;

  __device__ __forceinline__ int64_t target(int64_t row) const {
    return static_cast<uint32_t>(lowest[row]) < rows ? lowest[row] : row;
  }

  template <int kWidth>
  __device__ __forceinline__ auto adder(int64_t column) const {
    return [this, column](Pack<T, kWidth>& sum, int64_t row) {
      sum = load_pack<kWidth>(from + row * columns + column);
    };
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) merge_repeats_kernel(const Merge<T> job) {
  if (*job.repeats == 0) return;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t i = global_thread(); i < job.rows * job.columns / gemm::kVectorSize<T>; i += threads)
    reinterpret_cast<Vector*>(job.to)[i] = reinterpret_cast<const Vector*>(job.from)[i];

  for (int64_t column = lane_id(); column - lane_id() < job.columns; column += kPartColumns) {
    // Calls body(lowest row, repeated row) with a column in each lane.
    const auto for_each_repeat = [&](const auto& body) {
      for (int64_t row = global_thread(); row - lane_id() < job.rows; row += threads) {
        const int64_t own_lowest = row < job.rows ? job.target(row) : row;
        for (uint32_t rest = ballot(own_lowest != row); rest != 0; rest &= rest - 1) {
          const int64_t lowest = shuffle(own_lowest, lowest_bit(rest));
          if (column < job.columns) body(lowest, row - lane_id() + lowest_bit(rest));
        }
      }
    };
    const auto sum = [&](int64_t row) { return job.sums + row * kPartColumns + lane_id(); };
    const auto value = [&](int64_t row) {
      return cast<Acc<T>>(__ldg(job.from + row * job.columns + column));
    };
    const auto grid = cooperative_groups::this_grid();
    for_each_repeat([&](int64_t lowest, int64_t) { *sum(lowest) = value(lowest); });
    grid.sync();
    // A run of one site's rows takes one atomic.
    int64_t site = -1;
    Acc<T> run = 0;
    for_each_repeat([&](int64_t lowest, int64_t row) {
      if (site >= 0 && site != lowest) atomicAdd(sum(site), std::exchange(run, 0));
      site = lowest, run += value(row);
    });
    if (site >= 0) atomicAdd(sum(site), run);
    grid.sync();
    for_each_repeat(
        [&](int64_t lowest, int64_t) { job.to[lowest * job.columns + column] = cast<T>(*sum(lowest)); });
    grid.sync();
  }
}

template <class T>
__global__ void round_sums_kernel(const Merge<T> job) {
  if (global_thread() < job.rows * job.columns) job.to[global_thread()] = cast<T>(job.sums[global_thread()]);
}

}  // namespace

Source merge_repeats(Cuda cuda, DType dtype, const KernelMap& map, const Vector* rows, int64_t vectors,
                     bool deterministic) {
  auto* merged = cuda.workspace.take<Vector>(map.inputs * vectors);
  const Workspace::Scope scope(cuda.workspace);
  dispatch_floating(dtype, [&]<class T>() {
    Merge<T> job{map.repeats,
                 map.lowest,
                 map.inputs,
                 vectors * gemm::kVectorSize<T>,
                 reinterpret_cast<const T*>(rows),
                 reinterpret_cast<T*>(merged)};
    const int64_t sums = job.rows * (deterministic ? job.columns : kPartColumns);
    job.sums = cuda.workspace.take<Acc<T>>(sums);
    if (!deterministic) {
      const int64_t blocks = std::min(multiprocessors(), ceil_div<int64_t>(job.rows, kThreads));
      return launch_cooperative(cuda, merge_repeats_kernel<T>, blocks, kThreads, job);
    }
    check(cudaMemsetAsync(job.sums, 0, sums * sizeof(Acc<T>), cuda.stream));
    primitives::ordered_scatter<kMaxWidth<Acc<T>>>(cuda, job, job.rows, job.rows, job.columns, job.sums);
    round_sums_kernel<<<blocks_for(sums, kBlockSize), kBlockSize, 0, cuda.stream>>>(job);
  });
  return {rows, merged, map.repeats};
}

}  // namespace myop::kernels::sparse
