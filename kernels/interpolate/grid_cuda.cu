// Each block takes a tile of consecutive points. First a thread for each point finds its vertices and leaves
// them in shared memory; then all threads work through the tile's packs of channels. So a point is located
// once however many channels it has, and neighbours along a ray share their cache lines.
#include <algorithm>

#include "kernels/interpolate/grid_math.h"
#include "kernels/interpolate/interpolate.h"
#include "kernels/interpolate/point.cuh"

namespace myop::kernels::interpolate {
namespace {

constexpr int kThreads = 128;

// Asking for only this many leaves a thread the registers to have all eight corners in flight at once.
template <class Index>
constexpr int kBlocksPerSm = sizeof(Index) == 4 ? 8 : 4;

template <class Index>
struct Tiling {
  int points;            // per block: a power of two, and at most one per thread
  Divisor<Index> packs;  // per point

  // Wide rows get smaller tiles, so that there are still enough blocks to fill the GPU evenly.
  Tiling(int64_t packs, int min_points) : packs(packs) {
    constexpr int kPacksPerThread = 4;
    points = std::bit_floor<uint64_t>(
        std::clamp<int64_t>(kThreads * kPacksPerThread / packs, min_points, kThreads));
  }

  __device__ int64_t first_point() const { return int64_t{blockIdx.x} * points; }
  __device__ int points_here(const InterpolateArgs& args) const {
    return min(args.count - first_point(), int64_t{points});
  }
};

template <class A, class Index, size_t kDims>
struct Located {
  Cell<A, kDims> cell;
  PerAxis<Index, kDims> low_vertex;
  PerCorner<Index, kDims> vertices;
};

template <class A, class Real, class Index, size_t kDims>
__device__ __forceinline__ Located<A, Index, kDims> locate(const InterpolateArgs& args,
                                                           const Grid<Real, Index, kDims>& grid,
                                                           int64_t point) {
  const auto coordinates = load_point<Real, kDims>(args.points, args.point_dtype, point);
  Located<A, Index, kDims> located;
  MYOP_UNROLL
  for (int a = 0; a < kDims; ++a)
    located.cell[a] = grid.axes[a].template locate<A>(coordinates[a], located.low_vertex[a]);
  MYOP_UNROLL
  for (int c = 0; c < kCornersIn<kDims>; ++c) located.vertices[c] = grid.vertex(located.low_vertex, c);
  return located;
}

// A pack of each corner's row, or zeros for a corner outside the grid.
template <class T, int kWidth, size_t kDims, class Index>
__device__ __forceinline__ PerCorner<Pack<T, kWidth>, kDims> load_corners(
    const InterpolateArgs& args, const PerCorner<Index, kDims>& vertices, Index f) {
  PerCorner<Pack<T, kWidth>, kDims> packs;
  MYOP_UNROLL
  for (int c = 0; c < kCornersIn<kDims>; ++c) {
    packs[c] = load_pack_if<kWidth>(vertices[c] >= 0, static_cast<const T*>(args.values),
                                    vertices[c] * static_cast<Index>(args.channels) + f);
  }
  return packs;
}

// Pads what a thread leaves in shared memory to an odd multiple of 16 bytes, against bank conflicts.
template <class Payload>
struct alignas(16) Padded : Payload {
  char padding[(ceil_div<size_t>(sizeof(Payload) + 1, 16) | 1) * 16 - sizeof(Payload)];
};

template <class A, class Index, size_t kDims>
struct SampleStencil {
  PerCorner<Index, kDims> vertices;
  PerCorner<A, kDims> weights;
};

template <class T, int kWidth, class Real, class Index, size_t kDims>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<Index>)
    grid_sample_kernel(InterpolateArgs args, Tiling<Index> tiling, Grid<Real, Index, kDims> grid) {
  using Stencil = SampleStencil<Acc<T>, Index, kDims>;
  auto* stencils = shared_array<Padded<Stencil>>();
  const int points = tiling.points_here(args);
  if (threadIdx.x < points) {
    const int64_t point = tiling.first_point() + threadIdx.x;
    const auto located = locate<Acc<T>>(args, grid, point);
    stencils[threadIdx.x].vertices = located.vertices;
    stencils[threadIdx.x].weights = point_weights(args, located.cell, point);
  }
  __syncthreads();

  T* out = static_cast<T*>(args.out) + tiling.first_point() * args.channels;
#pragma unroll 1
  for (Index item = threadIdx.x; item < points * tiling.packs.value; item += kThreads) {
    const Index i = tiling.packs.divide(item);
    const Stencil stencil = stencils[i];
    const auto corners =
        load_corners<T, kWidth, kDims>(args, stencil.vertices, (item - i * tiling.packs.value) * kWidth);
    Pack<T, kWidth> sum{};
    MYOP_UNROLL
    for (int c = 0; c < kCornersIn<kDims>; ++c) add_scaled(sum, stencil.weights[c], corners[c]);
    store_pack(out + item * kWidth, sum);
  }
}

template <class A, class Index, size_t kDims>
struct PointGradStencil {
  PerCorner<Index, kDims> vertices;
  Cell<A, kDims> cell;
};

// Here the lanes of a point must sum their results, so they form a group of a power of two within a warp.
template <class T, int kWidth, class Real, class Index, size_t kDims>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<Index>)
    grid_point_grad_kernel(InterpolateArgs args, Tiling<Index> tiling, Grid<Real, Index, kDims> grid,
                           int lanes_log2) {
  using Stencil = PointGradStencil<Acc<T>, Index, kDims>;
  auto* stencils = shared_array<Padded<Stencil>>();
  const int points = tiling.points_here(args);
  if (threadIdx.x < points) {
    const auto located = locate<Acc<T>>(args, grid, tiling.first_point() + threadIdx.x);
    stencils[threadIdx.x].vertices = located.vertices;
    stencils[threadIdx.x].cell = located.cell;
  }
  __syncthreads();

  const int lanes = 1 << lanes_log2;
  const int lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
  for (int start = 0; start < points; start += kThreads >> lanes_log2) {
    // A group past the end shadows the last point, so that it can take part in shuffles.
    const int wanted = start + (threadIdx.x >> lanes_log2);
    const int i = min(wanted, points - 1);
    const int64_t point = tiling.first_point() + i;
    const T* grad = static_cast<const T*>(args.grad) + point * args.grad_stride;
    const PerCorner<Index, kDims> vertices = stencils[i].vertices;
    PerCorner<Acc<T>, kDims> dots{};
#pragma unroll 1
    for (Index p = lane; p < tiling.packs.value; p += lanes) {
      const auto pack = load_pack<kWidth>(grad + p * kWidth);
      const auto corners = load_corners<T, kWidth, kDims>(args, vertices, p * kWidth);
      MYOP_UNROLL
      for (int c = 0; c < kCornersIn<kDims>; ++c) add_dot(dots[c], pack, corners[c]);
    }
    store_point_grad(args, stencils[i].cell, dots, point, lanes, wanted == i && lane == 0);
  }
}

