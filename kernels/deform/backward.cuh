// The backward pass of bilinear samples, for both operators.
//
// One atomic for each corner would cost more than all the rest. But neighbouring samples share cells, so a
// block sorts a tile of them by cell, and a few lanes then follow a span of that order. They keep the cell's
// corners and the sums for them in registers, and a step to the next cell on the right keeps half of both.
//
// `Tiles` has `count` tiles of `size` slots, and at(index) gives one, with these members:
//
//   bool has(slot)                       whether the slot holds a sample
//   PlacedSample<A> read<A>(slot)
//   write(slot, SampleGradient<A>)
//   CornerSteps steps()
//   int pitch()                          y * pitch + x tells most of the tile's cells apart, modulo kBuckets
#pragma once

#include <utility>

#include "kernels/common/cuda/vectors.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/deform/sample_math.h"
#include "kernels/primitives/ordered_scatter.cuh"
#include "kernels/primitives/scan.cuh"

namespace myop::kernels::deform {

// The channels of the samples.
struct Features {
  int64_t channels;        // of one sample
  const void* source;      // null if neither a gradient to the samples nor `refill` is wanted
  int64_t channel_stride;  // of the source and the sums
  void* sums;              // may be null
  void* targets;           // the gradient to the samples' values, in slices of consecutive channels
  int64_t slice;
  int64_t slice_stride;
  bool refill;           // whether to overwrite those with the values
  bool wants_gradients;  // to the samples' positions or scales

  template <class T>
  __device__ __forceinline__ T* target_channel(int64_t channel) const {
    const int64_t whole = channel < slice ? 0 : channel / slice;
    return static_cast<T*>(targets) + whole * (slice_stride - slice) + channel;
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
    if (features.channel_stride != 1) return body.template operator()<T, Vectors<T, kWidth, true>>();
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

template <class A>
struct alignas(16) SortedSample {
  int64_t cell;  // the offset of corner 0 in the source, above the four bits of Sample::inside
  int64_t target;
  Bilinear<A> bilinear;
  int slot;
};

// A counting sort. Cells that share a bucket may mix, which only costs time. Returns the number of samples.
template <class A, class Tile>
__device__ __forceinline__ int sort_by_cell(const Tile& tile, SortedSample<A>* sorted, int* buckets) {
  constexpr int kOwnSamples = kMaxTileSize<A> / kBlockSize;
  constexpr int kOwnBuckets = kBuckets / kBlockSize;
  auto& own_buckets = reinterpret_cast<std::array<int, kOwnBuckets>*>(buckets)[threadIdx.x];
  own_buckets = {};
  __syncthreads();

  SortedSample<A> samples[kOwnSamples];
  int bucket[kOwnSamples];
  int rank[kOwnSamples];
  MYOP_UNROLL
  for (int i = 0; i < kOwnSamples; ++i) {
    const int slot = i * kBlockSize + threadIdx.x;
    bucket[i] = -1;
    if (!tile.has(slot)) continue;
    const PlacedSample<A> sample = tile.template read<A>(slot);
    samples[i] = {sample.source * 16 + sample.inside, sample.target, sample.bilinear, slot};
    // Those outside the image count as in cell (0, 0), and must not come between that cell's own.
    bucket[i] = sample.inside == 0 ? 0 : ((sample.y + 1U) * tile.pitch() + sample.x + 2U) % kBuckets;
    rank[i] = atomicAdd(buckets + bucket[i], 1);
  }
  __syncthreads();

  std::array<int, kOwnBuckets> starts = own_buckets;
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
    if (bucket[i] >= 0) sorted[buckets[bucket[i]] + rank[i]] = samples[i];
  }
  __syncthreads();
  return scan.total;
}

// One vector of channels of the cell that a lane is in.
template <class T, class V>
class CellRegisters {
  using A = Acc<T>;
  using Values = typename V::Values;

 public:
  __device__ __forceinline__ CellRegisters(const Features& features, CornerSteps steps, int64_t channel)
      : features_(features), steps_(steps), channel_(channel * features.channel_stride) {}

  __device__ __forceinline__ void move_to(int64_t cell) {
    constexpr int kLeftCorners = 0b0101;
    const bool steps_right =
        (cell >> 4) == (cell_ >> 4) + steps_.column && (cell & kLeftCorners) == (cell_ >> 1 & kLeftCorners);
    flush(0), flush(2);
    if (!steps_right) flush(1), flush(3);
    cell_ = cell;
    Values loaded[kCorners];
    MYOP_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const bool wanted = features_.source != nullptr && has(corner) && (corner % 2 == 1 || !steps_right);
      loaded[corner] = V::load_if(wanted, static_cast<const T*>(features_.source) + offset(corner),
                                  features_.channel_stride);
    }
    MYOP_UNROLL
    for (int left = 0; left < kCorners; left += 2) {
      MYOP_UNROLL
      for (int c = 0; c < V::kWidth; ++c) {
        values_[left][c] = steps_right ? values_[left + 1][c] : loaded[left][c];
        sums_[left][c] = steps_right ? sums_[left + 1][c] : 0;
      }
      values_[left + 1] = loaded[left + 1];
      sums_[left + 1] = {};
    }
  }

