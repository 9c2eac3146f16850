// The links of a tile of pixels, worked out once for all channels. Where channels are adjacent in memory,
// kernels put a vector across them; where they are planes, across the pixels of the tile.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/common/matrix.h"
#include "kernels/depth/depth.h"
#include "kernels/depth/links_math.h"
#include "kernels/depth/offsets_cpu.h"

namespace myop::kernels::depth {
inline namespace CPU_CAPABILITY {

inline bool has_adjacent_channels(const Pass& pass) {
  const Channels& channels = pass.channels;
  return pass.source.channel_stride == 1 && pass.target.channel_stride == 1 &&
         channels.groups * std::max(channels.inputs, channels.outputs) > 1;
}

// The links along x of a stretch of a sweep's columns, which serve all its rows.
class ColumnLinks {
 public:
  // Each is -1 where there is none.
  struct Slot {
    const int* sources;
    const int* depths;
  };

  void cover(const Sweep& sweep, int64_t first, int64_t count) {
    constexpr int64_t kMostColumns = 2048;
    if (first >= first_ && first + count <= first_ + count_) return;
    const Range& columns = sweep.targets.columns;
    first_ = columns.count <= kMostColumns ? 0 : first;
    count_ = std::min(columns.count - first_, kMostColumns);
    table_.resize(2 * count_ * (sweep.slot_columns + 1));
    for (int64_t i = 0; i < count_; ++i) {
      const AxisLinks links(sweep.windows.x, sweep.backward,
                            static_cast<int>(columns.first + (first_ + i) * columns.step));
      for (int64_t slot = -1; slot < sweep.slot_columns; ++slot) {
        const AxisLink link = slot < 0 ? links.fixed() : links.at(slot);
        table_[2 * (slot + 1) * count_ + i] = link.exists ? link.source : -1;
        table_[(2 * (slot + 1) + 1) * count_ + i] = link.has_depth ? static_cast<int>(link.depth) : -1;
      }
    }
  }

  // Slot -1 has the fixed positions.
  Slot from(int64_t column, int64_t slot) const {
    const int* sources = table_.data() + 2 * (slot + 1) * count_ + (column - first_);
    return {sources, sources + count_};
  }

 private:
  std::vector<int> table_;
  int64_t first_ = 0;
  int64_t count_ = 0;
};

struct SlotRange {
  int64_t first;
  int64_t end;

  int64_t count() const { return std::max<int64_t>(end - first, 0); }
};

// One object serves one sweep.
template <class A>
class TileLinks {
 public:
  static constexpr int kLanes = Vec<A>::size();

  static constexpr int64_t kMostPixels = 512;

  // Takes the tile of `size` targets with that number. `reciprocals` may be null.
  void fill(const Pass& pass, int64_t tile, int64_t size, const Reciprocals* reciprocals = nullptr) {
    const Sweep& sweep = pass.sweep;
    slots_ = sweep.slots();
    live_ = {slots_, 0};
    pixels_ = std::min(size, sweep.targets.pixels() - tile * size);
    factors_.resize_to_zeros(slots_, pixels_);
    scales_.resize_to_zeros(slots_, pixels_);
    sources_.resize(slots_, padded_pixels());
    targets_.resize(1, padded_pixels());

    const int64_t width = sweep.targets.columns.count;
    for (int64_t i = 0; i < pixels_;) {
      const int64_t index = tile * size + i;
      const int64_t count = std::min(pixels_ - i, width - index % width);
      columns_.cover(sweep, index % width, count);
      if (sweep.windows.double_depth) {
        fill_stretch<double>(pass, reciprocals, index, i, count);
      } else {
        fill_stretch<float>(pass, reciprocals, index, i, count);
      }
      i += count;
    }
    for (int64_t i = 0; i < slots_ * padded_pixels(); i += kLanes) {
      const auto scales = Vec<A>::loadu(scales_[0] + i);
      const Vec<A> factors = exp_of_negative(Vec<A>::loadu(factors_[0] + i)) * scales;
      Vec<A>::blendv(Vec<A>(-1), factors, scales > Vec<A>(0)).store(factors_[0] + i);
    }

    if (has_adjacent_channels(pass)) return;
    const auto last_source = [&](const Axis& axis) {
      return (sweep.backward ? axis.windows : axis.size) - 1;
    };
    const Pixel last = sweep.targets.pixel(sweep.targets.pixels() - 1);
    sources_.find_runs(
        pass.source.offset({last.image, last_source(sweep.windows.y), last_source(sweep.windows.x)}) + 1);
    targets_.find_runs(pass.target.offset(last) + 1);
  }

  // Divides each target's factors by their sum, in which a missing link counts as 1.
  void normalise() {
    for (int64_t i = 0; i < pixels_; i += kLanes) {
      Vec<A> total(0);
      for (int64_t slot = 0; slot < slots_; ++slot) total += Vec<A>::loadu(factors_[slot] + i).abs();
      const Vec<A> reciprocal = Vec<A>(1) / total;
      for (int64_t slot = 0; slot < slots_; ++slot)
        (Vec<A>::loadu(factors_[slot] + i) * reciprocal).store(factors_[slot] + i);
    }
  }

  MYOP_INLINE int64_t pixels() const { return pixels_; }
  MYOP_INLINE int64_t padded_pixels() const { return factors_.stride(); }
  // Outside these slots no pixel has a link. Near the edge of a dilated layer, whole rows of taps have none.
  SlotRange live_slots() const { return live_; }
  MYOP_INLINE const Offsets<A>& targets() const { return targets_; }
  MYOP_INLINE int64_t target(int64_t pixel) const { return targets_[0][pixel]; }

  // For vectors across channels.
  MYOP_INLINE int64_t source(int64_t slot, int64_t pixel) const { return sources_[slot][pixel]; }
  MYOP_INLINE A factor(int64_t slot, int64_t pixel) const { return factors_[slot][pixel]; }

  MYOP_INLINE const int64_t* sources(int64_t slot) const { return sources_[slot]; }
  MYOP_INLINE const A* factors(int64_t slot) const { return factors_[slot]; }

  // For vectors across pixels: factor * source, and 0 without a link.
  template <class T>
  MYOP_INLINE Vec<A> scaled(const T* plane, int64_t slot, int64_t pixel) const {
    const auto factors = Vec<A>::loadu(factors_[slot] + pixel);
    return (sources_.load(plane, slot, pixel) * factors) & (factors >= Vec<A>(0));
  }

  // Calls body(i, scaled(planes + i * stride, slot, pixel)) for `count` planes.
  template <class T, class Body>
  MYOP_INLINE void for_each_scaled(const T* planes, int64_t stride, int64_t count, int64_t slot,
                                   int64_t pixel, const Body& body) const {
    const auto factors = Vec<A>::loadu(factors_[slot] + pixel);
    const Vec<A> mask = factors >= Vec<A>(0);
    const int64_t start = sources_.start(slot, pixel);
    if (start >= 0) {
      MYOP_UNROLL
      for (int64_t i = 0; i < count; ++i)
        body(i, (AllLanes<A>().load(planes + i * stride + start) * factors) & mask);
    } else {
      MYOP_UNROLL
      for (int64_t i = 0; i < count; ++i)
        body(i, (sources_.load(planes + i * stride, slot, pixel) * factors) & mask);
    }
  }

  // The targets' own values, and 0 past the last.
  template <class T>
  MYOP_INLINE Vec<A> at_targets(const T* plane, int64_t pixel) const {
    const Vec<A> values = targets_.load(plane, 0, pixel);
    return pixel + kLanes <= pixels_ ? values : Vec<A>::set(Vec<A>(0), values, pixels_ - pixel);
  }

 private:
  // `count` targets of one row from number `index` on, which are the tile's from `first` on. The loops are
  // simple enough to become vector instructions.
  template <class D>
  void fill_stretch(const Pass& pass, const Reciprocals* reciprocals, int64_t index, int64_t first,
                    int64_t count) {
    using Wide = std::common_type_t<A, D>;
    const Sweep& sweep = pass.sweep;
    const Pixel pixel = sweep.targets.pixel(index);
    const int64_t column = index % sweep.targets.columns.count;
    const TargetLinks<A, D> links(sweep, pixel);
    const auto read_depths = [&](const AxisLink& y, const int* xs, Wide* to) {
      const D* row = links.depths + y.depth * links.width;
      const Wide outside = NAN;
      for (int64_t i = 0; i < count; ++i) to[i] = row[std::max(xs[i], 0)];
      for (int64_t i = 0; i < count; ++i) to[i] = both(y.has_depth, xs[i] >= 0) ? to[i] : outside;
    };
    std::array<Wide, kMostPixels> fixed;
    std::array<Wide, kMostPixels> others;
    read_depths(links.rows.fixed(), columns_.from(column, -1).depths, fixed.data());

    const int64_t first_target = pass.target.offset(pixel);
    const int64_t target_step = pass.target.column_stride * sweep.targets.columns.step;
    for (int64_t i = 0; i < count; ++i) targets_[0][first + i] = first_target + i * target_step;

    const int64_t source_step = pass.source.column_stride;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const AxisLink y = links.rows.at(slot / sweep.slot_columns);
      if (!y.exists) continue;
      live_ = {std::min(live_.first, slot), std::max(live_.end, slot + 1)};
      const ColumnLinks::Slot xs = columns_.from(column, slot % sweep.slot_columns);
      read_depths(y, xs.depths, others.data());
      const int64_t row = pass.source.offset({pixel.image, y.source, 0});
      int64_t* sources = sources_[slot] + first;
      A* exponents = factors_[slot] + first;
      A* scales = scales_[slot] + first;
      for (int64_t i = 0; i < count; ++i) {
        sources[i] = xs.sources[i] < 0 ? -1 : row + xs.sources[i] * source_step;
        scales[i] = xs.sources[i] < 0 ? 0 : 1;
      }
      for (int64_t i = 0; i < count; ++i)
        exponents[i] = -std::abs(depth_gap<A, Wide>(links.alpha, fixed[i], others[i], true));
      for (int64_t i = 0; reciprocals != nullptr && i < count; ++i) {
        if (xs.sources[i] >= 0) scales[i] = reciprocals->at<A>({pixel.image, y.source, xs.sources[i]});
      }
    }
  }

  ColumnLinks columns_;
  SlotRange live_{};
  Matrix<A> factors_;  // negative without a link
  Matrix<A> scales_;
  Offsets<A> sources_;
  Offsets<A> targets_;
  int64_t slots_ = 0;
  int64_t pixels_ = 0;
};

// Calls body(links) for each tile of the share of the targets that belongs to one copy of some sums.
template <class A, class Body>
void for_each_tile_of_copy(const WeightGradientArgs& args, int64_t copy, int64_t tile_size,
                           const Body& body) {
  const int64_t tiles = ceil_div(args.pass.sweep.targets.pixels(), tile_size);
  TileLinks<A> links;
  for (int64_t tile = tiles * copy / args.copies; tile < tiles * (copy + 1) / args.copies; ++tile) {
    links.fill(args.pass, tile, tile_size);
    body(links);
  }
}

template <class A>
MYOP_INLINE A sum_of_lanes(const Vec<A>& vector) {
  return fold_lanes<Vec<A>::size()>(std::array{vector})[0];
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::depth
