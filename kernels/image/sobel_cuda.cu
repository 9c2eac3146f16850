#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/image/sobel.h"
#include "kernels/image/sobel_math.h"

namespace myop::kernels::image {
namespace {

constexpr int kThreads = 128;

// A thread's strip: kWidth columns of kRows rows, down which a window of three rows slides in registers.
// It knows the image's borders only where they are near, so that its arithmetic takes 32 bits.
template <int kWidth>
struct Strip {
  static constexpr int kFar = 64;

  int64_t start;  // of its first pixel
  int64_t stride;
  int above, left, right;  // pixels between it and those borders
  int rows;                // from its first to the image's last, and none for a thread without work

  __device__ __forceinline__ int64_t offset(int y) const {
    return start + min(max(y, -above), rows - 1) * stride;
  }

  // Row y, with kHalo more pixels on either side. The neighbours have those in the cache.
  template <int kHalo, class T>
  __device__ __forceinline__ Pack<T, kWidth + 2 * kHalo> load(const T* array, int y) const {
    const T* first = array + offset(y);
    const Pack<T, kWidth> own = load_pack_if<kWidth>(true, first, 0);
    Pack<T, kWidth + 2 * kHalo> row;
    MYOP_UNROLL
    for (int i = 0; i < kWidth; ++i) row[kHalo + i] = own[i];
    MYOP_UNROLL
    for (int i = 1; i <= kHalo; ++i) {
      const Acc<T> before = load_pack_if<1>(i <= left, first, -i)[0];
      const Acc<T> after = load_pack_if<1>(i <= right, first, kWidth - 1 + i)[0];
      row[kHalo - i] = i <= left ? before : row[kHalo - i + 1];
      row[kHalo + kWidth - 1 + i] = i <= right ? after : row[kHalo + kWidth - 2 + i];
    }
    return row;
  }

  // What the backward pass loads for row y.
  template <class T>
  __device__ __forceinline__ void prefetch_row(const T* image, const T* grad, int y) const {
    ptx::prefetch_l2(image + offset(y + 1));
    ptx::prefetch_l2(grad + offset(y));
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, int y, const Pack<T, kWidth>& pack) const {
    if (y < rows) store_whole_pack(array + start + y * stride, pack);
  }
};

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

  unsigned blocks() const { return blocks_for(planes * down.value * across.value, kThreads); }

  __device__ __forceinline__ Strip<kWidth> own() const {
    const int64_t band = across.divide(global_thread());
    const int64_t plane = down.divide(band);
    const int64_t y = (band - plane * down.value) * kRows;
    const int64_t x = (global_thread() - band * across.value) * kWidth;
    const auto near = [](int64_t pixels) {
      return static_cast<int>(min(pixels, int64_t{Strip<kWidth>::kFar}));
    };
    return {(plane * height + y) * width + x,     width, near(y), near(x), near(width - kWidth - x),
            plane < planes ? near(height - y) : 0};
  }
};

template <class T, int kWidth, int kRows>
__global__ void __launch_bounds__(kThreads)
    sobel_kernel(Strips<kWidth, kRows> strips, const T* image, T* out) {
  const Strip<kWidth> strip = strips.own();
  if (strip.rows == 0) return;
  std::array<Pack<T, kWidth + 2>, kRows + 2> rows;
  MYOP_UNROLL
  for (int y = 0; y < kRows + 2; ++y) rows[y] = strip.template load<1>(image, y - 1);
  MYOP_UNROLL
  for (int y = 0; y < kRows; ++y) {
    Pack<T, kWidth> result;
    MYOP_UNROLL
    for (int x = 0; x < kWidth; ++x)
      result[x] = Slopes<Acc<T>>::at(&rows[y][x], &rows[y + 1][x], &rows[y + 2][x]).magnitude();
    strip.store(out, y, result);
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
__global__ void __launch_bounds__(kThreads)
    sobel_backward_kernel(Strips<kWidth, kRows> strips, const T* image, const T* grad, T* out) {
  using Row = PulledRow<T, kWidth>;
  constexpr int kRowsAhead = 3;  // registers have no room for those
  const Strip<kWidth> strip = strips.own();
  if (strip.rows == 0) return;
  Pack<T, kWidth + 4> above = strip.template load<2>(image, -2);
  Pack<T, kWidth + 4> level = strip.template load<2>(image, -1);
  MYOP_UNROLL
  for (int y = 0; y < kRowsAhead; ++y) strip.prefetch_row(image, grad, y);
  Row older{};
  Row old{};
#pragma unroll 3
  for (int y = -1; y <= kRows; ++y) {
    const Pack<T, kWidth + 4> below = strip.template load<2>(image, y + 1);
    const Pack<T, kWidth + 2> grads = strip.template load<1>(grad, y);
    if (y + kRowsAhead < kRows) strip.prefetch_row(image, grad, y + 1 + kRowsAhead);
    Row fresh;
    MYOP_UNROLL
    for (int x = 0; x < kWidth + 2; ++x) {
      const auto pulled = Slopes<Acc<T>>::at(&above[x], &level[x], &below[x]).pulled_back(grads[x]);
      fresh.across[x] = pulled.across;
      fresh.down[x] = pulled.down;
    }
    if (strip.left == 0) {
      fresh.across[0] = -fresh.across[1];
      fresh.down[0] = fresh.down[1];
    }
    if (strip.right == 0) {
      fresh.across[kWidth + 1] = -fresh.across[kWidth];
      fresh.down[kWidth + 1] = fresh.down[kWidth];
    }
    if (y == -strip.above) old = fresh.mirrored();
    if (y == strip.rows) fresh = old.mirrored();
    Pack<T, kWidth> result;
    MYOP_UNROLL
    for (int x = 0; x < kWidth; ++x) {
      result[x] = slope_across(&older.across[x], &old.across[x], &fresh.across[x]) +
                  slope_down(&older.down[x], &fresh.down[x]);
    }
    if (y > 0) strip.store(out, y - 1, result);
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
      sobel_kernel<<<strips.blocks(), kThreads, 0, cuda.stream>>>(strips, static_cast<const T*>(args.image),
                                                                  static_cast<T*>(args.out));
    });
  });
}

template <>
void sobel_backward(Cuda cuda, const SobelArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(args.width, [&]<int kWidth>() {
      const Strips<kWidth, 16> strips(args);
      sobel_backward_kernel<<<strips.blocks(), kThreads, 0, cuda.stream>>>(
          strips, static_cast<const T*>(args.image), static_cast<const T*>(args.grad),
          static_cast<T*>(args.out));
    });
  });
}

}  // namespace myop::kernels::image
