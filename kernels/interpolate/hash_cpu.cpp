// A level's rows are a few numbers each, too short for a vector. So all the arithmetic has a point in each
// lane, and the rows of a tile are copied together first, by loads that do not wait for each other.
#include <vector>

#include "kernels/interpolate/hash_math.h"
#include "kernels/interpolate/tile.h"

namespace myop::kernels::interpolate {
namespace {

// Up to kTileSize consecutive points, and their cells on one level.
template <class A, class Real, size_t kDims>
class HashTile {
 public:
  HashTile(const HashArgs& args, PointRange range)
      : range(range), directed_(args.direction != nullptr), smoothstep_(args.smoothstep) {
    for (int i = 0; i < kTileSize; ++i) {
      const int64_t first = int{kDims} * range[std::min(i, range.count - 1)];
      for (int a = 0; a < int{kDims}; ++a) {
        const Real coordinate = static_cast<const Real*>(args.points)[first + a];
        given.fields[a][i] = coordinate;
        const A along = directed_ ? static_cast<A>(static_cast<const Real*>(args.direction)[first + a]) : 0;
        direction_.fields[a][i] = unless_clamped(along, coordinate);
      }
    }
    for (int i = 0; i < kTileSize; ++i) poison[i] = has_nan(given.get(i)) ? NAN : 0;
  }

  void locate(const HashLevel level) {
    for (int a = 0; a < int{kDims}; ++a) {
      MYOP_KEEP_LOOP
      for (int i = 0; i < kTileSize; ++i) {
        uint32_t low = 0;
        cells_.set(a, i, locate_on_level<A>(clamp_to_unit(given.fields[a][i]), level.scale, low));
        lows_.fields[a][i] = low;
      }
    }
    MYOP_KEEP_LOOP
    for (int i = 0; i < kTileSize; ++i) {
      MYOP_UNROLL
      for (int c = 0; c < kCornersIn<kDims>; ++c) {
        PerAxis<uint32_t, kDims> vertex{};
        MYOP_UNROLL
        for (int a = 0; a < int{kDims}; ++a) vertex[a] = lows_.fields[a][i] + end_of<kDims>(c, a);
        rows.fields[c][i] = level.row(vertex);
      }
    }
  }

  // The other corners, at the high end of x, mostly share these lines.
  template <class T>
  void prefetch_rows(const T* first_row, int64_t channels) const {
    for (int c = 0; c < kCornersIn<kDims> / 2; ++c) {
      for (const uint32_t row : rows.fields[c]) prefetch(first_row + row * channels, 1);
    }
  }

  // A level is either weighed or asked for its slopes, and only once.
  void weigh() {
    smooth_cells();
    if (directed_) {
      for (int i = 0; i < kTileSize; ++i) weights.set(i, corner_weights(cells_.get(i), direction_.get(i)));
    } else {
      for (int i = 0; i < kTileSize; ++i) weights.set(i, corner_weights(cells_.get(i)));
    }
  }

  TileOf<A, kDims> slopes(const TileOf<A, kCornersIn<kDims>>& dots) {
    TileOf<A, kDims> found;
    if (directed_ && smoothstep_) {
      for (int i = 0; i < kTileSize; ++i)
        found.set(i, smoothed_point_gradient(cells_.get(i), dots.get(i), direction_.get(i)));
      return found;
    }
    smooth_cells();
    if (directed_) {
      for (int i = 0; i < kTileSize; ++i)
        found.set(i, point_gradient(cells_.get(i), dots.get(i), direction_.get(i)));
    } else {
      for (int i = 0; i < kTileSize; ++i) found.set(i, point_gradient(cells_.get(i), dots.get(i)));
    }
    return found;
  }

  bool in_one_cell() const {
    uint32_t differences = 0;
    for (const auto& lows : lows_.fields) {
      for (const uint32_t low : lows) differences |= low ^ lows[0];
    }
    return differences == 0;
  }

  PointRange range;
  TileOf<Real, kDims> given;
  std::array<A, kTileSize> poison;  // NaN for a point that has one, and otherwise 0
  TileOf<uint32_t, kCornersIn<kDims>> rows;
  TileOf<A, kCornersIn<kDims>> weights;

 private:
  void smooth_cells() {
    if (!smoothstep_) return;
    for (int i = 0; i < kTileSize; ++i) {
      const Cell<A, kDims> cell = smoothed(cells_.get(i));
      MYOP_UNROLL
      for (int a = 0; a < int{kDims}; ++a) cells_.set(a, i, cell[a]);
    }
  }

