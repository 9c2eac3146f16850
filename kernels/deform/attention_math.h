// The levels of deformable attention, and its samples: one for each query, head, level and point.
#pragma once

#include "kernels/deform/sample_math.h"

namespace myop::kernels::deform {

// Walks through the levels, from zeros. One that does not fit in the value is taken for empty, so nothing is
// read of it.
struct alignas(16) Level {
  int count;  // of those up to this one
  int first;  // of its pixels
  int height;
  int width;

  // Returns whether those on the way all fit.
  MYOP_INLINE bool advance_to(int64_t level, const AttentionArgs& args) {
    bool all_fit = true;
    MYOP_KEEP_LOOP
    for (int64_t index = count; index <= level; ++index, ++count) {
      first += height * width;
      const auto rows = static_cast<uint64_t>(args.shapes[2 * index]);
      const auto columns = static_cast<uint64_t>(args.shapes[2 * index + 1]);
      const bool fits = rows <= conv::kMaxCoordinate && columns <= conv::kMaxCoordinate &&
                        rows * columns <= static_cast<uint64_t>(args.pixels - first);
      height = fits ? static_cast<int>(rows) : 0;
      width = fits ? static_cast<int>(columns) : 0;
      all_fit = all_fit && fits;
    }
    return all_fit;
  }
};

#define MYOP_BAD_SHAPES \
  "myop::deform_attention: shapes must hold heights and widths whose products add up to value's S"

MYOP_INLINE bool has_valid_shapes(const AttentionArgs& args) {
  Level last{};
  return last.advance_to(args.levels - 1, args) && last.first + last.height * last.width == args.pixels;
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
                             scale, level.first, level.height, level.width);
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
    return (row(args, query) * args.levels + level.count - 1) * args.points + point;
  }

  // Of this head at the image's first pixel.
  MYOP_INLINE int64_t value_offset(const AttentionArgs& args) const {
    return (image * args.pixels * args.heads + head) * args.head_size;
  }

  template <class A>
  MYOP_INLINE Sample<A> read(const AttentionArgs& args, int64_t query, int64_t point) const {
    return read_sample<A>(args, level, sample(args, query, point));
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
