// The levels of deformable attention, and its samples: one for each query, head, level and point.
#pragma once

#include "kernels/deform/sample_math.h"

namespace myop::kernels::deform {

// Walks through the levels. One that does not fit in the value is taken for empty, so nothing is read of it.
struct Level {
  int64_t index = -1;
  int first = 0;  // of its pixels
  int height = 0;
  int width = 0;
  bool all_fit = true;  // up to this one

  MYOP_INLINE void advance_to(int64_t level, const AttentionArgs& args) {
    while (index < level) {
      ++index;
      first += height * width;
      const auto rows = static_cast<uint64_t>(args.shapes[2 * index]);
      const auto columns = static_cast<uint64_t>(args.shapes[2 * index + 1]);
      const bool fits = rows <= conv::kMaxCoordinate && columns <= conv::kMaxCoordinate &&
                        rows * columns <= static_cast<uint64_t>(args.pixels - first);
      height = fits ? static_cast<int>(rows) : 0;
      width = fits ? static_cast<int>(columns) : 0;
      all_fit = all_fit && fits;
    }
  }

  MYOP_INLINE CornerSteps steps(const AttentionArgs& args) const {
    return {width * args.heads * args.head_size, args.heads * args.head_size};
  }
};

#define MYOP_BAD_SHAPES \
  "myop::deform_attention: shapes must hold heights and widths whose products add up to value's S"

MYOP_INLINE bool has_valid_shapes(const AttentionArgs& args) {
  Level last;
  last.advance_to(args.levels - 1, args);
  return last.all_fit && last.first + last.height * last.width == args.pixels;
}

// `sample` counts through the weights.
MYOP_INLINE SampleIndex attention_index(int64_t sample) {
  return {2 * sample + 1, 2 * sample, sample};
}

template <class A>
MYOP_INLINE Sample<A> read_sample(const AttentionArgs& args, const Level& level, int64_t sample) {
  return SampleArrays{args.locations, args.weights}.read<A>(
      attention_index(sample), [&](auto y, auto x, A scale) {
        return Sample<A>::of(Coordinate<A>::within(level.height, y), Coordinate<A>::within(level.width, x),
                             scale, level.height, level.width);
      });
}

// One head of one level of one image.
struct Plane {
  int64_t image;
  int64_t head;
  Level level;

  MYOP_INLINE int64_t row(const AttentionArgs& args, int64_t query) const {
    return (image * args.queries + query) * args.heads + head;
  }

  MYOP_INLINE int64_t sample(const AttentionArgs& args, int64_t query, int64_t point) const {
    return (row(args, query) * args.levels + level.index) * args.points + point;
  }

  template <class A>
  MYOP_INLINE PlacedSample<A> read(const AttentionArgs& args, int64_t query, int64_t point) const {
    const Sample<A> found = read_sample<A>(args, level, sample(args, query, point));
    const int64_t pixel = image * args.pixels + level.first + found.y * level.width + found.x;
    return {found, (pixel * args.heads + head) * args.head_size, row(args, query) * args.head_size};
  }

  template <class A>
  MYOP_INLINE void write(const AttentionBackwardArgs& args, int64_t query, int64_t point,
                         SampleGradient<A> gradient) const {
    gradient.y *= static_cast<A>(level.height);
    gradient.x *= static_cast<A>(level.width);
    SampleArrays{args.grad_locations, args.grad_weights}.write(
        attention_index(sample(args.forward, query, point)), gradient);
  }
};

}  // namespace myop::kernels::deform