  bool directed_;
  bool smoothstep_;
  TileOf<A, kDims> direction_;
  TileOf<uint32_t, kDims> lows_;
  CellTile<A, kDims> cells_;
};

// kWidth numbers for each point of a tile, point by point.
template <class A, int kWidth>
using Packs = std::array<A, size_t{kTileSize} * kWidth>;

template <class To, class From, size_t kCount>
MYOP_INLINE std::array<To, kCount> converted(const std::array<From, kCount>& from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else {
    const AllLanes<float> lanes;
    std::array<To, kCount> to;
    for (size_t i = 0; i < kCount; i += Vec<float>::size()) lanes.store(&to[i], lanes.load(&from[i]));
    return to;
  }
}

// Point i's pack is at source(i).
template <int kWidth, class T, class Source>
MYOP_INLINE Packs<Acc<T>, kWidth> gather(const Source& source) {
  Packs<T, kWidth> packs;
  MYOP_UNROLL
  for (int i = 0; i < kTileSize; ++i) std::memcpy(&packs[i * kWidth], source(i), kWidth * sizeof(T));
  return converted<Acc<T>>(packs);
}

template <int kWidth, class T>
MYOP_INLINE auto gather_grads(const HashArgs& args, PointRange range, int64_t column) {
  const T* grads = static_cast<const T*>(args.grad) + column;
  return gather<kWidth, T>([&](int i) { return grads + range[std::min(i, range.count - 1)] * args.columns; });
}

// Calls body(corner, its packs) for the channels from `channel` on.
template <int kWidth, class T, size_t kDims, class Body>
MYOP_INLINE void for_each_corner(const HashArgs& args, const HashLevel& level,
                                 const TileOf<uint32_t, kCornersIn<kDims>>& rows, int64_t channel,
                                 const Body& body) {
  const int64_t channels = args.channels;
  const T* table = static_cast<const T*>(args.table) + level.first_row * channels + channel;
  std::array<Packs<Acc<T>, kWidth>, kCornersIn<kDims>> packs;
  MYOP_KEEP_LOOP
  for (int c = 0; c < kCornersIn<kDims>; ++c)
    packs[c] = gather<kWidth, T>([&](int i) { return table + rows.fields[c][i] * channels; });
  for (int c = 0; c < kCornersIn<kDims>; ++c) body(c, packs[c]);
}

template <class Body>
void for_each_tile_of_points(const HashArgs& args, const Body& body) {
  parallel_for(ceil_div<int64_t>(args.count, kTileSize), args.columns * kTileSize << args.dims,
               [&](int64_t begin, int64_t end) {
                 for (int64_t tile = begin; tile < end; ++tile) body(tile_at(tile * kTileSize, args.count));
               });
}

template <class T, class Real, int kWidth, size_t kDims, class A = Acc<T>>
void sample(const HashArgs& args, HashLevels levels, PointRange range) {
  HashTile<A, Real, kDims> tile(args, range);
  T* out = static_cast<T*>(args.out) + range.first * args.columns;
  for (const HashLevel& level : levels) {
    tile.locate(level);
    tile.prefetch_rows(static_cast<const T*>(args.table) + level.first_row * args.channels, args.channels);
    tile.weigh();
    for (int64_t channel = 0; channel < args.channels; channel += kWidth, out += kWidth) {
      Packs<A, kWidth> sums;
      for (int i = 0; i < kTileSize; ++i) {
        for (int f = 0; f < kWidth; ++f) sums[i * kWidth + f] = tile.poison[i];
      }
      for_each_corner<kWidth, T, kDims>(args, level, tile.rows, channel, [&](int c, const auto& values) {
        MYOP_KEEP_LOOP
        for (int i = 0; i < kTileSize; ++i) {
          const A weight = tile.weights.fields[c][i];
          MYOP_UNROLL
          for (int f = 0; f < kWidth; ++f)
            sums[i * kWidth + f] = multiply_add(weight, values[i * kWidth + f], sums[i * kWidth + f]);
        }
      });
      const Packs<T, kWidth> results = converted<T>(sums);
      for (int i = 0; i < range.count; ++i)
        std::memcpy(out + i * args.columns, &results[i * kWidth], kWidth * sizeof(T));
    }
  }
}

template <class T, class Real, int kWidth, size_t kDims, class A = Acc<T>>
void slope(const HashArgs& args, HashLevels levels, PointRange range) {
  HashTile<A, Real, kDims> tile(args, range);
  TileOf<A, kDims> total{};
  int64_t column = 0;
  for (const HashLevel& level : levels) {
    tile.locate(level);
    tile.prefetch_rows(static_cast<const T*>(args.table) + level.first_row * args.channels, args.channels);
    TileOf<A, kCornersIn<kDims>> dots{};
    for (int64_t channel = 0; channel < args.channels; channel += kWidth, column += kWidth) {
      const auto grads = gather_grads<kWidth, T>(args, range, column);
      for_each_corner<kWidth, T, kDims>(args, level, tile.rows, channel, [&](int c, const auto& values) {
        MYOP_KEEP_LOOP
        for (int i = 0; i < kTileSize; ++i) {
          for (int f = 0; f < kWidth; ++f)
            dots.fields[c][i] =
                multiply_add(grads[i * kWidth + f], values[i * kWidth + f], dots.fields[c][i]);
        }
      });
    }
    const TileOf<A, kDims> slopes = tile.slopes(dots);
    for (int a = 0; a < int{kDims}; ++a) {
      for (int i = 0; i < kTileSize; ++i) total.fields[a][i] += slopes.fields[a][i];
    }
  }
  for (int i = 0; i < range.count; ++i) {
    for (int a = 0; a < int{kDims}; ++a) {
      static_cast<Real*>(args.out)[int{kDims} * range[i] + a] =
          unless_clamped(total.fields[a][i], tile.given.fields[a][i]) + tile.poison[i];
    }
  }
}

template <int kWidth, class A>
MYOP_INLINE void add_pack(A* to, const A* pack) {
  std::array<A, kWidth> sum;
  std::memcpy(sum.data(), to, sizeof(sum));
  for (int f = 0; f < kWidth; ++f) sum[f] += pack[f];
  std::memcpy(to, sum.data(), sizeof(sum));
}

template <class T, class Real, int kWidth, size_t kDims, class A = Acc<T>>
void splat_on_level(const HashArgs& args, const HashLevel& level, HashTile<A, Real, kDims>& tile,
                    int64_t column) {
  const int64_t channels = args.channels;
  tile.locate(level);
  tile.prefetch_rows(static_cast<A*>(args.out) + level.first_row * channels, channels);
  tile.weigh();
  const bool in_one_cell = tile.in_one_cell();
  for (int64_t channel = 0; channel < channels; channel += kWidth) {
    A* table = static_cast<A*>(args.out) + level.first_row * channels + channel;
    const auto grads = gather_grads<kWidth, T>(args, tile.range, column + channel);
    std::array<Packs<A, kWidth>, kCornersIn<kDims>> shares;
    for (int c = 0; c < kCornersIn<kDims>; ++c) {
      MYOP_KEEP_LOOP
      for (int i = 0; i < kTileSize; ++i) {
        for (int f = 0; f < kWidth; ++f) {
          const A share = tile.weights.fields[c][i] * grads[i * kWidth + f];
          shares[c][i * kWidth + f] = tile.poison[i] == 0 ? share : 0;
        }
      }
    }
    // Summing these first is quicker, and keeps small terms from being rounded away against a large total.
    int count = tile.range.count;
    if (in_one_cell && count == kTileSize) {
      for (Packs<A, kWidth>& share : shares) {
        MYOP_UNROLL
        for (int half = kTileSize * kWidth / 2; half >= kWidth; half /= 2) {
          for (int f = 0; f < half; ++f) share[f] += share[half + f];
        }
      }
      count = 1;
    }
    for (int i = 0; i < count; ++i) {
      MYOP_UNROLL
      for (int c = 0; c < kCornersIn<kDims>; ++c)
        add_pack<kWidth>(table + tile.rows.fields[c][i] * channels, &shares[c][i * kWidth]);
    }
  }
}

}  // namespace

template <>
void hash_sample(ThisCpu, const HashArgs& args, HashLevels levels) {
  dispatch_hash(args, [&]<class T, class Real, int kWidth, size_t kDims, bool>() {
    for_each_tile_of_points(args,
                            [&](PointRange range) { sample<T, Real, kWidth, kDims>(args, levels, range); });
  });
}

template <>
void hash_point_grad(ThisCpu, const HashArgs& args, HashLevels levels) {
  dispatch_hash(args, [&]<class T, class Real, int kWidth, size_t kDims, bool>() {
    for_each_tile_of_points(args,
                            [&](PointRange range) { slope<T, Real, kWidth, kDims>(args, levels, range); });
  });
}

// A level has one owner, so there are no atomics. An owner of several reads each line of grad for them all.
template <>
void hash_splat(ThisCpu, const HashArgs& args, HashLevels levels) {
  const int64_t work = args.count * args.columns << args.dims;
  const int64_t per_task = std::max<int64_t>(std::ssize(levels) / useful_threads(work) / 4, 1);
  dispatch_hash(args, [&]<class T, class Real, int kWidth, size_t kDims, bool>() {
    parallel_queue(ceil_div(std::ssize(levels), per_task), work, [&](int64_t task) {
      // The finest levels take longest, and go first.
      const int64_t end = std::ssize(levels) - task * per_task;
      for (int64_t first = 0; first < args.count; first += kTileSize) {
        HashTile<Acc<T>, Real, kDims> tile(args, tile_at(first, args.count));
        for (int64_t level = std::max<int64_t>(end - per_task, 0); level < end; ++level)
          splat_on_level<T, Real, kWidth, kDims>(args, levels[level], tile, level * args.channels);
      }
    });
  });
}

}  // namespace myop::kernels::interpolate
