// The backward pass of bilinear samples, for both operators.
//
// One atomic for each corner would cost more than all the rest. But neighbouring samples share pixels, so a
// block sorts a tile of them by cell, and a few lanes then follow a span of that order. They keep four pixels
// and the sums for them in registers, and issue an atomic only when they leave one. Corners are named by the
// parity of their row and column, so a step into the next cell keeps two of them in place.
//
// `Tiles` has `count` tiles of `size` slots, and at(index) gives one, with these members:
//
//   bool has(slot)                       whether the slot holds a sample
//   Sample<A> read<A>(slot)
//   uint32_t target(slot)                its row of Features::targets
//   write(slot, SampleGradient<A>)
//   int64_t source_offset(), target_offset()   of the tile's first channel, at pixel 0 and in row 0
//   int width()                          of the image
//   int pitch()                          y * pitch + x tells most of the tile's cells apart, modulo kBuckets
#pragma once

#include <utility>

#include "kernels/common/cuda/warp.cuh"
#include "kernels/deform/gather.cuh"
#include "kernels/primitives/ordered_scatter.cuh"
#include "kernels/primitives/scan.cuh"

namespace myop::kernels::deform {

// The channels of the samples.
struct Features {
  int channels;   // of one sample
  Source source;  // without data if neither a gradient to the samples nor `refill` is wanted
  void* sums;     // in the source's layout, or null
  void* targets;  // the gradient to the samples' values, in slices of consecutive channels
  int64_t row_stride;
  int slice;
  int64_t slice_stride;
  bool refill;           // whether to overwrite those with the values
  bool wants_gradients;  // to the samples' positions or scales

  template <class T>
  __device__ __forceinline__ Rows<const T> source_rows(int64_t offset, int channel) const {
    return {static_cast<const T*>(source.data) + offset + channel * source.channel_stride,
            source.pixel_stride};
  }

  template <class A>
  __device__ __forceinline__ Rows<A> sum_rows(int64_t offset, int channel) const {
    return {static_cast<A*>(sums) + offset + channel * source.channel_stride, source.pixel_stride};
  }

  template <class T>
  __device__ __forceinline__ Rows<T> target_rows(int64_t offset, int channel) const {
    const int whole = channel < slice ? 0 : channel / slice;
    return {static_cast<T*>(targets) + offset + whole * (slice_stride - slice) + channel, row_stride};
  }
};

constexpr int kBuckets = 2048;
constexpr int kBackwardBlocksPerSm = 3;

template <class A>
constexpr int kMaxTileSize = 4096 / sizeof(A);

// Calls `body`, a lambda of the form []<class T, class V>() {...}, with Vectors that divide a slice.
template <int kMaxChannels, class Body>
void dispatch_vectors(DType dtype, const Features& features, const Body& body) {
  dispatch_floating(dtype, [&]<class T>() {
    constexpr int kWidth = std::min(kMaxChannels, kMaxWidth<T>);
    if (features.slice % kWidth != 0) return body.template operator()<T, Vectors<T, 1, true>>();
    if (features.source.channel_stride != 1) return body.template operator()<T, Vectors<T, kWidth, true>>();
    body.template operator()<T, Vectors<T, kWidth, false>>();
  });
}

// How many of each plane's `items` a tile takes, so that the tiles fill the device a whole number of times.
inline int items_in_tile(int64_t items, int64_t planes, int min_items, int max_items) {
  const int64_t at_once = multiprocessors() * kBackwardBlocksPerSm;
  const int64_t waves = ceil_div(planes * ceil_div<int64_t>(items, max_items), at_once);
  const int64_t size = std::max<int64_t>(ceil_div(items, waves * at_once / planes), min_items);
  return static_cast<int>(std::min<int64_t>({size, max_items, items}));
}

// Below this a tile's lanes would have too few samples to repay the sort.
inline int min_tile_size(const Features& features) {
  return 4 * kBlockSize >> group_size_log2(ceil_div<int64_t>(features.channels, 4));
}

// With its corners in the order of their parity.
template <class A>
struct alignas(16) SortedSample {
  CornerPixels pixels;
  Bilinear<A> bilinear;
  uint32_t target;
};

// Where a thread's sample went, and along which axes its corners were swapped.
struct SortedPlace {
  int position : 30;  // or -1
  unsigned swapped : 2;
};

template <class A>
using SortedPlaces = std::array<SortedPlace, kMaxTileSize<A> / kBlockSize>;

// No more than a tile needs, since what is left serves L1.
template <class A>
struct BackwardShared {
  using Dots = std::array<A, kCorners>;

