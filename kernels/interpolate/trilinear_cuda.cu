// All three kernels stream the [N, 8, F] array once, so what counts is to move it in long, unbroken pieces.
//
// A block's points are one such piece, and a multiple of 16 bytes whatever F is. It is staged in shared
// memory, where a group of lanes takes each point, a pack of channels to a lane. Only an array that is
// misaligned, or whose points are too large to stage, is read and written in place.
#include <algorithm>

#include "kernels/common/cuda/staging.cuh"
#include "kernels/interpolate/interpolate.h"
#include "kernels/interpolate/point.cuh"

namespace myop::kernels::interpolate {
namespace {

// A thread's share of the work, and its view of the [N, 8, F] array.
template <class T, int kWidth, bool kStaged>
struct Worker {
  using Offset = std::conditional_t<kStaged, int32_t, int64_t>;

  Offset channels;
  int64_t first_point;  // of the block
  int block_points;
  int lanes;
  int lane;
  bool active;
  int local_point;  // an inactive thread shadows the last point, so that it can take part in shuffles
  // The same corner of neighbouring points lies in the same banks of shared memory. So step s of a thread
  // goes to corner s ^ swizzle, with a swizzle that differs between neighbours.
  int swizzle;

  __device__ Worker(const InterpolateArgs& args, int lanes_log2)
      : channels(args.channels),
        first_point(int64_t{blockIdx.x} * (blockDim.x >> lanes_log2)),
        block_points(min(args.count - first_point, int64_t{blockDim.x >> lanes_log2})),
        lanes(1 << lanes_log2),
        lane(threadIdx.x & (lanes - 1)),
        active((threadIdx.x >> lanes_log2) < block_points),
        local_point(active ? threadIdx.x >> lanes_log2 : block_points - 1),
        swizzle(kStaged ? (local_point + local_point / kCorners) % kCorners : 0) {}

  __device__ int64_t point() const { return first_point + local_point; }
  __device__ int block_bytes() const { return block_points * kCorners * channels * sizeof(T); }

  // From the order of the corners to that of the steps, and back.
  template <class A>
  __device__ PerCorner<A> swizzled(PerCorner<A> values) const {
    MYOP_UNROLL
    for (int bit = 1; bit < kCorners; bit *= 2) {
      const PerCorner<A> before = values;
      MYOP_UNROLL
      for (int c = 0; c < kCorners; ++c) values[c] = (swizzle & bit) != 0 ? before[c ^ bit] : before[c];
    }
    return values;
  }

  // The row of this thread's point that a step goes to.
  template <class Element>
  __device__ Element* row(Element* array, int step) const {
    if constexpr (kStaged) return shared_array<T>() + (local_point * kCorners + (step ^ swizzle)) * channels;
    return array + (point() * kCorners + step) * channels;
  }

  // Calls body(f) with the first channel of each of this lane's packs.
  template <class Body>
  __device__ void for_each_pack(const Body& body) const {
#pragma unroll 1
    for (Offset f = lane * kWidth; f < channels; f += lanes * kWidth) body(f);
  }

  __device__ const T* grad(const InterpolateArgs& args) const {
    return static_cast<const T*>(args.grad) + point() * args.grad_stride;
  }

  // Not for a row that all points share: every request would queue at one slice of the cache.
  __device__ void prefetch_grad(const InterpolateArgs& args) const {
    if (kStaged && args.grad_stride != 0) for_each_pack([&](auto f) { ptx::prefetch_l2(grad(args) + f); });
  }

  // Makes the block's rows readable, and returns what meanwhile() computes while they are on their way.
  template <class Meanwhile>
  __device__ auto load_rows(const T* array, const Meanwhile& meanwhile) const {
    if constexpr (kStaged) {
      const StagedLoad load(shared_array<T>(), array + first_point * kCorners * channels, block_bytes());
      const auto result = meanwhile();
      load.wait();
      return result;
    } else {
      return meanwhile();
    }
  }

  __device__ void store_rows(T* array) const {
    if constexpr (kStaged)
      store_staged(array + first_point * kCorners * channels, shared_array<T>(), block_bytes());
  }
};

template <class A>
__device__ __forceinline__ Cell<A> locate(const InterpolateArgs& args, int64_t point) {
  Cell<A> cell;
  with_point_type(args.point_dtype, [&]<class P>() {
    using Real = std::common_type_t<A, Acc<P>>;
    const P* triple = static_cast<const P*>(args.points) + 3 * point;
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) cell[a] = unit_axis<A>(cast<Real>(triple[a]));
  });
  return cell;
}

template <class T, int kWidth, bool kStaged>
__global__ void trilinear_sample_kernel(InterpolateArgs args, int lanes_log2) {
  const Worker<T, kWidth, kStaged> me(args, lanes_log2);
  const T* values = static_cast<const T*>(args.values);
  const auto weights = me.load_rows(
      values, [&] { return me.swizzled(point_weights(args, locate<Acc<T>>(args, me.point()), me.point())); });
  if (!me.active) return;

  T* out = static_cast<T*>(args.out) + me.point() * args.channels;
  me.for_each_pack([&](auto f) {
    PerCorner<Pack<T, kWidth>> packs;
    MYOP_UNROLL
    for (int step = 0; step < kCorners; ++step) packs[step] = load_pack<kWidth>(me.row(values, step) + f);
    Pack<T, kWidth> sums;
    MYOP_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      // A swizzle only swaps the branches of this tree, so a point's result does not depend on its place.
      const auto term = [&](int step) { return rounded_product(weights[step], packs[step][i]); };
      sums[i] = ((term(0) + term(1)) + (term(2) + term(3))) + ((term(4) + term(5)) + (term(6) + term(7)));
    }
    store_pack(out + f, sums);
  });
}