// The splat is bound by its atomics, and most of those can be saved. Put each vertex of a cell in the slot
// that the parities of its indices name: the vertices that a cell shares with the next one along a ray
// then keep their slots. A thread follows one slot over a run of points, sums in registers while the vertex
// stays the same, and adds to the grid only when it changes.
template <class A, class Index>
struct alignas(2 * sizeof(Index)) Slot {
  Index vertex;
  A weight;
};

template <class A, class Index, size_t kDims>
struct SplatStencil {
  PerCorner<Slot<A, Index>, kDims> slots;
};

constexpr int kRun = 32;   // points that one thread follows
constexpr int kBatch = 4;  // of which it loads this many at a time

template <class T, int kWidth, class Real, class Index, size_t kDims>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<Index>)
    grid_splat_kernel(InterpolateArgs args, Tiling<Index> tiling, Grid<Real, Index, kDims> grid) {
  using A = Acc<T>;
  auto* stencils = shared_array<Padded<SplatStencil<A, Index, kDims>>>();
  const int points = tiling.points_here(args);
  if (threadIdx.x < points) {
    const int64_t point = tiling.first_point() + threadIdx.x;
    const auto located = locate<A>(args, grid, point);
    const auto weights = point_weights(args, located.cell, point);
    int parities = 0;
    MYOP_UNROLL
    for (const Index low : located.low_vertex) parities = 2 * parities + (low & 1);
    MYOP_UNROLL
    for (int c = 0; c < kCornersIn<kDims>; ++c)
      stencils[threadIdx.x].slots[c ^ parities] = {located.vertices[c], weights[c]};
  } else if (threadIdx.x < tiling.points) {
    MYOP_UNROLL
    for (int c = 0; c < kCornersIn<kDims>; ++c) stencils[threadIdx.x].slots[c] = {-1, 0};
  }
  __syncthreads();

  const auto channels = static_cast<Index>(args.channels);
  const auto grad_stride = static_cast<Index>(args.grad_stride);
#pragma unroll 1
  for (Index item = threadIdx.x; item < ceil_div(points, kRun) * kCornersIn<kDims> * tiling.packs.value;
       item += kThreads) {
    const int walk = tiling.packs.divide(item);
    const Index f = (item - walk * tiling.packs.value) * kWidth;
    const int slot = walk % kCornersIn<kDims>;
    const int first = walk / kCornersIn<kDims> * kRun;
    const T* grad = static_cast<const T*>(args.grad) + tiling.first_point() * args.grad_stride + f;
    A* out = static_cast<A*>(args.out) + f;

    Index vertex = -1;
    Pack<T, kWidth> sum{};
#pragma unroll 1
    for (int i = first; i < first + kRun; i += kBatch) {
      std::array<Pack<T, kWidth>, kBatch> packs;
      MYOP_UNROLL
      for (int j = 0; j < kBatch; ++j)
        packs[j] = load_pack<kWidth>(grad + min(i + j, points - 1) * grad_stride);
      MYOP_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const Slot<A, Index> next = stencils[i + j].slots[slot];
        if (next.vertex != vertex) {
          if (vertex >= 0) atomic_add_pack(out + vertex * channels, sum);
          vertex = next.vertex;
          sum = {};
        }
        add_scaled(sum, next.weight, packs[j]);
      }
    }
    if (vertex >= 0) atomic_add_pack(out + vertex * channels, sum);
  }
}