  __device__ __forceinline__ SampleGradient<A> add(const SortedSample<A>& sample, const Values& grad,
                                                   T* targets) {
    if (sample.cell != cell_) move_to(sample.cell);
    const std::array<A, kCorners> weights = sample.bilinear.weights();
    std::array<A, kCorners> dots{};
    MYOP_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      add_scaled(sums_[corner], weights[corner], grad);
      add_dot(dots[corner], values_[corner], grad);
    }
    if (features_.refill) {
      Values value{};
      MYOP_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) add_scaled(value, weights[corner], values_[corner]);
      store_pack(targets + sample.target, value);
    }
    return sample.bilinear.gradient(dots);
  }

  __device__ __forceinline__ void finish() const { flush(0), flush(1), flush(2), flush(3); }

 private:
  __device__ __forceinline__ bool has(int corner) const { return (cell_ >> corner & 1) != 0; }
  __device__ __forceinline__ int64_t offset(int corner) const {
    return (cell_ >> 4) + channel_ + steps_.to(corner);
  }

  __device__ __forceinline__ void flush(int corner) const {
    if (features_.sums != nullptr && has(corner))
      V::atomic_add(static_cast<A*>(features_.sums) + offset(corner), features_.channel_stride,
                    sums_[corner]);
  }

  const Features& features_;
  CornerSteps steps_;
  int64_t channel_;
  int64_t cell_ = 0;
  Values values_[kCorners] = {};
  Values sums_[kCorners] = {};
};

template <class T, class V, class Tiles>
__global__ void __launch_bounds__(kBlockSize, kBackwardBlocksPerSm)
    backward_kernel(const __grid_constant__ Tiles tiles, const __grid_constant__ Features features,
                    int lanes_log2) {
  using A = Acc<T>;
  using Grad = Bits<sizeof(T) * V::kWidth>;
  __shared__ SortedSample<A> sorted[kMaxTileSize<A>];
  __shared__ union alignas(16) {
    int buckets[kBuckets];
    SampleGradient<A> gradients[kMaxTileSize<A>];
  } scratch;
  const auto tile = tiles.at(blockIdx.x);
  const int count = sort_by_cell(tile, sorted, scratch.buckets);

  // An odd span keeps a warp's samples in different banks.
  const int span = ceil_div(count, kBlockSize >> lanes_log2) | 1;
  const int begin = (threadIdx.x >> lanes_log2) * span;
  const int lane = threadIdx.x & (1 << lanes_log2) - 1;
  for (int64_t first = 0; first < features.channels; first += V::kWidth << lanes_log2) {
    const int64_t channel = first + lane * V::kWidth;
    const int end = channel < features.channels ? min(begin + span, count) : 0;
    T* targets = features.target_channel<T>(channel);
    const auto load_grad = [&](int i) {
      return i < end ? *reinterpret_cast<const Grad*>(targets + sorted[i].target) : Grad{};
    };
    CellRegisters<T, V> cell(features, tile.steps(), channel);
    Grad next = load_grad(begin);
#pragma unroll 1
    for (int i = begin; i < begin + span; ++i) {
      const Grad grad = std::exchange(next, load_grad(i + 1));
      SampleGradient<A> own{};
      int slot = 0;
      if (i < end) {
        const SortedSample<A> sample = sorted[i];
        slot = sample.slot;
        own = cell.add(sample, unpack<T, V::kWidth>(grad), targets);
      }
      if (!features.wants_gradients) continue;
      std::array<A, 3> totals{own.y, own.x, own.scale};
      sum_over_lanes(totals, 1 << lanes_log2);
      if (lane != 0 || i >= end) continue;
      SampleGradient<A>& to = scratch.gradients[slot];
      if (first > 0) totals = {totals[0] + to.y, totals[1] + to.x, totals[2] + to.scale};
      to = {totals[0], totals[1], totals[2]};
    }
    cell.finish();
  }

  if (!features.wants_gradients) return;
  __syncthreads();
  for (int slot = threadIdx.x; slot < tiles.size; slot += kBlockSize) {
    if (tile.has(slot)) tile.write(slot, scratch.gradients[slot]);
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
    const int64_t offset = tile.template read<A>(slot_of(term)).corner(term % kCorners, tile.steps());
    return offset < 0 ? -1 : offset / features.channels;
  }

  template <int kWidth>
  __device__ __forceinline__ auto adder(int64_t channel) const {
    return [this, grads = features.target_channel<T>(channel)](Pack<T, kWidth>& sum, int64_t term) {
      const PlacedSample<A> sample = tile_of(term).template read<A>(slot_of(term));
      const Bilinear<A>& at = sample.bilinear;
      const A weight = at.scale * (term & 2 ? at.y : 1 - at.y) * (term & 1 ? at.x : 1 - at.x);
      add_scaled(sum, weight, load_pack<kWidth>(grads + sample.target));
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
    if (features.source == nullptr) return;
  }
  dispatch_vectors<4>(dtype, features, [&]<class T, class V>() {
    backward_kernel<T, V><<<blocks_for(tiles.count, 1), kBlockSize, 0, cuda.stream>>>(
        tiles, features, group_size_log2(features.channels / V::kWidth));
  });
}

}  // namespace myop::kernels::deform
