#include "kernels/common/cpu/parallel.h"
#include "kernels/depth/depth_gradient_math.h"
#include "kernels/depth/entries_cpu.h"

namespace myop::kernels::depth {
namespace {

constexpr int64_t kTilePixels = 128;
constexpr int64_t kWorkPerEntry = 32;

// Sets dots[pixel] to similarity * (source . grad) for one tap of a tile.
template <class T, class A>
void fill_tap(const DepthGradientArgs& args, const Pass& pass, const TileEntries<A>& entries, int64_t tap,
              A* dots) {
  const Channels& channels = args.channels;
  const T* grads = args.grad.channel<T>(0) + tap * args.tap_stride;
  const T* weights =
      args.weights == nullptr ? nullptr : static_cast<const T*>(args.weights) + tap * channels.inputs;
  if (is_channels_last(pass)) {
    for (int64_t pixel = 0; pixel < entries.pixels(); ++pixel) {
      Vec<A> vector(0);
      A scalar = 0;
      for (int64_t group = 0; group < channels.groups && entries.source(tap, pixel) >= 0; ++group) {
        const T* values = args.source.channel<T>(group * channels.inputs) + entries.source(tap, pixel);
        const T* row = grads + group * args.group_stride + entries.target(pixel);
        AnyRow<T>{channels.inputs}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
          auto term = lanes.load(values + c) * lanes.load(row + c);
          if (weights != nullptr) term = term * lanes.load(weights + c);
          if constexpr (std::is_same_v<decltype(term), A>) {
            scalar += term;
          } else {
            vector += term;
          }
        });
      }
      dots[pixel] = (sum_of_lanes(vector) + scalar) * entries.factor(tap, pixel);
    }
    return;
  }
  std::array<A, kTilePixels> sums{};
  for (int64_t channel = 0; channel < channels.groups * channels.inputs; ++channel) {
    const int64_t input = channel % channels.inputs;
    const T* plane = grads + channel / channels.inputs * args.group_stride + input * args.grad.channel_stride;
    const Vec<A> weight(weights == nullptr ? A{1} : cast<A>(weights[input]));
    for (int64_t pixel = 0; pixel < entries.pixels(); pixel += Vec<A>::size()) {
      const Vec<A> term = entries.scaled(args.source.channel<T>(channel), tap, pixel) * weight;
      multiply_add(term, entries.at_targets(plane, pixel), Vec<A>::loadu(&sums[pixel])).store(&sums[pixel]);
    }
  }
  std::copy_n(sums.begin(), entries.pixels(), dots);
}

template <class T, class A = Acc<T>>
void add_gradient(const DepthGradientArgs& args) {
  const Pass pass{args.geometry, args.dtype, args.channels, args.source, args.grad};
  const int64_t windows = args.geometry.targets.pixels();
  const int64_t taps = args.geometry.taps();
  const int64_t work = kTilePixels * taps * (args.channels.groups * args.channels.inputs + kWorkPerEntry);
  parallel_for(ceil_div(windows, kTilePixels), work, [&](int64_t begin, int64_t end) {
    TileEntries<A> entries;
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t first = tile * kTilePixels;
      entries.fill(pass, tile, kTilePixels);
      for (int64_t tap = 0; tap < taps; ++tap)
        fill_tap<T>(args, pass, entries, tap, static_cast<A*>(args.table) + tap * windows + first);
      for (int64_t pixel = 0; pixel < entries.pixels(); ++pixel) differentiate_window<A>(args, first + pixel);
    }
  });
  parallel_for(args.reached.pixels(), kWorkPerEntry * taps, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) collect_pixel<A>(args, i);
  });
}

}  // namespace

template <>
void add_depth_gradient(ThisCpu cpu, DepthGradientArgs args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    args.table = cpu.workspace.take<Acc<T>>((args.geometry.taps() + 1) * args.geometry.targets.pixels());
    add_gradient<T>(args);
  });
}

}  // namespace myop::kernels::depth