  SortedSample<A>* sorted;
  int* buckets;
  Dots* dots;  // in place of the buckets

  __device__ __forceinline__ explicit BackwardShared(int size)
      : sorted(shared_array<SortedSample<A>>()),
        buckets(reinterpret_cast<int*>(sorted + size)),
        dots(reinterpret_cast<Dots*>(sorted + size)) {}

  static int bytes(int size) {
    return size * sizeof(SortedSample<A>) + std::max(kBuckets * sizeof(int), size * sizeof(Dots));
  }
};

// A counting sort. Cells that share a bucket may mix, which only costs time. Returns the number of samples.
template <class A, class Tile>
__device__ __forceinline__ int sort_by_cell(const Tile& tile, const BackwardShared<A>& shared,
                                            SortedPlaces<A>& places) {
  constexpr int kOwnSamples = kMaxTileSize<A> / kBlockSize;
  struct alignas(16) Buckets : std::array<int, kBuckets / kBlockSize> {};
  Buckets& own_buckets = reinterpret_cast<Buckets*>(shared.buckets)[threadIdx.x];
  own_buckets = {};
  __syncthreads();

  SortedSample<A> samples[kOwnSamples];
  int bucket[kOwnSamples];
  MYOP_UNROLL
  for (int i = 0; i < kOwnSamples; ++i) {
    const int slot = i * kBlockSize + threadIdx.x;
    places[i] = {-1, 0};
    if (!tile.has(slot)) continue;
    const Sample<A> sample = tile.template read<A>(slot);
    const uint32_t swapped = (sample.y & 1) * 2 + (sample.x & 1);
    const auto [y, x, scale] = sample.bilinear;
    samples[i].bilinear = {swapped & 2 ? 1 - y : y, swapped & 1 ? 1 - x : x, scale};
    samples[i].target = tile.target(slot);
    MYOP_UNROLL
    for (int corner = 0; corner < kCorners; ++corner)
      samples[i].pixels[corner] = sample.corner(corner ^ swapped, tile.width());
    // Those outside the image must not come between a cell's own.
    bucket[i] = sample.inside == 0 ? 0 : ((sample.y + 1U) * tile.pitch() + sample.x + 2U) % kBuckets;
    places[i] = {atomicAdd(shared.buckets + bucket[i], 1), swapped};
  }
  __syncthreads();

  Buckets starts = own_buckets;
  int own_total = 0;
  MYOP_UNROLL
  for (int& start : starts) own_total += std::exchange(start, own_total);
  const primitives::BlockScan scan = primitives::block_scan(own_total);
  MYOP_UNROLL
  for (int& start : starts) start += scan.start;
  own_buckets = starts;
  __syncthreads();

  MYOP_UNROLL
  for (int i = 0; i < kOwnSamples; ++i) {
    if (places[i].position < 0) continue;
    places[i].position += shared.buckets[bucket[i]];
    shared.sorted[places[i].position] = samples[i];
  }
  __syncthreads();
  return scan.total;
}

// One vector of channels of the pixel that a lane holds for one parity.
template <class T, class V>
struct HeldPixel {
  uint32_t pixel = kNoPixel;
  typename V::Raw values{};
  typename V::Values sums{};

