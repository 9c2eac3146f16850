// Depthwise convolution and pooling, and the gradient to a bias.
#include "kernels/common/parallel.h"
#include "kernels/depth/links_cpu.h"

namespace myop::kernels::depth {
namespace {

// From planes, a longer tile reads less of its neighbours' rows. A large kernel's links limit it.
int64_t tile_pixels(const Pass& pass) {
  constexpr int64_t kMostLinks = 4608;
  return std::clamp<int64_t>(kMostLinks / pass.sweep.slots() / 64, 1, TileLinks<float>::kMostPixels / 64) *
         64;
}

int64_t work_per_pixel(const Pass& pass) {
  constexpr int64_t kWorkPerLink = 16;
  return pass.sweep.slots() * (pass.channels.groups + kWorkPerLink);
}

template <class T, class A>
void convolve_across_channels(const ChannelwiseArgs& args, const TileLinks<A>& links) {
  struct Term {
    const T* values;
    const T* weights;
    A factor;
  };
  const Pass& pass = args.pass;
  const int64_t channels = pass.channels.groups;
  const auto* bias = static_cast<const T*>(args.bias);
  std::vector<Term> terms(pass.sweep.slots());
  for (int64_t pixel = 0; pixel < links.pixels(); ++pixel) {
    Term* end = terms.data();
    for (int64_t slot = 0; slot < std::ssize(terms); ++slot) {
      if (links.source(slot, pixel) < 0) continue;
      *end++ = {pass.source.channel<T>(0) + links.source(slot, pixel),
                args.pooling ? nullptr : static_cast<const T*>(args.weights) + slot * channels,
                links.factor(slot, pixel)};
    }
    T* to = pass.target.channel<T>(0) + links.target(pixel);
    AnyRow<T>{channels}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
      using Value = typename decltype(lanes)::Value;
      Value sum = bias == nullptr ? Value(0) : lanes.load(bias + c);
      if (args.pooling) {
        for (const Term* term = terms.data(); term < end; ++term)
          sum = multiply_add(lanes.load(term->values + c), Value(term->factor), sum);
      } else {
        for (const Term* term = terms.data(); term < end; ++term)
          sum = multiply_add(lanes.load(term->values + c) * Value(term->factor),
                             lanes.load(term->weights + c), sum);
      }
      lanes.store(to + c, sum);
    });
  }
}

// kCount channels at a time, which share the loads of the links.
template <class T, int kCount, class A>
void convolve_across_pixels(const ChannelwiseArgs& args, const TileLinks<A>& links, int64_t channel) {
  const Pass& pass = args.pass;
  const int64_t channels = pass.channels.groups;
  const int64_t slots = pass.sweep.slots();
  const auto* weights = static_cast<const T*>(args.weights);
  const auto* bias = static_cast<const T*>(args.bias);
  const bool pooling = args.pooling;
  const int64_t stride = pass.source.channel_stride;
  for (; channel + kCount <= channels; channel += kCount) {
    const T* planes = pass.source.channel<T>(channel);
    for (int64_t pixel = 0; pixel < links.pixels(); pixel += Vec<A>::size()) {
      std::array<Vec<A>, kCount> sums;
      MYOP_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] = Vec<A>(bias == nullptr ? A{0} : cast<A>(bias[channel + i]));
      for (int64_t slot = 0; slot < slots; ++slot) {
        links.for_each_scaled(
            planes, stride, kCount, slot, pixel, [&](int64_t i, const Vec<A>& values) MYOP_INLINE_LAMBDA {
              const Vec<A> weight(pooling ? A{1} : cast<A>(weights[slot * channels + channel + i]));
              sums[i] = multiply_add(values, weight, sums[i]);
            });
      }
      MYOP_UNROLL
      for (int i = 0; i < kCount; ++i)
        links.targets().store(pass.target.channel<T>(channel + i), pixel, sums[i]);
    }
  }
  if constexpr (kCount > 1) convolve_across_pixels<T, 1>(args, links, channel);
}

template <class T, class A = Acc<T>>
void convolve(const ChannelwiseArgs& args) {
  const Pass& pass = args.pass;
  const int64_t size = tile_pixels(pass);
  const bool divided = args.pooling && pass.sweep.backward;
  parallel_for(ceil_div(pass.sweep.targets.pixels(), size), size * work_per_pixel(pass),
               [&](int64_t begin, int64_t end) {
                 TileLinks<A> links;
                 for (int64_t tile = begin; tile < end; ++tile) {
                   links.fill(pass, tile, size, divided ? &args.reciprocals : nullptr);
                   if (args.pooling && !divided) links.normalise();
                   if (has_adjacent_channels(pass)) {
                     convolve_across_channels<T>(args, links);
                   } else {
                     convolve_across_pixels<T, 4>(args, links, 0);
                   }
                 }
               });
}

