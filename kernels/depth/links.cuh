// What the kernels without tensor cores share. A block works out the links of a tile of pixels once, and its
// threads then take a few channels of one pixel at a time.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/depth/depth.h"
#include "kernels/depth/links_math.h"

namespace myop::kernels::depth {

template <class A>
struct alignas(16) HeldLink {
  int64_t offset;  // in the source, or -1
  A factor;        // 1 without a link, as pooling counts the padding
};

// kSize consecutive channels of a pixel. Unless kStrided, they are adjacent and aligned.
template <class T, int kSize, bool kStrided>
struct Runs {
  static constexpr int kWidth = kSize;
  using Values = Pack<T, kWidth>;

  // Slots whose loads are in flight together.
  static constexpr int kBatch = kStrided ? 3 : 5;

  // Zeros for an offset of -1.
  __device__ __forceinline__ static Values load(const T* plane, int64_t offset, int64_t channel_stride) {
    if constexpr (kStrided) {
      const T* first = plane + offset;
      Values values;
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = load_pack_if<1>(offset >= 0, first, i * channel_stride)[0];
      return values;
    } else {
      return load_pack_if<kWidth>(offset >= 0, plane, offset);
    }
  }

  __device__ __forceinline__ static void store(T* first, int64_t channel_stride, const Values& values) {
    if constexpr (kStrided) {
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i) first[i * channel_stride] = cast<T>(values[i]);
    } else {
      store_pack(first, values);
    }
  }
};

// What a block's shared memory holds. The links of a kernel that is larger still are worked out at each use.
constexpr int kMostHeldLinks = 2048;
constexpr int kLeastTilePixels = 8;
constexpr int kMostHeldSlots = kMostHeldLinks / kLeastTilePixels;

// Calls `body`, a lambda of the form []<class T, class R>() {...}, with Runs that divide `channels`. They are
// single channels wherever the links are not held.
template <class Body>
void dispatch_runs(const Pass& pass, bool adjacent, int64_t channels, const Body& body) {
  const bool held = pass.sweep.slots() <= kMostHeldSlots;
  dispatch_floating(pass.dtype, [&]<class T>() {
    if (held && adjacent && channels % kMaxWidth<T> == 0)
      return body.template operator()<T, Runs<T, kMaxWidth<T>, false>>();
    if (held && !adjacent && channels % 8 == 0) return body.template operator()<T, Runs<T, 8, true>>();
    body.template operator()<T, Runs<T, 1, true>>();
  });
}

// Loads or stores an aligned pack that may be wider than one instruction.
template <int kWidth, class T>
__device__ __forceinline__ Pack<T, kWidth> load_wide(const T* from) {
  constexpr int kPart = std::min(kWidth, kMaxWidth<T>);
  Pack<T, kWidth> pack;
  MYOP_UNROLL
  for (int first = 0; first < kWidth; first += kPart) {
    const Pack<T, kPart> part = load_pack_if<kPart>(true, from, first);
    memcpy(&pack[first], &part, sizeof(part));
  }
  return pack;
}

template <class T, size_t kWidth>
__device__ __forceinline__ void store_wide(T* to, const std::array<Acc<T>, kWidth>& pack) {
  constexpr int kPart = std::min<int>(kWidth, kMaxWidth<T>);
  MYOP_UNROLL
  for (int first = 0; first < kWidth; first += kPart) {
    Pack<T, kPart> part;
    memcpy(&part, &pack[first], sizeof(part));
    store_pack(to + first, part);
  }
}

// A block takes a tile of pixels, by blockIdx.x, and a share of the runs, by blockIdx.y.
struct Tiling {
  static constexpr int kMostPixels = 128;

  int pixels = kMostPixels;
  bool holds_links;
  int lane_pixels;  // how many consecutive threads take consecutive pixels
  int64_t runs;
  int share;
  dim3 grid;
  size_t shared_bytes;

  Tiling(const Sweep& sweep, int64_t all_runs, int most_lane_pixels, int share_step = 1) : runs(all_runs) {
    constexpr int kBlocksToFillAnSm = 8;
    const int64_t wanted_blocks = multiprocessors() * kBlocksToFillAnSm;
    while (pixels > kLeastTilePixels && pixels * sweep.slots() > kMostHeldLinks) pixels /= 2;
    // Where a thread's neighbours take other channels, small tiles fill the device at no cost.
    while (pixels > std::max(kLeastTilePixels, most_lane_pixels) && pixels * runs > 2 * kBlockSize &&
           sweep.targets.pixels() < pixels * wanted_blocks) {
      pixels /= 2;
    }
    holds_links = pixels * sweep.slots() <= kMostHeldLinks;
    lane_pixels = std::min(most_lane_pixels, pixels);
    shared_bytes = holds_links ? pixels * sweep.slots() * sizeof(HeldLink<double>) : 0;
    grid.x = blocks_for(sweep.targets.pixels(), pixels);
    share_among(wanted_blocks / grid.x, share_step);
  }

