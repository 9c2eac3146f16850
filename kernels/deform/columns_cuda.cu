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
  uint32_t window_slices;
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
        window_slices(pass.channels / args.columns.slice * pass.geometry.taps()),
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
    int first_channel;  // of the mask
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
    __device__ __forceinline__ Sample<A> read(int slot) const {
      const auto [tap, window] = split(slot);
      return read_sample<A>(all.pass, all.order.window(window), first_channel + tap, all.order.tap(tap));
    }

    __device__ __forceinline__ uint32_t target(int slot) const {
      const auto [tap, window] = split(slot);
      return all.order.row(all.order.window(window)) * all.window_slices + tap;
    }

    template <class A>
    __device__ __forceinline__ void write(int slot, SampleGradient<A> gradient) const {
      const auto [tap, window] = split(slot);
      const Fields fields{all.grad_offset, all.grad_mask};
      fields.arrays().write(fields.index(all.order.window(window), first_channel + tap), gradient);
    }

    __device__ __forceinline__ int64_t source_offset() const {
      return group * all.group_channels * all.pass.source.channel_stride;
    }
    __device__ __forceinline__ int64_t target_offset() const { return first_channel * all.group_channels; }
    __device__ __forceinline__ int width() const { return all.pass.geometry.windows.x.size; }
    __device__ __forceinline__ int pitch() const { return 45; }  // the buckets as a square
  };

  __device__ __forceinline__ Tile at(int64_t index) const {
    const int64_t rest = groups.divide(index);
    const int64_t patch = tap_tiles.divide(rest);
    const int64_t group = index - rest * groups.value;
    return {*this, group, static_cast<int>(group * pass.geometry.taps()),
            static_cast<int>(rest - patch * tap_tiles.value) * taps, static_cast<int>(patch) * windows};
  }
};

// A thread works out each sample of the tile, and then a few lanes share its channels.
template <class T, class V>
__global__ void __launch_bounds__(kBlockSize)
    im2col_kernel(const __grid_constant__ Tiles tiles, const __grid_constant__ Features features,
                  int lanes_log2) {
  using A = Acc<T>;
  __shared__ Entry<A> entries[kBlockSize];
  __shared__ uint32_t rows[kBlockSize];
  constexpr uint32_t kAbsent = UINT32_MAX;
  const Tiles::Tile tile = tiles.at(blockIdx.x);
  const bool real = tile.has(threadIdx.x);
  entries[threadIdx.x] = Entry<A>::of(real ? tile.read<A>(threadIdx.x) : Sample<A>{}, tile.width());
  rows[threadIdx.x] = real ? tile.target(threadIdx.x) : kAbsent;
  __syncthreads();

  const int lane = threadIdx.x & (1 << lanes_log2) - 1;
  for (int channel = lane * V::kWidth; channel < features.channels; channel += V::kWidth << lanes_log2) {
    const Rows<const T> source = features.source_rows<T>(tile.source_offset(), channel);
    const Rows<T> targets = features.target_rows<T>(tile.target_offset(), channel);
#pragma unroll 2
    for (int slot = threadIdx.x >> lanes_log2; slot < tiles.size; slot += kBlockSize >> lanes_log2) {
      typename V::Values sum{};
      Entry<A>(entries[slot]).template add_to<V>(sum, source, features.source.channel_stride);
      if (rows[slot] != kAbsent) store_whole_pack(targets[rows[slot]], sum);
    }
  }
}

Features features_of(const Col2imArgs& args) {
  const Pass& pass = args.pass;
  return {.channels = static_cast<int>(pass.group_channels()),
          .source = pass.source,
          .sums = args.sums,
          .targets = args.columns.data,
          .row_stride = args.columns.slice,
          .slice = static_cast<int>(args.columns.slice),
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
  const bool channels_last = pass.source.channel_stride == 1;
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