// sums is [slots, channels].
template <class T, class A>
void add_products(const Pass& pass, const TileLinks<A>& links, const Matrix<A>& sums) {
  const int64_t channels = pass.channels.groups;
  const int64_t slots = pass.sweep.slots();
  if (has_adjacent_channels(pass)) {
    for (int64_t pixel = 0; pixel < links.pixels(); ++pixel) {
      const T* grads = pass.target.channel<T>(0) + links.target(pixel);
      for (int64_t slot = 0; slot < slots; ++slot) {
        if (links.source(slot, pixel) < 0) continue;
        const T* values = pass.source.channel<T>(0) + links.source(slot, pixel);
        const A factor = links.factor(slot, pixel);
        A* to = sums[slot];
        AnyRow<T>{channels}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
          const auto scaled = lanes.load(values + c) * typename decltype(lanes)::Value(factor);
          lanes.store(to + c, multiply_add(scaled, lanes.load(grads + c), lanes.load(to + c)));
        });
      }
    }
    return;
  }
  for (int64_t channel = 0; channel < channels; ++channel) {
    const T* plane = pass.source.channel<T>(channel);
    const T* grads = pass.target.channel<T>(channel);
    for (int64_t slot = 0; slot < slots; ++slot) {
      Vec<A> sum(0);
      for (int64_t pixel = 0; pixel < links.pixels(); pixel += Vec<A>::size())
        sum = multiply_add(links.scaled(plane, slot, pixel), links.at_targets(grads, pixel), sum);
      sums[slot][channel] += sum_of_lanes(sum);
    }
  }
}

template <class T, class A = Acc<T>>
void weight_gradient(const WeightGradientArgs& args) {
  const Pass& pass = args.pass;
  const int64_t channels = pass.channels.groups;
  const int64_t slots = pass.sweep.slots();
  parallel_queue(args.copies, pass.sweep.targets.pixels() * work_per_pixel(pass), [&](int64_t copy) {
    Matrix<A> sums;
    sums.resize_to_zeros(slots, channels);
    for_each_tile_of_copy<A>(args, copy, tile_pixels(pass),
                             [&](const TileLinks<A>& links) { add_products<T>(pass, links, sums); });
    A* to = static_cast<A*>(args.sums) + copy * channels * slots;
    for (int64_t i = 0; i < channels * slots; ++i) to[i] = sums[i % slots][i / slots];
  });
}

// The pixels of an image lie at equal distances, so a copy's share is a stretch of them in a few images.
template <class T, class A = Acc<T>>
void add_up_channels(const WeightGradientArgs& args) {
  const Image& grad = args.pass.target;
  const Box& box = args.pass.sweep.targets;
  const int64_t channels = args.pass.channels.groups * args.pass.channels.outputs;
  const int64_t area = box.pixels() / box.images;
  parallel_queue(args.copies, box.pixels() * channels, [&](int64_t copy) {
    A* sums = static_cast<A*>(args.sums) + copy * channels;
    const int64_t end = box.pixels() * (copy + 1) / args.copies;
    for (int64_t first = box.pixels() * copy / args.copies; first < end;) {
      const int64_t count = std::min(end - first, area - first % area);
      const T* start = grad.channel<T>(0) + grad.offset(box.pixel(first));
      first += count;
      if (grad.channel_stride == 1 && channels > 1) {
        for (const T* row = start; row < start + count * channels; row += channels) {
          AnyRow<T>{channels}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
            lanes.store(sums + c, lanes.load(sums + c) + lanes.load(row + c));
          });
        }
        continue;
      }
      for (int64_t channel = 0; channel < channels; ++channel) {
        const T* plane = start + channel * grad.channel_stride;
        Vec<A> sum(0);
        int64_t i = 0;
        for (; i + Vec<A>::size() <= count; i += Vec<A>::size()) sum += AllLanes<A>().load(plane + i);
        A total = sum_of_lanes(sum);
        for (; i < count; ++i) total += cast<A>(plane[i]);
        sums[channel] += total;
      }
    }
  });
}

}  // namespace

template <>
void write_reciprocals(ThisCpu, DType dtype, const Reciprocals& reciprocals) {
  constexpr int64_t kWorkPerLink = 32;
  const Sweep& sweep = reciprocals.sweep;
  dispatch_floating(dtype, [&]<class T>() {
    using A = Acc<T>;
    parallel_for(sweep.targets.pixels(), kWorkPerLink * sweep.slots(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        static_cast<A*>(reciprocals.sums)[i] = 1 / window_total<A>(sweep, sweep.targets.pixel(i));
    });
  });
}

template <>
void convolve_channels(ThisCpu, const ChannelwiseArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() { convolve<T>(args); });
}

template <>
void weight_gradient_of_channels(ThisCpu, const WeightGradientArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() { weight_gradient<T>(args); });
}

template <>
void sum_channels(ThisCpu, const WeightGradientArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() { add_up_channels<T>(args); });
}

}  // namespace myop::kernels::depth
