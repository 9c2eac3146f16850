#include "kernels/common/parallel.h"
#include "kernels/depth/depth_gradient_math.h"
#include "kernels/depth/links_cpu.h"

namespace myop::kernels::depth {
namespace {

constexpr int64_t kTilePixels = 128;
constexpr int64_t kWorkPerLink = 32;

// Sets dots[pixel] to similarity * (source . grad) for one slot of a tile.
template <class T, class A>
void fill_slot(const DepthGradientArgs& args, const Pass& pass, const TileLinks<A>& links, int64_t slot,
               A* dots) {
  const Channels& channels = args.channels;
  const T* grads = args.grad.channel<T>(0) + slot * args.slot_stride;
  const T* weights =
      args.weights == nullptr ? nullptr : static_cast<const T*>(args.weights) + slot * channels.inputs;
  if (has_adjacent_channels(pass)) {
    for (int64_t pixel = 0; pixel < links.pixels(); ++pixel) {
      Vec<A> vector(0);
      A scalar = 0;
      for (int64_t group = 0; group < channels.groups && links.source(slot, pixel) >= 0; ++group) {
        const T* values = args.source.channel<T>(group * channels.inputs) + links.source(slot, pixel);
        const T* row = grads + group * args.group_stride + links.target(pixel);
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
      dots[pixel] = (sum_of_lanes(vector) + scalar) * links.factor(slot, pixel);
    }
    return;
  }
  std::array<A, kTilePixels> sums{};
  for (int64_t channel = 0; channel < channels.groups * channels.inputs; ++channel) {
    const int64_t input = channel % channels.inputs;
    const T* plane = grads + channel / channels.inputs * args.group_stride + input * args.grad.channel_stride;
    const Vec<A> weight(weights == nullptr ? A{1} : cast<A>(weights[input]));
    for (int64_t pixel = 0; pixel < links.pixels(); pixel += Vec<A>::size()) {
      const Vec<A> term = links.scaled(args.source.channel<T>(channel), slot, pixel) * weight;
      multiply_add(term, links.at_targets(plane, pixel), Vec<A>::loadu(&sums[pixel])).store(&sums[pixel]);
    }
  }
  std::copy_n(sums.begin(), links.pixels(), dots);
}

template <class T, class A = Acc<T>>
void add_gradient(const DepthGradientArgs& args) {
  const Pass pass{args.sweep, args.dtype, args.channels, args.source, args.grad};
  const int64_t windows = args.sweep.targets.pixels();
  const int64_t slots = args.sweep.slots();
  const int64_t work = kTilePixels * slots * (args.channels.groups * args.channels.inputs + kWorkPerLink);
  parallel_for(ceil_div(windows, kTilePixels), work, [&](int64_t begin, int64_t end) {
    TileLinks<A> links;
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t first = tile * kTilePixels;
      links.fill(pass, tile, kTilePixels);
      for (int64_t slot = 0; slot < slots; ++slot)
        fill_slot<T>(args, pass, links, slot, static_cast<A*>(args.table) + slot * windows + first);
      for (int64_t pixel = 0; pixel < links.pixels(); ++pixel) differentiate_window<A>(args, first + pixel);
    }
  });
  parallel_for(args.reached.pixels(), kWorkPerLink * slots, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) collect_pixel<A>(args, i);
  });
}

}  // namespace

template <>
void add_depth_gradient(ThisCpu, const DepthGradientArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() { add_gradient<T>(args); });
}

}  // namespace myop::kernels::depth
