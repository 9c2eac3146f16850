// Direct convolution for groups of a few channels, whose GEMMs would be too small to repay im2col. Vectors
// lie along the rows of the targets, in either layout.
#include <vector>

#include "kernels/common/cpu/matrix.h"
#include "kernels/common/cpu/parallel.h"
#include "kernels/depth/entries_math.h"

namespace myop::kernels::depth {
namespace {

constexpr int64_t kMaxLanes = 128;  // of a tile
constexpr int kOutputs = 4;         // that are summed at once
constexpr int kVectors = 2;         // likewise, of targets

template <class A>
constexpr int64_t kStep = kVectors* Vec<A>::size();

// Evenly spaced positions along a row of `size`. Those from `begin` to `end` lie inside it.
struct Line {
  int64_t first;
  int64_t step;
  int64_t count;
  int64_t begin;
  int64_t end;

  Line(int64_t first, int64_t step, int64_t count, int64_t size)
      : first(first),
        step(step),
        count(count),
        begin(std::clamp<int64_t>(ceil_div(-first, step), 0, count)),
        end(std::clamp<int64_t>(ceil_div(size - first, step), 0, count)) {}

  template <class To, class From>
  MYOP_INLINE void read(To* to, const From* row, int64_t stride) const {
    for (int64_t i = begin; i < end; ++i) to[i] = cast<To>(row[(first + i * step) * stride]);
  }

  // Of the windows with these numbers.
  Line centres(const Axis& axis) const {
    return {first * axis.stride + axis.centres().of(0), step * axis.stride, count, axis.size};
  }
};

// A tile is a part of a row of targets, or several short rows side by side, `pitch` lanes apart.
struct Tiling {
  int64_t step;      // from one target's source to the next one's
  int64_t tap_step;  // and from one tap's
  // Where neighbouring targets read neighbouring pixels, the taps of a row share one line of sources, which
  // is longer by their span. Otherwise each has its own.
  bool shares_lines;
  int64_t span;
  int64_t pitch;
  int64_t rows;
  int64_t across;
  int64_t count;

  explicit Tiling(const Geometry& geometry) {
    const Axis& x = geometry.windows.x;
    const Box& targets = geometry.targets;
    const int64_t columns = std::min<int64_t>(targets.columns.count, kMaxLanes);
    step = geometry.backward ? 1 : x.stride;
    tap_step = geometry.backward ? -x.window_step : x.dilation;
    shares_lines = step == 1 && 2 * std::abs(tap_step) <= columns;
    span = shares_lines ? (geometry.tap_columns - 1) * std::abs(tap_step) : 0;
    pitch = columns + span;
    rows = (kMaxLanes + span) / pitch;
    across = ceil_div<int64_t>(targets.columns.count, kMaxLanes);
    count = ceil_div(targets.images * targets.rows.count, rows) * across;
  }
};

int64_t total_work(const Pass& pass) {
  const Channels& channels = pass.channels;
  return pass.geometry.targets.pixels() * pass.geometry.taps() * channels.groups * channels.inputs;
}

// The similarities of a tile, and one group's inputs under its taps, with zeros for the padding. Lanes
// without a target hold anything.
template <class T>
class Tile {
  using A = Acc<T>;

 public:
  struct Tap {
    int64_t index;
    int64_t line;
    int64_t shift;  // within the line
  };

  Tile(const Pass& pass, const Tiling& tiling) : pass_(pass), tiling_(tiling) {}

  void load(int64_t tile) {
    const Box& targets = pass_.geometry.targets;
    const int64_t column = tile % tiling_.across * kMaxLanes;
    const int64_t first = tile / tiling_.across * tiling_.rows;
    rows_.clear();
    for (int64_t row = first; row < std::min(first + tiling_.rows, targets.images * targets.rows.count);
         ++row)
      rows_.push_back(targets.pixel(row * targets.columns.count + column));
    columns_ = std::min(kMaxLanes, targets.columns.count - column);
    find_lines();
    pass_.geometry.depth.is_double ? find_similarities<double>() : find_similarities<float>();
    values_.resize_to_zeros(std::ssize(lines_) * pass_.channels.inputs, kMaxLanes + tiling_.span);
  }

