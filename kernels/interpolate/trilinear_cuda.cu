// All three kernels stream the [N, 8, F] array once, so all that counts is to move it in whole cache lines.
//
// A group of lanes shares each point, a pack of channels to a lane. Where a corner's row is long and aligned,
// the lanes reach global memory directly. Where it is short or odd they would touch many lines for few bytes,
// so the block's points pass through shared memory: a point's eight corners are always a multiple of 16
// bytes.
#include <cuda_pipeline.h>

#include <algorithm>

#include "kernels/interpolate/interpolate.h"
#include "kernels/interpolate/point.cuh"

namespace myop::kernels {
namespace {

struct Layout {
  int lanes_log2;  // per point
  // For staging only, in units of 16 bytes. An odd pitch spreads neighbouring points over the banks.
  Divisor<int32_t> point_size;
  int pitch;
};

// A thread's place in the work, and its view of the [N, 8, F] array.
template <class T, bool kStaged>
struct Worker {
  static constexpr Access kAccess = kStaged ? Access::kPlain : Access::kStream;

  const Layout& layout;
  int64_t channels;
  int64_t first_point;  // of the block
  int block_points;
  int lanes;
  int lane;
  bool active;
  int local_point;  // an inactive thread shadows the last point, so that it can take part in shuffles

  __device__ Worker(const InterpolateArgs& args, const Layout& layout)
      : layout(layout),
        channels(args.channels),
        first_point(int64_t{blockIdx.x} * (blockDim.x >> layout.lanes_log2)),
        block_points(min(args.count - first_point, int64_t{blockDim.x >> layout.lanes_log2})),
        lanes(1 << layout.lanes_log2),
        lane(threadIdx.x & (lanes - 1)),
        active((threadIdx.x >> layout.lanes_log2) < block_points),
        local_point(active ? threadIdx.x >> layout.lanes_log2 : block_points - 1) {}

  __device__ int64_t point() const { return first_point + local_point; }

  // Calls body(f, corner_stride) for the first channel of each of this lane's packs.
  template <int kWidth, class Body>
  __device__ void for_each_pack(const Body& body) const {
    using Offset = std::conditional_t<kStaged, int32_t, int64_t>;
    const auto size = static_cast<Offset>(channels);
#pragma unroll 1
    for (Offset f = lane * kWidth; f < size; f += lanes * kWidth) body(f, size);
  }

  template <class Element>
  __device__ Element* corners(Element* array) const {
    if constexpr (kStaged) return reinterpret_cast<T*>(shared_array<uint4>() + local_point * layout.pitch);
    return array + point() * kCorners * channels;
  }

  __device__ void start_loading(const T* array) const {
    if constexpr (kStaged) {
      for_each_staged(array,
                      [](uint4* shared, const T* global) { __pipeline_memcpy_async(shared, global, 16); });
      __pipeline_commit();
    }
  }

  __device__ void finish_loading() const {
    if constexpr (kStaged) {
      __pipeline_wait_prior(0);
      __syncthreads();
    }
  }

  __device__ void finish_storing(T* array) const {
    if constexpr (kStaged) {
      __syncthreads();
#ifdef NO_STCS
      for_each_staged(array,
                      [](const uint4* shared, T* global) { *reinterpret_cast<uint4*>(global) = *shared; });
#else
      for_each_staged(
          array, [](const uint4* shared, T* global) { __stcs(reinterpret_cast<uint4*>(global), *shared); });
#endif
    }
  }