  __device__ __forceinline__ void leave_if(bool leaves, Rows<Acc<T>> all_sums, int64_t channel_stride) const {
    if (leaves && pixel != kNoPixel) V::atomic_add(all_sums[pixel], channel_stride, sums);
  }
};

// Adds up the dot products of a sample's lanes, a power of two. The first exchanges halve what a lane holds.
template <class A>
__device__ __forceinline__ void store_dots(std::array<A, kCorners> dots, int lanes, int lane, bool stores,
                                           bool adds, A* to) {
  const auto put = [&](int corner, A value) {
    if (stores) to[corner] = adds ? to[corner] + value : value;
  };
  const auto fold = [&](A first, A second, int distance) {
    const bool upper = (lane & distance) != 0;
    return (upper ? second : first) + __shfl_xor_sync(kFullMask, upper ? first : second, distance);
  };
  if (lanes >= kCorners) {
    A total = fold(fold(dots[0], dots[1], 1), fold(dots[2], dots[3], 1), 2);
    MYOP_UNROLL
    for (int distance = kCorners; distance < kWarpSize; distance *= 2) {
      const A other = __shfl_xor_sync(kFullMask, total, distance);
      if (distance < lanes) total += other;
    }
    if (lane < kCorners) put(lane, total);
  } else if (lanes == 2) {
    const A above = fold(dots[0], dots[1], 1);
    put(2 + lane, fold(dots[2], dots[3], 1));
    put(lane, above);
  } else {
    put(0, dots[0]), put(1, dots[1]), put(2, dots[2]), put(3, dots[3]);
  }
}

// Takes the samples from `begin` to `end` for the vector at `channel`, in `span` steps.
template <class T, class V, class Tile>
__device__ __forceinline__ void follow_span(const Tile& tile, const Features& features,
                                            const BackwardShared<Acc<T>>& shared, int begin, int end,
                                            int span, int lanes, int channel) {
  using A = Acc<T>;
  using Values = typename V::Values;
  const int64_t stride = features.source.channel_stride;
  const Rows<const T> source = features.source_rows<T>(tile.source_offset(), channel);
  const Rows<A> sums = features.sum_rows<A>(tile.source_offset(), channel);
  const Rows<T> targets = features.target_rows<T>(tile.target_offset(), channel);
  const bool has_channel = channel < features.channels;
  const bool reads = has_channel && features.source.data != nullptr;
  const bool scatters = has_channel && features.sums != nullptr;
  int lane = threadIdx.x & lanes - 1;
  ptx::opaque(lane), ptx::opaque(lanes);

  HeldPixel<T, V> held[kCorners];
  typename V::Raw next_grad{};
  const auto start_loads = [&](const SortedSample<A>& sample) {
    MYOP_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const uint32_t pixel = sample.pixels[corner];
      if (pixel == kNoPixel) held[corner].values = {};
      if (reads && pixel != kNoPixel && pixel != held[corner].pixel)
        held[corner].values = V::load_raw(source[pixel], stride);
    }
    if (has_channel) next_grad = *reinterpret_cast<const typename V::Raw*>(targets[sample.target]);
  };

  // A step uses the corners first, so that the next sample's arrive while it adds to the sums.
  SortedSample<A> sample;
  if (begin < end) sample = shared.sorted[begin], start_loads(sample);
  MYOP_UNROLL
  for (int corner = 0; corner < kCorners; ++corner)
    held[corner].pixel = begin < end ? sample.pixels[corner] : kNoPixel;
#pragma unroll 1
  for (int step = 0; step < span; ++step) {
    const int i = begin + step;
    std::array<A, kCorners> dots{};
    if (i < end) {
      const Values grad = unpack<T, V::kWidth>(next_grad);
      const std::array<A, kCorners> weights = sample.bilinear.weights();
      Values value{};
      MYOP_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        const Values values = unpack<T, V::kWidth>(held[corner].values);
        add_dot(dots[corner], values, grad);
        add_scaled(value, weights[corner], values);
      }
      if (features.refill && has_channel) store_whole_pack(targets[sample.target], value);

      sample = shared.sorted[min(i + 1, end - 1)];
      start_loads(sample);
      MYOP_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        HeldPixel<T, V>& own = held[corner];
        add_scaled(own.sums, weights[corner], grad);
        const bool leaves = own.pixel != sample.pixels[corner];
        own.leave_if(leaves && scatters, sums, stride);
        if (leaves) own.sums = {};
        own.pixel = sample.pixels[corner];
      }
    }
    if (features.wants_gradients)
      store_dots(dots, lanes, lane, i < end, channel >= lanes * V::kWidth, shared.dots[i].data());
  }
  MYOP_UNROLL
  for (const HeldPixel<T, V>& own : held) own.leave_if(scatters, sums, stride);
}

