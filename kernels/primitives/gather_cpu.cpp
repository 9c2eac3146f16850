#include <cstring>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/rows.h"
#include "kernels/primitives/gather.h"

namespace myop::kernels::primitives {
namespace {

// Calls body(first point of a cloud, begin, end) with ranges of its rows, on several threads.
template <class Body>
void for_each_range(const Taps& taps, const Body& body) {
  parallel_for(taps.batch * taps.rows, taps.taps * taps.channels, [&](int64_t begin, int64_t end) {
    for (int64_t cloud = begin / taps.rows; cloud * taps.rows < end; ++cloud)
      body(cloud * taps.points, std::max(begin, cloud * taps.rows), std::min(end, (cloud + 1) * taps.rows));
  });
}

template <class Row>
constexpr bool kIsAnyRow = false;
template <class T>
constexpr bool kIsAnyRow<AnyRow<T>> = true;

// One cloud's features or their sums, by tap. It is held by value: a vector's store could alias anything
// else.
template <class T, class Row>
struct TappedCloud {
  T* data;
  Row channels;
  Indices index;
  int64_t last_tap;

  TappedCloud(const Taps& taps, const Row& channels, T* all, int64_t first_point)
      : data(all + first_point * channels.size),
        channels(channels),
        index(taps.index),
        last_tap(taps.batch * taps.rows * taps.taps - 1) {}

  MYOP_INLINE T* point(int64_t number) const { return data + number * channels.size; }

  MYOP_INLINE T* later_point(int64_t tap) const {
    constexpr int64_t kTapsAhead = 16;
    return point(std::max<int64_t>(index[std::min(tap + kTapsAhead, last_tap)], 0));
  }

  // The points are scattered, so each tap asks for a later one's. Short rows overlap their misses by
  // themselves.
  MYOP_INLINE void prefetch_after([[maybe_unused]] int64_t tap) const {
    if constexpr (kIsAnyRow<Row>) {
      constexpr int64_t kMaxBytes = 512;
      prefetch(later_point(tap), std::min<int64_t>(channels.size * sizeof(T), kMaxBytes));
    }
  }
};

template <class T, class Row>
void copy_rows(const TappedCloud<const T, Row> cloud, T* rows, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const int64_t index = cloud.index[row];
    T* to = rows + row * cloud.channels.size;
    cloud.prefetch_after(row);
    if (index < 0) {
      std::fill_n(to, cloud.channels.size, T(0));
    } else if constexpr (std::is_same_v<Row, OneVectorRow<T>> && std::is_same_v<T, Acc<T>>) {
      cloud.channels.lanes.store(to, cloud.channels.lanes.load(cloud.point(index)));
    } else {
      std::memcpy(to, cloud.point(index), cloud.channels.size * sizeof(T));
    }
  }
}

// One pass over a row's taps, for up to kVectors vectors of channels from `offset`. The row's last vector
// ends with it, and so may overlap the one before.
template <int kVectors, class T, class Row>
MYOP_INLINE void blend_vectors(const TappedCloud<const T, Row>& cloud, const Acc<T>* weights, int64_t first,
                               int64_t taps, int64_t offset, T* out) {
  using V = Vec<Acc<T>>;
  if constexpr (kVectors > 1) {
    if (cloud.channels.size - offset <= (kVectors - 1) * V::size())
      return blend_vectors<kVectors - 1>(cloud, weights, first, taps, offset, out);
  }
  const int64_t last =
      std::min<int64_t>(offset + (kVectors - 1) * V::size(), cloud.channels.size - V::size());
  const auto start = [&](int i) MYOP_INLINE_LAMBDA {
    return i + 1 < kVectors ? offset + int64_t{i} * V::size() : last;
  };
  const AllLanes<Acc<T>> lanes;
  std::array<V, kVectors> sums;
  sums.fill(V(0));
  for (int64_t tap = first; tap < first + taps; ++tap) {
    const T* later = cloud.later_point(tap);
    prefetch(later + offset, kVectors * V::size() * sizeof(T));
    prefetch(later + last + V::size() - 1, 1);
    const int64_t index = cloud.index[tap];
    if (index < 0) continue;
    MYOP_UNROLL
    for (int i = 0; i < kVectors; ++i)
      sums[i] = multiply_add(V(weights[tap]), lanes.load(cloud.point(index) + start(i)), sums[i]);
  }
  MYOP_UNROLL
  for (int i = 0; i < kVectors; ++i) lanes.store(out + start(i), sums[i]);
}

template <class T, class Row>
void blend_rows(const TappedCloud<const T, Row> cloud, const Acc<T>* weights, int64_t taps, T* rows,
                int64_t begin, int64_t end) {
  constexpr int kVectors = 8;
  constexpr int64_t kLanes = Vec<Acc<T>>::size();
  const int64_t size = cloud.channels.size;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t first = row * taps;
    if (kIsAnyRow<Row> && size >= kLanes) {
      for (int64_t offset = 0; offset < size; offset += kVectors * kLanes)
        blend_vectors<kVectors>(cloud, weights, first, taps, offset, rows + row * size);
      continue;
    }
    cloud.channels.for_each_lanes([&]<class Lanes>(Lanes lanes, int64_t offset) MYOP_INLINE_LAMBDA {
      using Value = typename Lanes::Value;
      Value sum(0);
      for (int64_t tap = first; tap < first + taps; ++tap) {
        const int64_t index = cloud.index[tap];
        if (index >= 0) sum = multiply_add(Value(weights[tap]), lanes.load(cloud.point(index) + offset), sum);
      }
      lanes.store(rows + row * size + offset, sum);
    });
  }
}