 private:
  template <class Element, class Move>
  __device__ void for_each_staged(Element* array, const Move& move) const {
    Element* block = array + first_point * kCorners * channels;
    const int padding = layout.pitch - layout.point_size.value;
#pragma unroll 4
    for (int i = threadIdx.x; i < block_points * layout.point_size.value; i += blockDim.x) {
      move(shared_array<uint4>() + i + padding * layout.point_size.divide(i), block + i * kMaxWidth<T>);
    }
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
__global__ void trilinear_sample_kernel(InterpolateArgs args, Layout layout) {
  const Worker<T, kStaged> me(args, layout);
  const T* values = static_cast<const T*>(args.values);
  me.start_loading(values);
  const auto weights = point_weights(args, locate<Acc<T>>(args, me.point()), me.point());
  me.finish_loading();
  if (!me.active) return;

  const T* corners = me.corners(values);
  T* out = static_cast<T*>(args.out) + me.point() * args.channels;
  me.template for_each_pack<kWidth>([&](auto f, auto stride) {
    Pack<T, kWidth> sum{};
    MYOP_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      add_scaled(sum, weights[c], load_pack<kWidth, Worker<T, kStaged>::kAccess>(corners + c * stride + f));
    }
    store_pack(out + f, sum);
  });
}

template <class T, int kWidth, bool kStaged>
__global__ void trilinear_splat_kernel(InterpolateArgs args, Layout layout) {
  const Worker<T, kStaged> me(args, layout);
  T* out = static_cast<T*>(args.out);
  if (me.active) {
    const T* grad = static_cast<const T*>(args.grad) + me.point() * args.grad_stride;
    const auto weights = point_weights(args, locate<Acc<T>>(args, me.point()), me.point());
    T* corners = me.corners(out);
    me.template for_each_pack<kWidth>([&](auto f, auto stride) {
      const auto pack = load_pack<kWidth>(grad + f);
      MYOP_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        Pack<T, kWidth> share{};
        add_scaled(share, weights[c], pack);
        store_pack<Worker<T, kStaged>::kAccess>(corners + c * stride + f, share);
      }
    });
  }
  me.finish_storing(out);
}

template <class T, int kWidth, bool kStaged>
__global__ void trilinear_slope_kernel(InterpolateArgs args, Layout layout) {
  const Worker<T, kStaged> me(args, layout);
  const T* values = static_cast<const T*>(args.values);
  me.start_loading(values);
  const auto cell = locate<Acc<T>>(args, me.point());
  me.finish_loading();

  const T* corners = me.corners(values);
  const T* grad = static_cast<const T*>(args.grad) + me.point() * args.grad_stride;
  PerCorner<Acc<T>> dots{};
  me.template for_each_pack<kWidth>([&](auto f, auto stride) {
    const auto pack = load_pack<kWidth>(grad + f);
    MYOP_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      add_dot(dots[c], pack, load_pack<kWidth, Worker<T, kStaged>::kAccess>(corners + c * stride + f));
    }
  });
  store_slope(args, cell, dots, me.point(), me.lanes, me.active && me.lane == 0);
}

template <class T, int kWidth, bool kStaged>
struct Variant {};

// `corners` is the [N, 8, F] array and `rows` the [N, F] one. kernel_for(variant) returns the kernel.
template <class KernelFor>
void launch(Cuda cuda, const InterpolateArgs& args, const void* corners, const void* rows,
            const KernelFor& kernel_for) {
  const int kThreads = knob("T_THREADS", 256);
  const int64_t kShortestDirectRow = knob("T_DIRECT", 128);
  const int64_t kStagedBytesPerLane = knob("T_BYTES", 128);

  dispatch_floating(args.dtype, [&]<class T>() {
    dispatch_full_or_single<T>(widest_pack<T>(args.channels, {corners, rows}), [&]<int kWidth>() {
      const int64_t row_bytes = args.channels * sizeof(T);
      const int64_t point_bytes = kCorners * row_bytes;
      const bool staged = (kWidth == 1 || row_bytes < kShortestDirectRow) &&
                          point_bytes <= kWarpSize * kStagedBytesPerLane &&
                          reinterpret_cast<uintptr_t>(corners) % kMaxPackBytes == 0;

      const int64_t wanted_lanes =
          staged ? ceil_div(point_bytes, kStagedBytesPerLane) : args.channels / kWidth;
      Layout layout{.lanes_log2 =
                        static_cast<int>(std::bit_width(std::min<uint64_t>(wanted_lanes, kWarpSize) - 1))};
      const int block_points = kThreads >> layout.lanes_log2;
      const unsigned blocks = blocks_for(args.count, block_points);
      if (staged) {
        layout.point_size = Divisor<int32_t>(point_bytes / kMaxPackBytes);
        layout.pitch = layout.point_size.value | 1;
        const size_t shared_bytes = block_points * layout.pitch * kMaxPackBytes;
        kernel_for(Variant<T, kWidth, true>{})<<<blocks, kThreads, shared_bytes, cuda.stream>>>(args, layout);
      } else {
        kernel_for(Variant<T, kWidth, false>{})<<<blocks, kThreads, 0, cuda.stream>>>(args, layout);
      }
    });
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
void trilinear_slope(Cuda cuda, const InterpolateArgs& args) {
  launch(cuda, args, args.values, args.grad,
         []<class T, int kWidth, bool kStaged>(Variant<T, kWidth, kStaged>) {
           return trilinear_slope_kernel<T, kWidth, kStaged>;
         });
}

}  // namespace myop::kernels