template <class A, class Real, class Index, size_t kDims>
__global__ void grid_list_corners_kernel(InterpolateArgs args, Grid<Real, Index, kDims> grid,
                                         int64_t* vertices) {
  const int64_t point = global_thread();
  if (point >= args.count) return;
  const auto located = locate<A>(args, grid, point);
  const auto weights = point_weights(args, located.cell, point);
  MYOP_UNROLL
  for (int c = 0; c < kCornersIn<kDims>; ++c) {
    vertices[point * kCornersIn<kDims> + c] = located.vertices[c];
    static_cast<A*>(args.out)[point * kCornersIn<kDims> + c] = weights[c];
  }
}

template <class Stencil, class Index, class Kernel, class... Rest>
void launch_tiles(Cuda cuda, Kernel kernel, const InterpolateArgs& args, const Tiling<Index>& tiling,
                  const Rest&... rest) {
  const size_t shared_bytes = tiling.points * sizeof(Padded<Stencil>);
  kernel<<<blocks_for(args.count, tiling.points), kThreads, shared_bytes, cuda.stream>>>(args, tiling,
                                                                                         rest...);
}

}  // namespace

template <>
void grid_sample(Cuda cuda, const InterpolateArgs& args) {
  dispatch_grid(args, [&]<class T, class Real, class Index, size_t kDims>(
                          const Grid<Real, Index, kDims>& grid) {
    dispatch_width<kMaxWidth<T>>(widest_pack<T>(args.channels, {args.values, args.out}), [&]<int kWidth>() {
      launch_tiles<SampleStencil<Acc<T>, Index, kDims>>(cuda,
                                                        grid_sample_kernel<T, kWidth, Real, Index, kDims>,
                                                        args, Tiling<Index>(args.channels / kWidth, 1), grid);
    });
  });
}

template <>
void grid_splat(Cuda cuda, const InterpolateArgs& args) {
  dispatch_grid(args,
                [&]<class T, class Real, class Index, size_t kDims>(const Grid<Real, Index, kDims>& grid) {
                  const int width = std::min(widest_pack<T>(args.channels, {args.grad}),
                                             widest_pack<Acc<T>>(args.channels, {args.out}));
                  dispatch_width<kMaxWidth<Acc<T>>>(width, [&]<int kWidth>() {
                    launch_tiles<SplatStencil<Acc<T>, Index, kDims>>(
                        cuda, grid_splat_kernel<T, kWidth, Real, Index, kDims>, args,
                        Tiling<Index>(args.channels / kWidth, kRun), grid);
                  });
                });
}

template <>
void grid_point_grad(Cuda cuda, const InterpolateArgs& args) {
  dispatch_grid(args, [&]<class T, class Real, class Index, size_t kDims>(
                          const Grid<Real, Index, kDims>& grid) {
    dispatch_width<kMaxWidth<T>>(widest_pack<T>(args.channels, {args.values, args.grad}), [&]<int kWidth>() {
      const int lanes_log2 = group_size_log2(args.channels / kWidth);
      const Tiling<Index> tiling(args.channels / kWidth, kThreads >> lanes_log2);
      launch_tiles<PointGradStencil<Acc<T>, Index, kDims>>(
          cuda, grid_point_grad_kernel<T, kWidth, Real, Index, kDims>, args, tiling, grid, lanes_log2);
    });
  });
}

void grid_list_corners(Cuda cuda, const InterpolateArgs& args, int64_t* vertices) {
  dispatch_grid(
      args, [&]<class T, class Real, class Index, size_t kDims>(const Grid<Real, Index, kDims>& grid) {
        grid_list_corners_kernel<Acc<T>>
            <<<blocks_for(args.count, kBlockSize), kBlockSize, 0, cuda.stream>>>(args, grid, vertices);
      });
}

}  // namespace myop::kernels::interpolate
