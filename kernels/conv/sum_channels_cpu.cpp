#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/rows.h"
#include "kernels/conv/sum_channels.h"

namespace myop::kernels::conv {
namespace {

// The pixels of an image lie at equal distances, so a partial's share is a range of them in a few images.
template <class T, class A = Acc<T>>
void add_up_channels(const SumChannelsArgs& args) {
  const Image& grad = args.grad;
  const Box& box = args.box;
  const int64_t channels = args.channels;
  const int64_t area = box.pixels() / box.images;
  parallel_queue(args.partials, box.pixels() * channels, [&](int64_t partial) {
    A* sums = static_cast<A*>(args.sums) + partial * channels;
    const int64_t end = box.pixels() * (partial + 1) / args.partials;
    for (int64_t first = box.pixels() * partial / args.partials; first < end;) {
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
void sum_channels(ThisCpu, const SumChannelsArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() { add_up_channels<T>(args); });
}

}  // namespace myop::kernels::conv
