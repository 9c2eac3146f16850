#include <cstring>

#include "kernels/common/parallel.h"
#include "kernels/common/rows.h"
#include "kernels/points/gather.h"

namespace myop::kernels {
namespace {

// Calls body(row, first point of its cloud) for every row, on several threads.
template <class Body>
void for_each_row(const Taps& taps, const Body& body) {
  parallel_for(taps.batch * taps.rows, taps.taps * taps.channels, [&](int64_t begin, int64_t end) {
    for (int64_t cloud = begin / taps.rows; cloud * taps.rows < end; ++cloud) {
      const int64_t last = std::min(end, (cloud + 1) * taps.rows);
      for (int64_t row = std::max(begin, cloud * taps.rows); row < last; ++row)
        body(row, cloud * taps.points);
    }
  });
}

// The points are scattered, so each row asks for those of a later one.
template <class T>
MYOP_INLINE void prefetch_ahead(const Taps& taps, const T* cloud, int64_t tap) {
  constexpr int64_t kTapsAhead = 8;
  constexpr int64_t kMostBytes = 512;
  const int64_t index = taps.index[std::min(tap + kTapsAhead, taps.batch * taps.rows * taps.taps - 1)];
  prefetch(cloud + std::max<int64_t>(index, 0) * taps.channels,
           std::min<int64_t>(taps.channels * sizeof(T), kMostBytes));
}

template <class T>
void copy_points(const Taps& taps, const T* features, T* rows) {
  for_each_row(taps, [&](int64_t row, int64_t first_point) MYOP_INLINE_LAMBDA {
    const T* cloud = features + first_point * taps.channels;
    const int64_t index = taps.index[row];
    prefetch_ahead(taps, cloud, row);
    if (index < 0) {
      std::fill_n(rows + row * taps.channels, taps.channels, T(0));
    } else {
      std::memcpy(rows + row * taps.channels, cloud + index * taps.channels, taps.channels * sizeof(T));
    }
  });
}

template <class T, class Row>
void blend_points(const Taps& taps, const Row& channels, const T* features, T* rows) {
  const auto* weights = static_cast<const Acc<T>*>(taps.weights);
  for_each_row(taps, [&](int64_t row, int64_t first_point) MYOP_INLINE_LAMBDA {
    const T* cloud = features + first_point * channels.size;
    const int64_t begin = row * taps.taps;
    const int64_t end = begin + taps.taps;
    for (int64_t tap = begin; tap < end; ++tap) prefetch_ahead(taps, cloud, tap);
    channels.for_each_lanes([&]<class Lanes>(Lanes lanes, int64_t offset) MYOP_INLINE_LAMBDA {
      using Value = typename Lanes::Value;
      Value sum(0);
      for (int64_t tap = begin; tap < end; ++tap) {
        const int64_t index = taps.index[tap];
        if (index < 0) continue;
        sum = multiply_add(Value(weights[tap]), lanes.load(cloud + index * channels.size + offset), sum);
      }
      lanes.store(rows + row * channels.size + offset, sum);
    });
  });
}

// A thread owns a range of the points and passes over the others' taps, so sums keep one order.
template <class T, class Row>
void scatter_rows(const Taps& taps, const Row& channels, const T* rows, int64_t stride, Acc<T>* sums) {
  const auto* weights = static_cast<const Acc<T>*>(taps.weights);
  const int threads = useful_threads(taps.batch * taps.rows * taps.taps * channels.size);
  parallel_tasks(threads, [&](int task) {
    const int64_t begin = taps.batch * taps.points * task / threads;
    const int64_t end = taps.batch * taps.points * (task + 1) / threads;
    for (int64_t cloud = begin / taps.points; cloud * taps.points < end; ++cloud) {
      for (int64_t row = cloud * taps.rows; row < (cloud + 1) * taps.rows; ++row) {
        for (int64_t tap = row * taps.taps; tap < (row + 1) * taps.taps; ++tap) {
          prefetch_ahead(taps, sums + cloud * taps.points * channels.size, tap);
          const int64_t point = cloud * taps.points + taps.index[tap];
          if (taps.index[tap] < 0 || point < begin || point >= end) continue;
          const Acc<T> weight = weights == nullptr ? 1 : weights[tap];
          const T* from = rows + row * stride;
          Acc<T>* to = sums + point * channels.size;
          channels.for_each_lanes([&]<class Lanes>(Lanes lanes, int64_t offset) MYOP_INLINE_LAMBDA {
            lanes.store(to + offset, multiply_add(typename Lanes::Value(weight), lanes.load(from + offset),
                                                  lanes.load(to + offset)));
          });
        }
      }
    }
  });
}

}  // namespace

template <>
void gather_points(ThisCpu, const Taps& taps, const void* features, void* rows) {
  dispatch_floating(taps.dtype, [&]<class T>() {
    const auto* from = static_cast<const T*>(features);
    auto* to = static_cast<T*>(rows);
    if (taps.weights == nullptr && taps.taps == 1) return copy_points(taps, from, to);
    dispatch_row<T>(taps.channels, [&](const auto& channels) { blend_points(taps, channels, from, to); });
  });
}

template <>
void scatter_points(ThisCpu, const Taps& taps, const void* rows, int64_t stride, void* sums) {
  dispatch_floating(taps.dtype, [&]<class T>() {
    dispatch_row<T>(taps.channels, [&](const auto& channels) {
      scatter_rows(taps, channels, static_cast<const T*>(rows), stride, static_cast<Acc<T>*>(sums));
    });
  });
}

template <>
void dot_points(ThisCpu, const Taps& taps, const void* features, const void* rows, void* dots) {
  dispatch_floating(taps.dtype, [&]<class T>() {
    const AnyRow<T> channels{taps.channels};
    for_each_row(taps, [&](int64_t row, int64_t first_point) {
      const T* cloud = static_cast<const T*>(features) + first_point * channels.size;
      const T* other = static_cast<const T*>(rows) + row * channels.size;
      for (int64_t tap = row * taps.taps; tap < (row + 1) * taps.taps; ++tap) {
        const int64_t index = taps.index[tap];
        static_cast<Acc<T>*>(dots)[tap] =
            index < 0 ? 0 : dot_rows(channels, std::array{cloud + index * channels.size}, other)[0];
      }
    });
  });
}

}  // namespace myop::kernels