  void load_inputs(int64_t group) {
    const int64_t inputs = pass_.channels.inputs;
    const int64_t stride = pass_.source.column_stride;
    for (int64_t line = 0; line < std::ssize(lines_); ++line) {
      const Line columns = lines_[line].columns;
      for_each_source_row(line, [&](int64_t lane, int64_t image, const AxisEntry& y) {
        const int64_t start = pass_.source.offset({image, y.source, 0});
        for (int64_t input = 0; input < inputs; ++input) {
          columns.read(values_[line * inputs + input] + lane,
                       pass_.source.template channel<T>(group * inputs + input) + start, stride);
        }
      });
    }
  }

  int64_t lanes() const { return (std::ssize(rows_) - 1) * tiling_.pitch + columns_; }
  // Those that do not lie in the padding for all rows.
  const std::vector<Tap>& taps() const { return taps_; }
  const A* similarities(const Tap& tap) const { return similarities_[tap.index]; }
  const A* values(const Tap& tap, int64_t input) const {
    return values_[tap.line * pass_.channels.inputs + input] + tap.shift;
  }

  // Calls body(lane, its element of the target).
  template <class Body>
  MYOP_INLINE void for_each_target(int64_t channel, const Body& body) const {
    const int64_t stride = pass_.target.column_stride * pass_.geometry.targets.columns.step;
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      T* first = pass_.target.template channel<T>(channel) + pass_.target.offset(rows_[row]);
      for (int64_t i = 0; i < columns_; ++i) body(row * tiling_.pitch + i, first[i * stride]);
    }
  }

 private:
  struct SourceLine {
    int tap_row;
    Line columns;
  };

  // Calls body(first lane, image, entry) for the rows that have a source in that line.
  template <class Body>
  MYOP_INLINE void for_each_source_row(int64_t line, const Body& body) const {
    const AxisEntry* entries = entries_.data() + lines_[line].tap_row * rows_.size();
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      if (entries[row].exists) body(row * tiling_.pitch, rows_[row].image, entries[row]);
    }
  }

  void find_lines() {
    const Geometry& geometry = pass_.geometry;
    const Axis& x = geometry.windows.x;
    const int64_t first = geometry.backward ? x.first_tap_on(rows_[0].x).window : x.start(rows_[0].x);
    entries_.clear();
    lines_.clear();
    taps_.clear();
    for (int tap_row = 0; tap_row < geometry.tap_rows; ++tap_row) {
      bool live = false;
      for (const Pixel& row : rows_)
        live |= entries_.emplace_back(AxisEntries(geometry.windows.y, geometry.backward, row.y).at(tap_row))
                    .exists;
      for (int64_t column = 0; live && column < geometry.tap_columns; ++column) {
        const int64_t source = first + column * tiling_.tap_step;
        if (column == 0 || !tiling_.shares_lines) {
          lines_.push_back({tap_row, Line(source - (geometry.backward ? tiling_.span : 0), tiling_.step,
                                          columns_ + tiling_.span, geometry.source_size(x))});
        }
        taps_.push_back({int64_t{tap_row} * geometry.tap_columns + column, std::ssize(lines_) - 1,
                         source - lines_.back().columns.first});
      }
    }
  }

  // A depth that does not exist is NaN, like a hole.
  template <class D>
  void find_similarities() {
    using Wide = std::common_type_t<A, D>;
    const Geometry& geometry = pass_.geometry;
    const Axis& x = geometry.windows.x;
    const auto read = [&](Wide* to, int64_t image, const AxisEntry& y, const Line& columns) {
      const int64_t start = (image * geometry.windows.y.size + y.depth) * x.size;
      if (y.has_depth) columns.read(to, static_cast<const D*>(geometry.depth.data) + start, 1);
    };
    std::array<Wide, kMaxLanes> fixed;
    fixed.fill(NAN);
    const Line targets(rows_[0].x, geometry.targets.columns.step, columns_, x.size);
    const Line own = geometry.backward ? targets : targets.centres(x);
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      read(fixed.data() + row * tiling_.pitch, rows_[row].image,
           AxisEntries(geometry.windows.y, geometry.backward, rows_[row].y).fixed(), own);
    }

