// Depthwise convolution and pooling.
#include "kernels/depth/links.cuh"

namespace myop::kernels::depth {
namespace {

template <class A>
__global__ void fill_reciprocals(const Reciprocals reciprocals) {
  const Sweep& sweep = reciprocals.sweep;
  const int64_t index = global_thread();
  if (index < sweep.targets.pixels())
    static_cast<A*>(reciprocals.sums)[index] = 1 / window_total<A>(sweep, sweep.targets.pixel(index));
}

template <class T, class R, bool kPooling>
__global__ void __launch_bounds__(kBlockSize)
    convolve(const __grid_constant__ ChannelwiseArgs args, const __grid_constant__ Tiling tiling) {
  using A = Acc<T>;
  const Pass& pass = args.pass;
  const bool divided = kPooling && pass.sweep.backward;
  const BlockLinks<A, (R::kWidth > 1)> links(pass, divided ? &args.reciprocals : nullptr, tiling, blockIdx.x);
  links.for_each_run([&](int pixel, int64_t run) {
    const int64_t channel = run * R::kWidth;
    const T* plane = pass.source.channel<T>(channel);
    typename R::Values sums{};
    if (!kPooling && args.bias != nullptr)
      sums = load_wide<R::kWidth>(static_cast<const T*>(args.bias) + channel);
    A total = 0;
    links.template for_each_slot<R>(pixel, plane, [&](int64_t slot, A factor, typename R::Values values) {
      total += factor;
      if constexpr (!kPooling) {
        const auto weights =
            load_wide<R::kWidth>(static_cast<const T*>(args.weights) + slot * pass.channels.groups + channel);
        MYOP_UNROLL
        for (int i = 0; i < R::kWidth; ++i) values[i] *= weights[i];
      }
      add_scaled(sums, factor, values);
    });
    if (kPooling && !divided) {
      const A reciprocal = 1 / total;
      MYOP_UNROLL
      for (int i = 0; i < R::kWidth; ++i) sums[i] *= reciprocal;
    }
    R::store(pass.target.channel<T>(channel) + links.target(pixel), pass.target.channel_stride, sums);
  });
}

constexpr int kFewSlots = 9;
constexpr int kPlaneBlocksPerSm = 4;

// Pooling of planes with a small kernel, in half the instructions: a thread keeps the links of its pixel in
// registers, and walks through the channels.
template <class T>
__global__ void __launch_bounds__(kBlockSize, sizeof(T) == 8 ? 1 : kPlaneBlocksPerSm)
    pool_planes(const __grid_constant__ ChannelwiseArgs args, const __grid_constant__ Tiling tiling) {
  using A = Acc<T>;
  constexpr int kBatch = 2;
  constexpr int kChannelsAhead = 6;
  const Pass& pass = args.pass;
  const BlockLinks<A, true> links(pass, pass.sweep.backward ? &args.reciprocals : nullptr, tiling,
                                  blockIdx.x);
  const int pixel = threadIdx.x % tiling.pixels;
  if (pixel >= links.pixels()) return;
  const int slots = static_cast<int>(pass.sweep.slots());
  const int first = threadIdx.x / tiling.pixels;
  const int step = kBlockSize / tiling.pixels;
  const int count = ceil_div(tiling.own_runs() - first, step);

  // A number, or the compiler takes it apart and multiplies again for each load.
  const auto address_of = [&](const HeldLink<A>& link) {
    auto address = reinterpret_cast<uint64_t>(pass.source.channel<T>(tiling.first_run() + first) +
                                              max(link.offset, int64_t{0}));
    asm volatile("" : "+l"(address));
    return address;
  };
  uint64_t sources[kFewSlots];
  A factors[kFewSlots];  // negative without a link
  A total = 0;
  MYOP_UNROLL
  for (int slot = 0; slot < kFewSlots; ++slot) {
    const HeldLink<A> link = slot < slots ? links.at(pixel, slot) : HeldLink<A>{-1, 0};
    sources[slot] = address_of(link);
    factors[slot] = link.offset < 0 ? A{-1} : link.factor;
    total += link.factor;
  }
  const A scale = pass.sweep.backward ? A{1} : 1 / total;

  // Only one load in nine misses the caches, which is too few to keep the memory busy. So one lane for each
  // sector asks ahead for the middle of its window.
  const int64_t source_step = step * pass.source.channel_stride * sizeof(T);
  const uint64_t middle = address_of(links.at(pixel, slots / 2));
  const bool asks = pixel % (32 / sizeof(T)) == 0;
  for (int i = kBatch; asks && i < min(count, kChannelsAhead); ++i)
    prefetch(reinterpret_cast<const T*>(middle + i * source_step));

  T* target = pass.target.channel<T>(tiling.first_run() + first) + links.target(pixel);
  const int64_t target_step = step * pass.target.channel_stride;
  int64_t offset = 0;
#pragma unroll 1
  for (int left = count; left > 0; left -= kBatch) {
    A values[kBatch][kFewSlots];
    MYOP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (asks && i + kChannelsAhead < left)
        prefetch(reinterpret_cast<const T*>(middle + kChannelsAhead * source_step + offset));
      MYOP_UNROLL
      for (int slot = 0; slot < kFewSlots; ++slot)
        values[i][slot] = cast<A>(__ldg(reinterpret_cast<const T*>(sources[slot] + offset)));
      if (i + 1 < left) offset += source_step;
    }
    MYOP_UNROLL
    for (int i = 0; i < kBatch; ++i, target += target_step) {
      A sum = 0;
      MYOP_UNROLL
      for (int slot = 0; slot < kFewSlots; ++slot) {
        if (factors[slot] >= 0) sum += factors[slot] * values[i][slot];
      }
      if (i < left) *target = cast<T>(sum * scale);
    }
  }
}

// A group of lanes sums one slot of one run over a tile. The blocks of a copy own different runs. Either way,
// eight consecutive lanes read consecutive memory: eight pixels of a plane, or eight runs of a pixel.
template <class T, class R>
__global__ void __launch_bounds__(kBlockSize)
    sum_products(const __grid_constant__ WeightGradientArgs args, const __grid_constant__ Tiling tiling,
                 bool adjacent) {
  using A = Acc<T>;
  constexpr int kBatch = R::kBatch - 1;
  const Pass& pass = args.pass;
  const int64_t slots = pass.sweep.slots();
  const int runs = tiling.own_runs();
  const int lanes = adjacent ? 4 : 8;
  const int lane = adjacent ? threadIdx.x / 8 % 4 : threadIdx.x % 8;
  const int own_line = adjacent ? threadIdx.x / kWarpSize * 8 + threadIdx.x % 8 : threadIdx.x / 8;
  A* copy = static_cast<A*>(args.sums) + blockIdx.x * pass.channels.groups * slots;
  for (int64_t tile = blockIdx.x; tile < tiling.grid.x; tile += gridDim.x) {
    const BlockLinks<A, (R::kWidth > 1)> links(pass, nullptr, tiling, tile);
    for (int64_t first_line = 0; first_line < slots * runs; first_line += kBlockSize / lanes) {
      const int64_t slot = (first_line + own_line) / runs;
      const int64_t channel = (tiling.first_run() + (first_line + own_line) % runs) * R::kWidth;
      const T* plane = pass.source.channel<T>(channel);
      const T* grad_plane = pass.target.channel<T>(channel);
      const int pixels = slot < slots ? links.pixels() : 0;
      typename R::Values sums{};
#pragma unroll 1
      for (int first = lane; first < pixels; first += kBatch * lanes) {
        MYOP_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int pixel = min(first + i * lanes, pixels - 1);
          const bool real = pixel == first + i * lanes;
          const HeldLink<A> link = links.at(pixel, slot);
          const auto values = R::load(plane, real ? link.offset : -1, pass.source.channel_stride);
          const auto grads = R::load(grad_plane, real ? links.target(pixel) : -1, pass.target.channel_stride);
          MYOP_UNROLL
          for (int c = 0; c < R::kWidth; ++c) sums[c] += link.factor * values[c] * grads[c];
        }
      }
      MYOP_UNROLL
      for (int c = 0; c < R::kWidth; ++c) {
        for (int distance = lanes / 2; distance > 0; distance /= 2)
          sums[c] += __shfl_xor_sync(0xffffffff, sums[c], adjacent ? 8 * distance : distance);
        // No other thread adds here, so the result repeats. Unlike +=, this does not wait for a load.
        if (slot < slots && lane == 0) atomicAdd(copy + (channel + c) * slots + slot, sums[c]);
      }
    }
    __syncthreads();
  }
}

