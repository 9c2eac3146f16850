// im2col and col2im of a deformable convolution.
#include "kernels/deform/backward.cuh"
#include "kernels/deform/windows.cuh"

namespace myop::kernels::deform {
namespace {

// A tile has some taps of some windows of one offset group.
struct Tiles {
  Pass pass;
  Field grad_offset;
  Field grad_mask;
  int64_t group_channels;
  int64_t slice;
  WindowOrder order;
  int taps;     // of a tile
  int windows;  // likewise
  int size;
  bool taps_first;         // whether neighbouring slots have neighbouring taps, or else windows
  Divisor<int32_t> minor;  // the number of those
  AnyDivisor groups;
  AnyDivisor tap_tiles;
  int64_t count;

  Tiles(const Col2imArgs& args, bool taps_first, int min_size, int max_size)
      : pass(args.pass),
        grad_offset(args.grad_offset),
        grad_mask(args.grad_mask),
        group_channels(pass.group_channels()),
        slice(args.columns.slice),
        order(pass.geometry),
        taps(static_cast<int>(std::min<int64_t>(pass.geometry.taps(), max_size))),
        taps_first(taps_first),
        groups(pass.offset_groups),
        tap_tiles(ceil_div<int64_t>(pass.geometry.taps(), taps)) {
    const int64_t planes = groups.value * tap_tiles.value;
    windows = items_in_tile(order.count(), planes, ceil_div(min_size, taps), max_size / taps);
    size = taps * windows;
    minor = Divisor<int32_t>(taps_first ? taps : windows);
    count = planes * ceil_div(order.count(), windows);
  }

  struct Tile {
    const Tiles& all;
    int64_t group;
    int first_tap;
    int first_window;

    // Its tap and its window.
    __device__ __forceinline__ int2 split(int slot) const {
      const int major = all.minor.divide(slot);
      const int minor = slot - major * all.minor.value;
      return {first_tap + (all.taps_first ? minor : major), first_window + (all.taps_first ? major : minor)};
    }

    __device__ __forceinline__ bool has(int slot) const {
      const auto [tap, window] = split(slot);
      return slot < all.size && tap < all.pass.geometry.taps() && window < all.order.count();
    }

    template <class A>
    __device__ __forceinline__ PlacedSample<A> read(int slot) const {
      const auto [tap, window] = split(slot);
      return read_sample<A>(all.pass, all.group_channels, all.slice, all.order.window(window), group,
                            all.order.tap(tap));
    }

    template <class A>
    __device__ __forceinline__ void write(int slot, SampleGradient<A> gradient) const {
      const auto [tap, window] = split(slot);
      const Fields fields{all.grad_offset, all.grad_mask};
      fields.arrays().write(fields.index(all.order.window(window), group * all.pass.geometry.taps() + tap),
                            gradient);
    }

    __device__ __forceinline__ CornerSteps steps() const {
      return {all.pass.source.row_stride, all.pass.source.column_stride};
    }

    __device__ __forceinline__ int pitch() const { return 45; }  // the buckets as a square
  };

  __device__ __forceinline__ Tile at(int64_t index) const {
    const int64_t rest = groups.divide(index);
    const int64_t patch = tap_tiles.divide(rest);
    return {*this, index - rest * groups.value, static_cast<int>(rest - patch * tap_tiles.value) * taps,
            static_cast<int>(patch) * windows};
  }
};

template <class A>
struct alignas(16) Entry {
  int64_t cell;  // as in SortedSample
  int64_t target;
  std::array<A, kCorners> weights;
};

// A thread works out each sample of the tile, and then a few lanes share its channels.
template <class T, class V>
__global__ void __launch_bounds__(kBlockSize)
    im2col_kernel(const __grid_constant__ Tiles tiles, const __grid_constant__ Features features,
                  int lanes_log2) {
  using A = Acc<T>;
  __shared__ Entry<A> entries[kBlockSize];
  const Tiles::Tile tile = tiles.at(blockIdx.x);
  Entry<A> own{.target = -1};
  if (tile.has(threadIdx.x)) {
    const PlacedSample<A> sample = tile.read<A>(threadIdx.x);
    own = {sample.source * 16 + sample.inside, sample.target, sample.bilinear.weights()};
  }
  entries[threadIdx.x] = own;
  __syncthreads();

  const int lane = threadIdx.x & (1 << lanes_log2) - 1;
  for (int64_t channel = lane * V::kWidth; channel < features.channels; channel += V::kWidth << lanes_log2) {
    const T* source = static_cast<const T*>(features.source) + channel * features.channel_stride;
    T* targets = features.target_channel<T>(channel);
#pragma unroll 2
    for (int slot = threadIdx.x >> lanes_log2; slot < tiles.size; slot += kBlockSize >> lanes_log2) {
      const Entry<A> entry = entries[slot];
      typename V::Values sum{};
      MYOP_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        const T* from = source + (entry.cell >> 4) + tile.steps().to(corner);
        add_scaled(sum, entry.weights[corner],
                   V::load_if(entry.cell >> corner & 1, from, features.channel_stride));
      }
      if (entry.target >= 0) store_pack(targets + entry.target, sum);
    }
  }
}

Features features_of(const Col2imArgs& args) {
  const Pass& pass = args.pass;
  return {.channels = pass.group_channels(),
          .source = pass.source.data,
          .channel_stride = pass.source.channel_stride,
          .sums = args.sums,
          .targets = args.columns.data,
          .slice = args.columns.slice,
          .slice_stride = args.columns.slice * pass.geometry.taps(),
          .refill = args.refill,
          .wants_gradients = Fields{args.grad_offset, args.grad_mask}.arrays().has_data()};
}

}  // namespace

template <>
void im2col(Cuda cuda, const Pass& pass, Columns columns) {
  const Col2imArgs args{pass, columns};
  const Features features = features_of(args);
  // In NCHW it is neighbouring windows that read neighbouring addresses.
  const bool channels_last = features.channel_stride == 1;
  const Tiles tiles(args, channels_last, std::min(min_tile_size(features), kBlockSize), kBlockSize);
  dispatch_vectors<8>(pass.dtype, features, [&]<class T, class V>() {
    im2col_kernel<T, V><<<blocks_for(tiles.count, 1), kBlockSize, 0, cuda.stream>>>(
        tiles, features, channels_last ? group_size_log2(features.channels / V::kWidth) : 0);
  });
}

template <>
void col2im(Cuda cuda, const Col2imArgs& args) {
  const Pass& pass = args.pass;
  const conv::Windows& windows = pass.geometry.windows;
  const int64_t rows = pass.geometry.targets.images * windows.y.size * windows.x.size * pass.offset_groups;
  backward_of_samples(cuda, pass.dtype, features_of(args), rows, args.deterministic,
                      [&](int min_size, int max_size) {
                        return Tiles(args, pass.offset.channel_stride == 1, min_size, max_size);
                      });
}

}  // namespace myop::kernels::deform
