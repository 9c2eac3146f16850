// im2col and col2im of a deformable convolution.
#include "kernels/common/cpu/parallel.h"
#include "kernels/deform/convolution_math.h"
#include "kernels/deform/corners_cpu.h"

namespace myop::kernels::deform {
namespace {

template <class T>
class Samples {
  using A = Acc<T>;

 public:
  Samples(const Pass& pass, Columns columns)
      : pass_(pass),
        columns_(static_cast<T*>(columns.data)),
        slice_(columns.slice),
        group_channels_(pass.group_channels()) {}

  struct Placed {
    Bilinear<A> bilinear;
    Corners<T> corners;
    T* columns;  // of its first slice
  };

  int64_t windows() const { return pass_.geometry.targets.pixels(); }
  int64_t window_elements() const { return kCorners * pass_.geometry.taps() * pass_.channels; }

  // Calls body(window, the mask's channel, sample) for some windows and offset groups.
  template <class Body>
  MYOP_INLINE void for_each(int64_t begin, int64_t end, int64_t first_group, int64_t end_group,
                            const Body& body) const {
    const conv::Geometry& geometry = pass_.geometry;
    const Source& source = pass_.source;
    Pixel window = geometry.targets.pixel(begin);
    for (int64_t index = begin; index < end; ++index, window = geometry.targets.after(window)) {
      for (int64_t group = first_group; group < end_group; ++group) {
        KernelTap tap{};
        for (tap.row = 0; tap.row < geometry.tap_rows; ++tap.row) {
          for (tap.column = 0; tap.column < geometry.tap_columns; ++tap.column, ++tap.index) {
            const int64_t channel = group * geometry.taps() + tap.index;
            const Sample<A> sample = read_sample<A>(pass_, window, channel, tap);
            const int64_t first = group * group_channels_;
            body(window, channel,
                 Placed{sample.bilinear,
                        {sample, geometry.windows.x.size, source.pixel_stride, first * source.channel_stride},
                        columns_ + (index * pass_.channels + first) * geometry.taps() + tap.index * slice_});
          }
        }
      }
    }
  }

  // Calls body(corners, run, its offset in the source, its columns) for channels of a sample. They are whole
  // slices, or lie within one.
  template <class Body>
  MYOP_INLINE void for_each_run(const Placed& sample, int64_t begin, int64_t end, const Body& body) const {
    const int64_t stride = pass_.source.channel_stride;
    const int64_t slice_stride = slice_ * pass_.geometry.taps();
    T* columns = sample.columns + (begin < slice_ ? begin : begin / slice_ * slice_stride + begin % slice_);
    for (int64_t channel = begin; channel < end; channel += slice_, columns += slice_stride) {
      body(sample.corners, ChannelRun<T>{std::min(slice_, end - channel), stride}, channel * stride, columns);
    }
  }

  // Each window is the work of one thread. It gets the gradients in `grads` that have data, from the columns'
  // gradient, and then with `fill` the columns themselves.
  void gather(const Fields& grads, bool fill) const {
    const bool wants_gradients = grads.arrays().has_data();
    const T* source = static_cast<const T*>(pass_.source.data);
    parallel_for(windows(), window_elements(), [&](int64_t begin, int64_t end) {
      const auto visit = [&](Pixel window, int64_t channel, const Placed& sample) MYOP_INLINE_LAMBDA {
        std::array<A, kCorners> dots{};
        for_each_run(sample, 0, group_channels_,
                     [&](const Corners<T>& corners, ChannelRun<T> run, int64_t at, T* columns)
                         MYOP_INLINE_LAMBDA {
                           if (wants_gradients) corners.add_dots(run, source + at, columns, dots);
                           if (fill) corners.template interpolate<false>(run, source + at, columns);
                         });
        if (wants_gradients)
          grads.arrays().write(grads.index(window, channel), sample.bilinear.gradient(dots));
      };
      for_each(begin, end, 0, pass_.offset_groups, visit);
    });
  }

  // Each channel of each image is the work of one thread, which takes the windows in order.
  void scatter(A* sums) const {
    const int64_t images = pass_.geometry.targets.images;
    const int64_t image_windows = windows() / images;
    const int64_t work = windows() * window_elements();
    const int64_t planes = images * pass_.offset_groups;
    // Shares of a sample's channels repeat its arithmetic, so there are only as many as the threads need.
    constexpr int64_t kMinChannels = 16;
    const int64_t wanted = ceil_div(group_channels_, ceil_div<int64_t>(useful_threads(work), planes));
    const int64_t step = slice_ == group_channels_ ? kMinChannels : slice_;
    const int64_t share = ceil_div(wanted, step) * step;
    const int64_t shares = ceil_div(group_channels_, share);
    parallel_queue(planes * shares, work, [&](int64_t task) {
      // Consecutive tasks run together, and those of one image would write the same cache lines.
      const int64_t image = task % images;
      const int64_t group = task / images % pass_.offset_groups;
      const int64_t begin = task / planes * share;
      const auto visit = [&](Pixel, int64_t, const Placed& sample) MYOP_INLINE_LAMBDA {
        for_each_run(sample, begin, std::min(begin + share, group_channels_),
                     [&](const Corners<T>& corners, ChannelRun<T> run, int64_t at, const T* grad)
                         MYOP_INLINE_LAMBDA { corners.scatter(run, grad, sums + at); });
      };
      for_each(image * image_windows, (image + 1) * image_windows, group, group + 1, visit);
    });
  }

 private:
  const Pass& pass_;
  T* columns_;
  int64_t slice_;
  int64_t group_channels_;
};

}  // namespace

template <>
void col2im(ThisCpu, const Col2imArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() {
    const Samples<T> samples(args.pass, args.columns);
    if (args.sums != nullptr) samples.scatter(static_cast<Acc<T>*>(args.sums));
    if (args.pass.source.data != nullptr) samples.gather({args.grad_offset, args.grad_mask}, args.refill);
  });
}

template <>
void im2col(ThisCpu cpu, const Pass& pass, Columns columns) {
  col2im(cpu, {.pass = pass, .columns = columns, .refill = true});
}

}  // namespace myop::kernels::deform
