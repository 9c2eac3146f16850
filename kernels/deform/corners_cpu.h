// One sample on the CPU, with a channel in each lane.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/deform/sample_math.h"

namespace myop::kernels::deform {
inline namespace CPU_CAPABILITY {

// Consecutive channels that lie `stride` apart in the source.
template <class T>
struct ChannelRun {
  int64_t size;
  int64_t stride;

  // Calls body(lanes, channel, its offset in the source).
  template <class Body>
  MYOP_INLINE void for_each_lanes(const Body& body) const {
    if (stride == 1)
      return AnyRow<T>{size}.for_each_lanes([&](auto lanes, int64_t c)
                                                MYOP_INLINE_LAMBDA { body(lanes, c, c); });
    for (int64_t c = 0; c < size; ++c) body(OneLane<Acc<T>>{}, c, c * stride);
  }
};

template <class T>
class Corners {
  using A = Acc<T>;

 public:
  // The channels start at `first` in the source.
  MYOP_INLINE Corners(const Sample<A>& sample, int width, int64_t pixel_stride, int64_t first)
      : weights_(sample.bilinear.weights()) {
    MYOP_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const uint32_t pixel = sample.corner(corner, width);
      offsets_[corner] = pixel == kNoPixel ? -1 : first + pixel * pixel_stride;
    }
  }

  // Sets `to` to the sample's value, or with kAdd adds that.
  template <bool kAdd, class To>
  MYOP_INLINE void interpolate(ChannelRun<T> run, const T* source, To* to) const {
    run.for_each_lanes([&](auto lanes, int64_t c, int64_t at) MYOP_INLINE_LAMBDA {
      using Value = typename decltype(lanes)::Value;
      Value sum = kAdd ? lanes.load(to + c) : Value(0);
      MYOP_UNROLL
      for (int corner = 0; corner < kCorners; ++corner)
        sum = multiply_add(Value(weights_[corner]), load(lanes, source + at, corner), sum);
      lanes.store(to + c, sum);
    });
  }

  MYOP_INLINE void scatter(ChannelRun<T> run, const T* grad, A* sums) const {
    run.for_each_lanes([&](auto lanes, int64_t c, int64_t at) MYOP_INLINE_LAMBDA {
      using Value = typename decltype(lanes)::Value;
      const Value term = lanes.load(grad + c);
      MYOP_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        if (offsets_[corner] < 0) continue;
        A* to = sums + offsets_[corner] + at;
        lanes.store(to, multiply_add(Value(weights_[corner]), term, lanes.load(to)));
      }
    });
  }

  // Adds the dot product of `grad` with each corner.
  MYOP_INLINE void add_dots(ChannelRun<T> run, const T* source, const T* grad,
                            std::array<A, kCorners>& dots) const {
    std::array<Vec<A>, kCorners> vectors{Vec<A>(0), Vec<A>(0), Vec<A>(0), Vec<A>(0)};
    const auto totals = [&]<class Lanes>(Lanes) -> auto& {
      if constexpr (std::is_same_v<Lanes, OneLane<A>>) {
        return dots;
      } else {
        return vectors;
      }
    };
    run.for_each_lanes([&](auto lanes, int64_t c, int64_t at) MYOP_INLINE_LAMBDA {
      const auto factor = lanes.load(grad + c);
      MYOP_UNROLL
      for (int corner = 0; corner < kCorners; ++corner)
        totals(lanes)[corner] = multiply_add(load(lanes, source + at, corner), factor, totals(lanes)[corner]);
    });
    const auto folded = fold_lanes<Vec<A>::size()>(vectors);
    MYOP_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) dots[corner] += folded[corner];
  }

 private:
  template <class Lanes>
  MYOP_INLINE auto load(Lanes lanes, const T* source, int corner) const {
    return offsets_[corner] < 0 ? typename Lanes::Value(0) : lanes.load(source + offsets_[corner]);
  }

  std::array<int64_t, kCorners> offsets_{};
  std::array<A, kCorners> weights_;
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::deform