    const auto alpha = static_cast<Wide>(geometry.depth.alpha);
    const int64_t count = ceil_div(lanes(), kStep<A>) * kStep<A>;
    similarities_.resize(geometry.taps(), count);
    std::vector<Wide> depths;
    int64_t loaded = -1;
    for (const Tap& tap : taps_) {
      if (std::exchange(loaded, tap.line) != tap.line) {
        const Line& sources = lines_[tap.line].columns;
        const Line others = geometry.backward ? sources.centres(x) : sources;
        depths.assign(count + tiling_.span, NAN);
        for_each_source_row(tap.line, [&](int64_t lane, int64_t image, const AxisEntry& y) {
          read(depths.data() + lane, image, y, others);
        });
      }
      A* to = similarities_[tap.index];
      const Wide* others = depths.data() + tap.shift;
      for (int64_t i = 0; i < count; ++i)
        to[i] = -std::abs(depth_gap<A, Wide>(alpha, fixed[i], others[i], true));
      for (int64_t i = 0; i < count; i += Vec<A>::size())
        exp_of_negative(Vec<A>::loadu(to + i)).store(to + i);
    }
  }

  const Pass& pass_;
  const Tiling& tiling_;
  std::vector<Pixel> rows_;  // the first target of each
  int64_t columns_ = 0;
  std::vector<AxisEntry> entries_;  // [tap rows, rows]
  std::vector<SourceLine> lines_;
  std::vector<Tap> taps_;
  Matrix<A> similarities_;  // [taps, lanes]
  Matrix<A> values_;        // [lines x inputs, lanes + span]
};

// [groups x blocks of outputs, taps x inputs x kOutputs], padded with zeros.
template <class T, class A = Acc<T>>
Matrix<A> packed_weights(const ConvolveArgs& args) {
  const auto [groups, inputs, outputs] = args.pass.channels;
  const int64_t taps = args.pass.geometry.taps();
  const auto blocks = ceil_div<int64_t>(outputs, kOutputs);
  Matrix<A> packed;
  packed.resize_to_zeros(groups * blocks, taps * inputs * kOutputs);
  for (int64_t channel = 0; channel < groups * outputs; ++channel) {
    const int64_t group = channel / outputs;
    const int64_t output = channel % outputs;
    A* to = packed[group * blocks + output / kOutputs] + output % kOutputs;
    for (int64_t i = 0; i < taps * inputs; ++i) {
      to[i * kOutputs] = cast<A>(
          static_cast<const T*>(args.filter.data)[args.filter.offset(group, output, i % inputs, i / inputs)]);
    }
  }
  return packed;
}

// sums is [kOutputs, lanes].
template <class T, class A>
void multiply(const Tile<T>& tile, int64_t inputs, const A* weights, const Matrix<A>& sums) {
  using V = Vec<A>;
  for (int64_t first = 0; first < tile.lanes(); first += kStep<A>) {
    std::array<V, size_t{kOutputs} * kVectors> acc;
    acc.fill(V(0));
    for (const auto& tap : tile.taps()) {
      const A* factors = tile.similarities(tap) + first;
      for (int64_t input = 0; input < inputs; ++input) {
        const A* values = tile.values(tap, input) + first;
        const A* row = weights + (tap.index * inputs + input) * kOutputs;
        MYOP_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const V scaled = V::loadu(values + v * V::size()) * V::loadu(factors + v * V::size());
          MYOP_UNROLL
          for (int o = 0; o < kOutputs; ++o)
            acc[o * kVectors + v] = multiply_add(scaled, V(row[o]), acc[o * kVectors + v]);
        }
      }
    }
    MYOP_UNROLL
    for (int i = 0; i < kOutputs * kVectors; ++i)
      acc[i].store(sums[i / kVectors] + first + i % kVectors * V::size());
  }
}