  // Splits the runs into up to that many shares, each a multiple of `step`.
  void share_among(int64_t shares, int step = 1) {
    constexpr int64_t kMostShare = 1 << 20;
    const int64_t least = std::min<int64_t>(runs, 2 * kBlockSize / pixels);
    share = static_cast<int>(std::clamp(ceil_div(runs, std::max<int64_t>(shares, 1)), least, kMostShare));
    share = ceil_div(share, step) * step;
    grid.y = blocks_for(runs, share);
  }

  __device__ __forceinline__ int64_t first_run() const { return int64_t{blockIdx.y} * share; }
  __device__ __forceinline__ int own_runs() const {
    return static_cast<int>(min(runs - first_run(), int64_t{share}));
  }
};

// The links of a block's tile: in shared memory if they fit, which kAlwaysHeld promises.
template <class A, bool kAlwaysHeld>
class BlockLinks {
 public:
  // `reciprocals` may be null. The whole block must call this.
  __device__ __forceinline__ BlockLinks(const Pass& pass, const Reciprocals* reciprocals,
                                        const Tiling& tiling, int64_t tile)
      : pass_(pass),
        reciprocals_(reciprocals),
        tiling_(tiling),
        first_(tile * tiling.pixels),
        count_(static_cast<int>(min(pass.sweep.targets.pixels() - first_, int64_t{tiling.pixels}))) {
    const int own = threadIdx.x % tiling.pixels;
    const int part = threadIdx.x / tiling.pixels;
    if (own < count_) {
      const Pixel pixel = pass.sweep.targets.pixel(first_ + own);
      if (part == 0) targets()[own] = pass.target.offset(pixel);
      const auto keep = [&](int slot, const Link<A>& link) {
        shared_array<HeldLink<A>>()[slot * tiling.pixels + own] = hold(pass, reciprocals, link);
      };
      if (tiling.holds_links) for_each_link<A>(pass.sweep, pixel, keep, part, kBlockSize / tiling.pixels);
    }
    __syncthreads();
  }

  __device__ __forceinline__ int pixels() const { return count_; }
  __device__ __forceinline__ int64_t target(int pixel) const { return targets()[pixel]; }

  __device__ __forceinline__ HeldLink<A> at(int pixel, int64_t slot) const {
    if (!kAlwaysHeld && !tiling_.holds_links) return work_out(pass_, reciprocals_, first_ + pixel, slot);
    return shared_array<HeldLink<A>>()[static_cast<int>(slot) * tiling_.pixels + pixel];
  }

  // Calls body(slot, factor, the source's values or else zeros) for a run of a pixel.
  template <class R, class T, class Body>
  __device__ __forceinline__ void for_each_slot(int pixel, const T* plane, const Body& body) const {
    using Index = std::conditional_t<kAlwaysHeld, int, int64_t>;
    const auto slots = static_cast<Index>(pass_.sweep.slots());
#pragma unroll 1
    for (Index first = 0; first < slots; first += R::kBatch) {
      HeldLink<A> links[R::kBatch];
      typename R::Values values[R::kBatch];
      MYOP_UNROLL
      for (int i = 0; i < R::kBatch; ++i) {
        links[i] = first + i < slots ? at(pixel, first + i) : HeldLink<A>{-1, 0};
        values[i] = R::load(plane, links[i].offset, pass_.source.channel_stride);
      }
      MYOP_UNROLL
      for (int i = 0; i < R::kBatch; ++i) {
        if (first + i < slots) body(first + i, links[i].factor, values[i]);
      }
    }
  }

  // Calls body(pixel, run) for this thread's part of the block's work.
  template <class Body>
  __device__ __forceinline__ void for_each_run(const Body& body) const {
    const int runs = tiling_.own_runs();
    const int lanes = tiling_.lane_pixels;
    for (int line = threadIdx.x / lanes;; line += kBlockSize / lanes) {
      const int pixel = line / runs * lanes + threadIdx.x % lanes;
      if (pixel >= count_) break;
      body(pixel, tiling_.first_run() + line % runs);
    }
  }

 private:
  __device__ __forceinline__ static int64_t* targets() {
    __shared__ int64_t offsets[Tiling::kMostPixels];
    return offsets;
  }

  __device__ __forceinline__ static HeldLink<A> hold(const Pass& pass, const Reciprocals* reciprocals,
                                                     const Link<A>& link) {
    if (!link.exists) return {-1, 1};
    A factor = similarity(link.gap);
    if (reciprocals != nullptr) factor *= reciprocals->at<A>(link.source);
    return {pass.source.offset(link.source), factor};
  }

  __device__ __noinline__ static HeldLink<A> work_out(const Pass& pass, const Reciprocals* reciprocals,
                                                      int64_t index, int64_t slot) {
    return hold(pass, reciprocals, link_in_slot<A>(pass.sweep, pass.sweep.targets.pixel(index), slot));
  }

  const Pass& pass_;
  const Reciprocals* reciprocals_;
  const Tiling& tiling_;
  int64_t first_;
  int count_;
};

}  // namespace myop::kernels::depth
