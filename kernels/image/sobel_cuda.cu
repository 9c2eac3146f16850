#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/image/sobel.h"
#include "kernels/image/sobel_math.h"

namespace myop::kernels {
namespace {

__device__ __forceinline__ int64_t clamped(int64_t i, int64_t size) {
  return min(max(i, int64_t{0}), size - 1);
}

// A thread's strip: kWidth columns of kRows rows, down which a window of three rows slides in registers.
template <int kWidth, int kRows>
struct Strips {
  int64_t planes;
  int64_t height;
  int64_t width;
  AnyDivisor across;
  AnyDivisor down;

  explicit Strips(const SobelArgs& args)
      : planes(args.planes),
        height(args.height),
        width(args.width),
        across(width / kWidth),
        down(ceil_div<int64_t>(height, kRows)) {}

  unsigned blocks() const { return blocks_for(planes * down.value * across.value, kBlockSize); }

  struct Corner {
    int64_t plane, y, x;
  };

  __device__ __forceinline__ Corner corner() const {
    const int64_t band = across.divide(global_thread());
    const int64_t plane = down.divide(band);
    return {plane, (band - plane * down.value) * kRows, (global_thread() - band * across.value) * kWidth};
  }

  // Row y of the strip, with kHalo more pixels on either side. The neighbours have those in the cache.
  template <int kHalo, class T>
  __device__ __forceinline__ Pack<T, kWidth + 2 * kHalo> load(const T* array, const Corner& at,
                                                              int64_t y) const {
    const T* start = array + (at.plane * height + clamped(y, height)) * width + at.x;
    const int room_left = static_cast<int>(min(at.x, int64_t{kHalo}));
    const int room_right = static_cast<int>(min(width - kWidth - at.x, int64_t{kHalo}));
    const Pack<T, kWidth> own = load_pack_if<kWidth>(true, start, 0);
    Pack<T, kWidth + 2 * kHalo> row;
    MYOP_UNROLL
    for (int i = 0; i < kWidth; ++i) row[kHalo + i] = own[i];
    MYOP_UNROLL
    for (int i = 1; i <= kHalo; ++i) {
      row[kHalo - i] = load_pack_if<1>(true, start, -min(i, room_left))[0];
      row[kHalo + kWidth - 1 + i] = load_pack_if<1>(true, start, kWidth - 1 + min(i, room_right))[0];
    }
    return row;
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Corner& at, int64_t y,
                                        const Pack<T, kWidth>& pack) const {
    if (y < height) store_pack(array + (at.plane * height + y) * width + at.x, pack);
  }
};

template <class T, int kWidth, int kRows>
__global__ void __launch_bounds__(kBlockSize)
    sobel_kernel(Strips<kWidth, kRows> strips, const T* image, T* out) {
  const auto at = strips.corner();
  if (at.plane >= strips.planes) return;
  std::array<Pack<T, kWidth + 2>, kRows + 2> rows;
  MYOP_UNROLL
  for (int y = 0; y < kRows + 2; ++y) rows[y] = strips.template load<1>(image, at, at.y + y - 1);
  MYOP_UNROLL
  for (int y = 0; y < kRows; ++y) {
    Pack<T, kWidth> result;
    MYOP_UNROLL
    for (int x = 0; x < kWidth; ++x)
      result[x] = Slopes<Acc<T>>::at(&rows[y][x], &rows[y + 1][x], &rows[y + 2][x]).magnitude();
    strips.store(out, at, at.y + y, result);
  }
}

// The pulled-back slopes of a row, with a pixel more on either side.
template <class T, int kWidth>
struct PulledRow {
  Pack<T, kWidth + 2> across;
  Pack<T, kWidth + 2> down;

  // What stands in for the row beyond the top or the bottom.
  __device__ __forceinline__ PulledRow mirrored() const {
    PulledRow row = *this;
    MYOP_UNROLL
    for (Acc<T>& value : row.down) value = -value;
    return row;
  }
};

// It recomputes the slopes around its strip, which takes less time than passing them through memory.
template <class T, int kWidth, int kRows>
__global__ void __launch_bounds__(kBlockSize)
    sobel_backward_kernel(Strips<kWidth, kRows> strips, const T* image, const T* grad, T* out) {
  using Row = PulledRow<T, kWidth>;
  const auto at = strips.corner();
  if (at.plane >= strips.planes) return;
  Pack<T, kWidth + 4> above = strips.template load<2>(image, at, at.y - 2);
  Pack<T, kWidth + 4> level = strips.template load<2>(image, at, at.y - 1);
  Row older{};
  Row old{};
#pragma unroll 3
  for (int step = 0; step < kRows + 2; ++step) {
    const int64_t y = at.y + step - 1;
    const Pack<T, kWidth + 4> below = strips.template load<2>(image, at, y + 1);
    const Pack<T, kWidth + 2> grads = strips.template load<1>(grad, at, y);
    Row fresh;
    MYOP_UNROLL
    for (int x = 0; x < kWidth + 2; ++x) {
      const auto pulled = Slopes<Acc<T>>::at(&above[x], &level[x], &below[x]).pulled_back(grads[x]);
      fresh.across[x] = pulled.across;
      fresh.down[x] = pulled.down;
    }
    if (at.x == 0) {
      fresh.across[0] = -fresh.across[1];
      fresh.down[0] = fresh.down[1];
    }
    if (at.x + kWidth == strips.width) {
      fresh.across[kWidth + 1] = -fresh.across[kWidth];
      fresh.down[kWidth + 1] = fresh.down[kWidth];
    }
    if (y == 0) old = fresh.mirrored();
    if (y == strips.height) fresh = old.mirrored();
    Pack<T, kWidth> result;
    MYOP_UNROLL
    for (int x = 0; x < kWidth; ++x) {
      result[x] = slope_across(&older.across[x], &old.across[x], &fresh.across[x]) +
                  slope_down(&older.down[x], &fresh.down[x]);
    }
    if (step >= 2) strips.store(out, at, y - 1, result);
    above = level;
    level = below;
    older = old;
    old = fresh;
  }
}

}  // namespace

template <>
void sobel(Cuda cuda, const SobelArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    dispatch_full_or_single<T>(widest_pack<T>(args.width, {args.image, args.out}), [&]<int kWidth>() {
      const Strips<kWidth, kWidth == 1 ? 8 : 4> strips(args);
      sobel_kernel<<<strips.blocks(), kBlockSize, 0, cuda.stream>>>(strips, static_cast<const T*>(args.image),
                                                                    static_cast<T*>(args.out));
    });
  });
}

template <>
void sobel_backward(Cuda cuda, const SobelArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(args.width, [&]<int kWidth>() {
      const Strips<kWidth, 16> strips(args);
      sobel_backward_kernel<<<strips.blocks(), kBlockSize, 0, cuda.stream>>>(
          strips, static_cast<const T*>(args.image), static_cast<const T*>(args.grad),
          static_cast<T*>(args.out));
    });
  });
}

}  // namespace myop::kernels