template <class T, class A = Acc<T>>
void convolve(const ConvolveArgs& args) {
  const Pass& pass = args.pass;
  const Channels& channels = pass.channels;
  const Matrix<A> weights = packed_weights<T>(args);
  const Tiling tiling(pass.geometry);
  parallel_for(tiling.count, total_work(pass) / tiling.count, [&](int64_t begin, int64_t end) {
    Tile<T> tile(pass, tiling);
    Matrix<A> sums;
    sums.resize(kOutputs, kMaxLanes);
    for (int64_t index = begin; index < end; ++index) {
      tile.load(index);
      int64_t block = 0;
      for (int64_t channel = 0; channel < channels.groups * channels.outputs; ++channel) {
        const int64_t output = channel % channels.outputs;
        if (output == 0) tile.load_inputs(channel / channels.outputs);
        if (output % kOutputs == 0) multiply(tile, channels.inputs, weights[block++], sums);
        const A bias = args.bias == nullptr ? A{0} : cast<A>(static_cast<const T*>(args.bias)[channel]);
        const A* from = sums[output % kOutputs];
        tile.for_each_target(channel, [=](int64_t lane, T& target) { target = cast<T>(from[lane] + bias); });
      }
    }
  });
}

// The dot product of a tap's scaled input with each of the first kOutputs rows of `grads`. The next row is 1
// in the lanes that have a target: the others may hold pixels that are not finite.
template <class A>
MYOP_INLINE auto dot_with_gradients(const A* values, const A* factors, const Matrix<A>& grads,
                                    int64_t lanes) {
  using V = Vec<A>;
  std::array<V, kOutputs> dots;
  dots.fill(V(0));
  for (int64_t i = 0; i < lanes; i += V::size()) {
    const V scaled = (V::loadu(values + i) * V::loadu(factors + i)) & (V::loadu(grads[kOutputs] + i) > V(0));
    MYOP_UNROLL
    for (int o = 0; o < kOutputs; ++o) dots[o] = multiply_add(scaled, V::loadu(grads[o] + i), dots[o]);
  }
  return fold_lanes<V::size()>(dots);
}

// sums is [groups, outputs, taps, inputs].
template <class T, class A>
void add_weight_gradient(const Pass& pass, Tile<T>& tile, Matrix<A>& grads, A* sums) {
  const auto [groups, inputs, outputs] = pass.channels;
  const int64_t filter_size = pass.geometry.taps() * inputs;
  grads.resize_to_zeros(kOutputs + 1, kMaxLanes);
  tile.for_each_target(0, [to = grads[kOutputs]](int64_t lane, const T&) { to[lane] = 1; });
  for (int64_t group = 0; group < groups; ++group) {
    tile.load_inputs(group);
    for (int64_t output = 0; output < outputs; output += kOutputs) {
      const int64_t channel = group * outputs + output;
      const int64_t count = std::min<int64_t>(kOutputs, outputs - output);
      for (int64_t o = 0; o < count; ++o)
        tile.for_each_target(channel + o,
                             [to = grads[o]](int64_t lane, const T& grad) { to[lane] = cast<A>(grad); });
      for (const auto& tap : tile.taps()) {
        for (int64_t input = 0; input < inputs; ++input) {
          const auto dots =
              dot_with_gradients(tile.values(tap, input), tile.similarities(tap), grads, tile.lanes());
          A* to = sums + channel * filter_size + tap.index * inputs + input;
          for (int64_t o = 0; o < count; ++o) to[o * filter_size] += dots[o];
        }
      }
    }
  }
}

template <class T, class A = Acc<T>>
void weight_gradient(const WeightGradientArgs& args) {
  const Pass& pass = args.pass;
  const Tiling tiling(pass.geometry);
  const int64_t tiles = tiling.count;
  const int64_t elements =
      pass.channels.groups * pass.channels.outputs * pass.geometry.taps() * pass.channels.inputs;
  parallel_queue(args.partials, total_work(pass), [&](int64_t partial) {
    Tile<T> tile(pass, tiling);
    Matrix<A> grads;
    for (int64_t index = tiles * partial / args.partials; index < tiles * (partial + 1) / args.partials;
         ++index) {
      tile.load(index);
      add_weight_gradient(pass, tile, grads, static_cast<A*>(args.sums) + partial * elements);
    }
  });
}

}  // namespace

template <>
void convolve_directly(ThisCpu, const ConvolveArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() { convolve<T>(args); });
}

template <>
void direct_weight_gradient(ThisCpu, const WeightGradientArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() { weight_gradient<T>(args); });
}

}  // namespace myop::kernels::depth