template <class T, int kWidth, bool kStaged>
__global__ void trilinear_splat_kernel(InterpolateArgs args, int lanes_log2) {
  const Worker<T, kWidth, kStaged> me(args, lanes_log2);
  T* out = static_cast<T*>(args.out);
  if (me.active) {
    me.prefetch_grad(args);
    const auto weights = me.swizzled(point_weights(args, locate<Acc<T>>(args, me.point()), me.point()));
    me.for_each_pack([&](auto f) {
      const auto pack = load_pack<kWidth>(me.grad(args) + f);
      MYOP_UNROLL
      for (int step = 0; step < kCorners; ++step) {
        Pack<T, kWidth> share{};
        add_scaled(share, weights[step], pack);
        store_pack(me.row(out, step) + f, share);
      }
    });
  }
  me.store_rows(out);
}

template <class T, int kWidth, bool kStaged>
__global__ void trilinear_point_grad_kernel(InterpolateArgs args, int lanes_log2) {
  const Worker<T, kWidth, kStaged> me(args, lanes_log2);
  const T* values = static_cast<const T*>(args.values);
  const auto cell = me.load_rows(values, [&] {
    me.prefetch_grad(args);
    return locate<Acc<T>>(args, me.point());
  });

  PerCorner<Acc<T>> dots{};
  me.for_each_pack([&](auto f) {
    const auto pack = load_pack<kWidth>(me.grad(args) + f);
    MYOP_UNROLL
    for (int step = 0; step < kCorners; ++step)
      add_dot(dots[step], pack, load_pack<kWidth>(me.row(values, step) + f));
  });
  store_point_grad(args, cell, me.swizzled(dots), me.point(), me.lanes, me.active && me.lane == 0);
}

template <class T, int kWidth, bool kStaged>
struct Variant {};

// `corners` is the [N, 8, F] array and `rows` the [N, F] one. kernel_for(variant) returns the kernel.
template <class KernelFor>
void launch(Cuda cuda, const InterpolateArgs& args, const void* corners, const void* rows,
            const KernelFor& kernel_for) {
  constexpr int64_t kMaxThreads = 128;
  constexpr int64_t kMaxStagedBytes = 32 << 10;
  constexpr int64_t kStagedBytesPerLane = 128;

  dispatch_floating(args.dtype, [&]<class T>() {
    const int width = widest_pack<T>(args.channels, {corners, rows});
    const int64_t point_bytes = kCorners * args.channels * sizeof(T);
    if (point_bytes <= kMaxStagedBytes && reinterpret_cast<uintptr_t>(corners) % kMaxPackBytes == 0) {
      const int lanes_log2 = group_size_log2(ceil_div(point_bytes, kStagedBytesPerLane));
      const int64_t points = std::min(kMaxThreads >> lanes_log2, kMaxStagedBytes / point_bytes);
      dispatch_width<kMaxWidth<T>>(width, [&]<int kWidth>() {
        const auto kernel = kernel_for(Variant<T, kWidth, true>{});
        kernel<<<blocks_for(args.count, points), points << lanes_log2, points * point_bytes, cuda.stream>>>(
            args, lanes_log2);
      });
    } else {
      dispatch_full_or_single<T>(width, [&]<int kWidth>() {
        const int lanes_log2 = group_size_log2(args.channels / kWidth);
        const auto kernel = kernel_for(Variant<T, kWidth, false>{});
        kernel<<<blocks_for(args.count, kBlockSize >> lanes_log2), kBlockSize, 0, cuda.stream>>>(args,
                                                                                                 lanes_log2);
      });
    }
  });
}

}  // namespace

template <>
void trilinear_sample(Cuda cuda, const InterpolateArgs& args) {
  launch(cuda, args, args.values, args.out,
         []<class T, int kWidth, bool kStaged>(Variant<T, kWidth, kStaged>) {
           return trilinear_sample_kernel<T, kWidth, kStaged>;
         });
}

template <>
void trilinear_splat(Cuda cuda, const InterpolateArgs& args) {
  launch(cuda, args, args.out, args.grad, []<class T, int kWidth, bool kStaged>(Variant<T, kWidth, kStaged>) {
    return trilinear_splat_kernel<T, kWidth, kStaged>;
  });
}

template <>
void trilinear_point_grad(Cuda cuda, const InterpolateArgs& args) {
  launch(cuda, args, args.values, args.grad,
         []<class T, int kWidth, bool kStaged>(Variant<T, kWidth, kStaged>) {
           return trilinear_point_grad_kernel<T, kWidth, kStaged>;
         });
}

}  // namespace myop::kernels::interpolate