// Adds one cloud's rows to those of its points that lie in [begin, end).
template <class T, class Row>
void scatter_to(const Taps taps, int64_t cloud, const Row channels, const T* rows, int64_t stride,
                Acc<T>* sums, int64_t begin, int64_t end) {
  const auto* weights = static_cast<const Acc<T>*>(taps.weights);
  const TappedCloud targets(taps, channels, sums, cloud * taps.points);
  for (int64_t row = cloud * taps.rows; row < (cloud + 1) * taps.rows; ++row) {
    for (int64_t tap = row * taps.taps; tap < (row + 1) * taps.taps; ++tap) {
      targets.prefetch_after(tap);
      const int64_t index = taps.index[tap];
      if (index < begin || index >= end) continue;
      const Acc<T> weight = weights == nullptr ? 1 : weights[tap];
      const T* from = rows + row * stride;
      Acc<T>* to = targets.point(index);
      channels.for_each_lanes([&]<class Lanes>(Lanes lanes, int64_t offset) MYOP_INLINE_LAMBDA {
        lanes.store(to + offset, multiply_add(typename Lanes::Value(weight), lanes.load(from + offset),
                                              lanes.load(to + offset)));
      });
    }
  }
}

// A thread owns a range of the points and passes over the others' taps, so sums keep one order. Passing over
// a tap costs more than adding a short row, so then the threads own whole clouds.
template <class T, class Row>
void scatter_rows(const Taps& taps, const Row& channels, const T* rows, int64_t stride, Acc<T>* sums) {
  constexpr int64_t kMaxShortRow = 16;
  const int64_t unit = channels.size <= kMaxShortRow ? taps.points : 1;
  const int64_t units = taps.batch * taps.points / unit;
  const int64_t threads =
      std::min<int64_t>(useful_threads(taps.batch * taps.rows * taps.taps * channels.size), units);
  parallel_tasks(static_cast<int>(threads), [&](int task) {
    const int64_t begin = units * task / threads * unit;
    const int64_t end = units * (task + 1) / threads * unit;
    for (int64_t cloud = begin / taps.points; cloud * taps.points < end; ++cloud) {
      const int64_t first = cloud * taps.points;
      scatter_to(taps, cloud, channels, rows, stride, sums, std::max<int64_t>(begin - first, 0), end - first);
    }
  });
}

}  // namespace

template <>
void gather(ThisCpu, const Taps& taps, const void* features, void* rows, const char* /*bad_index*/) {
  dispatch_floating(taps.dtype, [&]<class T>() {
    const auto* from = static_cast<const T*>(features);
    auto* to = static_cast<T*>(rows);
    const auto* weights = static_cast<const Acc<T>*>(taps.weights);
    dispatch_row<T>(taps.channels, [&](const auto& channels) {
      for_each_range(taps, [&](int64_t first_point, int64_t begin, int64_t end) {
        const TappedCloud cloud(taps, channels, from, first_point);
        if (weights == nullptr && taps.taps == 1) return copy_rows(cloud, to, begin, end);
        blend_rows(cloud, weights, taps.taps, to, begin, end);
      });
    });
  });
}

template <>
void scatter_add(ThisCpu, const Taps& taps, const void* rows, int64_t stride, void* sums,
                 bool /*deterministic*/) {
  dispatch_floating(taps.dtype, [&]<class T>() {
    dispatch_row<T>(taps.channels, [&](const auto& channels) {
      scatter_rows(taps, channels, static_cast<const T*>(rows), stride, static_cast<Acc<T>*>(sums));
    });
  });
}

template <>
void dot_gathered(ThisCpu, const Taps& taps, const void* features, const void* rows, void* dots) {
  dispatch_floating(taps.dtype, [&]<class T>() {
    const AnyRow<T> channels{taps.channels};
    for_each_range(taps, [&](int64_t first_point, int64_t begin, int64_t end) {
      const TappedCloud cloud(taps, channels, static_cast<const T*>(features), first_point);
      for (int64_t row = begin; row < end; ++row) {
        const T* other = static_cast<const T*>(rows) + row * channels.size;
        for (int64_t tap = row * taps.taps; tap < (row + 1) * taps.taps; ++tap) {
          const int64_t index = cloud.index[tap];
          cloud.prefetch_after(tap);
          static_cast<Acc<T>*>(dots)[tap] =
              index < 0 ? 0 : dot_rows(channels, std::array{cloud.point(index)}, other)[0];
        }
      }
    });
  });
}

}  // namespace myop::kernels::primitives