bool has_adjacent_channels(const Pass& pass) {
  return pass.source.channel_stride == 1 && pass.target.channel_stride == 1 && pass.channels.groups > 1;
}

}  // namespace

template <>
void write_reciprocals(Cuda cuda, DType dtype, const Reciprocals& reciprocals) {
  const unsigned blocks = blocks_for(reciprocals.sweep.targets.pixels(), kBlockSize);
  dispatch_floating(dtype, [&]<class T>() {
    fill_reciprocals<Acc<T>><<<blocks, kBlockSize, 0, cuda.stream>>>(reciprocals);
  });
}

template <>
void convolve_channels(Cuda cuda, const ChannelwiseArgs& args) {
  const Pass& pass = args.pass;
  const bool adjacent = has_adjacent_channels(pass);
  if (args.pooling && !adjacent && pass.sweep.slots() <= kFewSlots) {
    Tiling tiling(pass.sweep, pass.channels.groups, Tiling::kMostPixels);
    // Every share works the links out again, so there are only as many as run at once.
    tiling.share_among(multiprocessors() * kPlaneBlocksPerSm / tiling.grid.x);
    return dispatch_floating(pass.dtype, [&]<class T>() {
      pool_planes<T><<<tiling.grid, kBlockSize, tiling.shared_bytes, cuda.stream>>>(args, tiling);
    });
  }
  dispatch_runs(pass, adjacent, pass.channels.groups, [&]<class T, class R>() {
    const Tiling tiling(pass.sweep, pass.channels.groups / R::kWidth, adjacent ? 1 : Tiling::kMostPixels);
    const auto kernel = args.pooling ? convolve<T, R, true> : convolve<T, R, false>;
    kernel<<<tiling.grid, kBlockSize, tiling.shared_bytes, cuda.stream>>>(args, tiling);
  });
}

template <>
void weight_gradient_of_channels(Cuda cuda, const WeightGradientArgs& args) {
  const Pass& pass = args.pass;
  const bool adjacent = has_adjacent_channels(pass);
  dispatch_runs(pass, adjacent, pass.channels.groups, [&]<class T, class R>() {
    const Tiling tiling(pass.sweep, pass.channels.groups / R::kWidth, Tiling::kMostPixels, adjacent ? 8 : 1);
    const dim3 grid(static_cast<unsigned>(args.copies), tiling.grid.y);
    sum_products<T, R><<<grid, kBlockSize, tiling.shared_bytes, cuda.stream>>>(args, tiling, adjacent);
  });
}

}  // namespace myop::kernels::depth