template <class T, class V, class Tiles>
__global__ void __launch_bounds__(kBlockSize, kBackwardBlocksPerSm)
    backward_kernel(const __grid_constant__ Tiles tiles, const __grid_constant__ Features features,
                    int lanes_log2) {
  using A = Acc<T>;
  const BackwardShared<A> shared(tiles.size);
  const auto tile = tiles.at(blockIdx.x);
  SortedPlaces<A> places;
  // The sorted order would fetch short rows from memory a sector at a time.
  if (features.channels * sizeof(T) <= 64) {
    const Rows<T> rows = features.target_rows<T>(tile.target_offset(), 0);
    for (int slot = threadIdx.x; slot < tiles.size; slot += kBlockSize) {
      if (tile.has(slot)) ptx::prefetch_l2(rows[tile.target(slot)]);
    }
  }
  const int count = sort_by_cell(tile, shared, places);

  // An odd span keeps a warp's samples in different banks.
  const int lanes = 1 << lanes_log2;
  const int span = ceil_div(tiles.size << lanes_log2, kBlockSize) | 1;
  const int begin = (threadIdx.x >> lanes_log2) * span;
  for (int first = 0; first < features.channels; first += lanes * V::kWidth) {
    follow_span<T, V>(tile, features, shared, begin, min(begin + span, count), span, lanes,
                      first + (threadIdx.x & lanes - 1) * V::kWidth);
  }

  if (!features.wants_gradients) return;
  __syncthreads();
  MYOP_UNROLL
  for (int i = 0; i < places.size(); ++i) {
    const SortedPlace place = places[i];
    if (place.position < 0) continue;
    const auto [y, x, scale] = shared.sorted[place.position].bilinear.gradient(shared.dots[place.position]);
    tile.write(i * kBlockSize + threadIdx.x,
               SampleGradient<A>{place.swapped & 2 ? -y : y, place.swapped & 1 ? -x : x, scale});
  }
}

// For ordered_scatter: a term for each corner of each slot of each tile.
template <class T, class Tiles>
struct CornerTerms {
  using A = Acc<T>;

  Tiles tiles;
  Features features;

  __device__ __forceinline__ auto tile_of(int64_t term) const {
    return tiles.at(term / kCorners / tiles.size);
  }
  __device__ __forceinline__ int slot_of(int64_t term) const { return term / kCorners % tiles.size; }

  __device__ __forceinline__ int64_t target(int64_t term) const {
    const auto tile = tile_of(term);
    if (!tile.has(slot_of(term))) return -1;
    const uint32_t pixel = tile.template read<A>(slot_of(term)).corner(term % kCorners, tile.width());
    return pixel == kNoPixel
               ? -1
               : (tile.source_offset() + pixel * features.source.pixel_stride) / features.channels;
  }

  template <int kWidth>
  __device__ __forceinline__ auto adder(int64_t channel) const {
    return [this, channel](Pack<T, kWidth>& sum, int64_t term) {
      const auto tile = tile_of(term);
      const Bilinear<A> at = tile.template read<A>(slot_of(term)).bilinear;
      const A weight = at.scale * (term & 2 ? at.y : 1 - at.y) * (term & 1 ? at.x : 1 - at.x);
      const T* grad = features.target_rows<T>(tile.target_offset(), channel)[tile.target(slot_of(term))];
      add_scaled(sum, weight, load_pack<kWidth>(grad));
    };
  }
};

// The source has fewer than `rows` vectors of a sample's channels. make_tiles(min size, max size) gives
// Tiles.
template <class MakeTiles>
void backward_of_samples(Cuda cuda, DType dtype, Features features, int64_t rows, bool deterministic,
                         const MakeTiles& make_tiles) {
  const auto tiles = make_tiles(min_tile_size(features),
                                dtype == DType::kFloat64 ? kMaxTileSize<double> : kMaxTileSize<float>);
  using Tiles = std::remove_const_t<decltype(tiles)>;
  if (deterministic && features.sums != nullptr) {
    dispatch_floating(dtype, [&]<class T>() {
      dispatch_four_or_single<T>(features.slice, [&]<int kWidth>() {
        primitives::ordered_scatter<kWidth>(cuda, CornerTerms<T, Tiles>{tiles, features},
                                            tiles.count * tiles.size * kCorners, rows, features.channels,
                                            static_cast<Acc<T>*>(features.sums));
      });
    });
    features.sums = nullptr;
    if (features.source.data == nullptr) return;
  }
  dispatch_vectors<4>(dtype, features, [&]<class T, class V>() {
    using Shared = BackwardShared<Acc<T>>;
    const auto kernel = backward_kernel<T, V, Tiles>;
    allow_shared_memory(kernel, Shared::bytes(kMaxTileSize<Acc<T>>));
    kernel<<<blocks_for(tiles.count, 1), kBlockSize, Shared::bytes(tiles.size), cuda.stream>>>(
        tiles, features, group_size_log2(features.channels / V::kWidth));
  });
}

}  // namespace myop::kernels::deform
