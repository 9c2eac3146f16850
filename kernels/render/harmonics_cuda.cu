// A thread for each direction. Its row of harmonics passes through shared memory, so that a block's accesses
// to them are wide and coalesced.
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/render/harmonics_math.h"

namespace myop::kernels::render {
namespace {

constexpr int kThreads = 64;
constexpr int kPack = 4;  // divides a row of an even degree

// Calls body(offset in the block's rows, offset in shared memory, a constant count of elements).
template <class T, class Body>
__device__ __forceinline__ void for_each_pack(int rows, Divisor<int32_t> columns, const Body& body) {
  const auto sweep = [&](auto width) {
    for (int i = threadIdx.x * width(); i < rows * columns.value; i += kThreads * width())
      body(i, i + (columns.value % 2 == 0 ? columns.divide(i) : 0), width);
  };
  if (columns.value % 2 == 0 || rows == kThreads) {
    sweep(std::integral_constant<int, std::min(int{kPack}, int{kMaxWidth<T>})>{});
  } else {
    sweep(std::integral_constant<int, 1>{});
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    harmonics_kernel(HarmonicsArgs args, const __grid_constant__ LegendreSteps<Acc<T>> steps,
                     Divisor<int32_t> columns) {
  using A = Acc<T>;
  const int64_t first = int64_t{blockIdx.x} * kThreads;
  const int rows = static_cast<int>(std::min(args.count - first, int64_t{kThreads}));
  const int64_t row = std::min(global_thread(), args.count - 1);
  const T* from = static_cast<const T*>(args.directions) + 3 * row;
  const Direction<A> direction{cast<A>(from[0]), cast<A>(from[1]), cast<A>(from[2])};
  const auto constant = [](A value) { return value; };
  A* shared = shared_array<A>();
  A* own = shared + threadIdx.x * (columns.value | 1);  // odd, against bank conflicts

  if constexpr (kBackward) {
    const T* grads = static_cast<const T*>(args.grad) + first * columns.value;
    for_each_pack<T>(rows, columns, [&](int offset, int place, auto width) {
      const auto pack = load_pack<width()>(grads + offset);
      MYOP_UNROLL
      for (int i = 0; i < width(); ++i) shared[place + i] = pack[i];
    });
    __syncthreads();
    if (threadIdx.x >= rows) return;
    const Direction<A> sum =
        harmonics_gradient(steps, args.degree, direction, constant, [&](int index) { return own[index]; });
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) static_cast<T*>(args.out)[3 * row + a] = cast<T>(sum[a]);
  } else {
    evaluate_harmonics(steps, args.degree, direction, constant,
                       [&](int index, A value) { own[index] = value; });
    __syncthreads();
    T* out = static_cast<T*>(args.out) + first * columns.value;
    for_each_pack<T>(rows, columns, [&](int offset, int place, auto width) {
      Pack<T, width()> pack;
      MYOP_UNROLL
      for (int i = 0; i < width(); ++i) pack[i] = shared[place + i];
      store_pack(out + offset, pack);
    });
  }
}

}  // namespace

template <>
void harmonics(Cuda cuda, const HarmonicsArgs& args) {
  const int columns = args.degree * args.degree;
  dispatch_floating(args.dtype, [&]<class T>() {
    const auto kernel = args.grad == nullptr ? harmonics_kernel<T, false> : harmonics_kernel<T, true>;
    kernel<<<blocks_for(args.count, kThreads), kThreads, kThreads*(columns | 1) * sizeof(Acc<T>),
             cuda.stream>>>(args, kLegendreSteps<Acc<T>>, Divisor<int32_t>(columns));
  });
}

}  // namespace myop::kernels::render
