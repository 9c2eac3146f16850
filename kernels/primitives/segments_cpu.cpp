#include "kernels/primitives/segments.h"

#include <bit>
#include <utility>

#include "kernels/common/cpu/matrix.h"
#include "kernels/common/cpu/parallel.h"

namespace myop::kernels::primitives {
namespace {

constexpr int64_t kRowsAhead = 8;

// Calls body(first segment, end) on the threads, in tasks of about as many positions and segments.
template <class Body>
void for_each_task(const Segments& segments, const Body& body) {
  constexpr int64_t kTaskSize = 2048;
  const int64_t size = segments.positions + segments.count;
  const auto first_of = [&](int64_t task) {
    int64_t low = 0;
    for (int64_t high = segments.count; low < high;) {
      const int64_t middle = low + (high - low) / 2;
      segments.begin(middle) + middle < task* kTaskSize ? low = middle + 1 : high = middle;
    }
    return low;
  };
  parallel_queue(ceil_div(size, kTaskSize), size * segments.channels,
                 [&](int64_t task) { body(first_of(task), first_of(task + 1)); });
}

// Calls body(row of the values, its position within the segment, the calls before), and returns their number.
template <class T, class Body>
MYOP_INLINE int32_t for_each_row(const Segments& segments, int64_t segment, const T* values,
                                 const Body& body) {
  const int64_t begin = segments.begin(segment);
  const int64_t end = segments.begin(segment + 1);
  int32_t rows = 0;
  for (int64_t position = begin; position < end; ++position) {
    if (segments.order && position + kRowsAhead < segments.positions) {
      const int64_t later = segments.row(position + kRowsAhead);
      if (later >= 0)
        prefetch(values + later * segments.channels, std::min<int64_t>(segments.channels * sizeof(T), 512));
    }
    const int64_t row = segments.row(position);
    if (row >= 0) body(values + row * segments.channels, static_cast<int32_t>(position - begin), rows++);
  }
  return rows;
}

// For the same elements of a Matrix. A load would have to wait for a masked store to reach the cache.
template <template <class> class Lanes, class A>
MYOP_INLINE auto padded(const Lanes<A>& /*lanes*/) {
  return std::conditional_t<std::is_same_v<Lanes<A>, OneLane<A>>, OneLane<A>, AllLanes<A>>();
}

template <class T>
void sum_segments(const Segments& segments, const T* values, T* out, int32_t* marks) {
  using A = Acc<T>;
  constexpr int32_t kBlock = 256;  // summing in blocks keeps a long segment accurate
  const int64_t channels = segments.channels;
  for_each_task(segments, [&](int64_t first, int64_t end) {
    Matrix<A> sums;
    sums.resize_to_zeros(2, channels);
    A* block = sums[0];
    A* total = sums[1];
    dispatch_row<T>(channels, [&](const auto& row) {
      for (int64_t segment = first; segment < end; ++segment) {
        const auto add = [&](const T* from, int32_t, int32_t earlier) MYOP_INLINE_LAMBDA {
          row.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
            padded(lanes).store(block + c, padded(lanes).load(block + c) + lanes.load(from + c));
          });
          for (int64_t c = 0; earlier % kBlock == kBlock - 1 && c < channels; ++c)
            total[c] += std::exchange(block[c], A{0});
        };
        const int32_t rows = for_each_row(segments, segment, values, add);
        const auto divisor = static_cast<A>(segments.op == SegmentOp::kMean ? std::max(rows, 1) : 1);
        row.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
          using Value = typename decltype(lanes)::Value;
          if (out != nullptr)
            lanes.store(out + segment * channels + c,
                        (lanes.load(total + c) + lanes.load(block + c)) / Value(divisor));
          padded(lanes).store(block + c, Value(0));
          padded(lanes).store(total + c, Value(0));
        });
        if (marks != nullptr) std::fill_n(marks + segment * channels, channels, rows);
      }
    });
  });
}

template <class T>
void select_in_segments(const Segments& segments, const T* values, T* out, int32_t* marks) {
  using A = Acc<T>;
  using V = Vec<A>;
  using Mark = at::vec::int_same_size_t<A>;
  const int64_t channels = segments.channels;
  const A sign = segments.op == SegmentOp::kMin ? -1 : 1;
  for_each_task(segments, [&](int64_t first, int64_t end) {
    Matrix<A> rows;
    rows.resize_to_zeros(3, channels);
    A* next = rows[0];
    A* best = rows[1];
    A* chosen = rows[2];  // the bits of integers
    const int64_t stride = rows.stride();
    const auto compare = [&](const T* from, int32_t position, int32_t earlier) MYOP_INLINE_LAMBDA {
      copy_row(AnyRow<T>{channels}, earlier == 0 ? best : next, from, sign);
      const V mark = at::vec::cast<A>(Vec<Mark>(position));
      for (int64_t c = 0; c < stride; c += V::size()) {
        if (earlier == 0) {
          mark.store(chosen + c);
          continue;
        }
        const V value = V::loadu(next + c);
        const V old = V::loadu(best + c);
        const V keeps = (value <= old) | old.isnan();
        V::blendv(value, old, keeps).store(best + c);
        V::blendv(mark, V::loadu(chosen + c), keeps).store(chosen + c);
      }
    };
    for (int64_t segment = first; segment < end; ++segment) {
      const bool empty = for_each_row(segments, segment, values, compare) == 0;
      if (empty) std::fill_n(best, 2 * stride, A{0});
      if (out != nullptr) rows.store_row(1, out + segment * channels, channels, empty ? 1 : sign);
      for (int64_t c = 0; marks != nullptr && c < channels; ++c)
        marks[segment * channels + c] = static_cast<int32_t>(std::bit_cast<Mark>(chosen[c]));
    }
  });
}

// Calls body(row, its share of the gradient) for the positions of some segments whose rows are wanted.
template <class T, class Wanted, class Body>
void for_each_share(const Segments& segments, int64_t first, int64_t end, const T* grad, const int32_t* marks,
                    const Wanted& wanted, const Body& body) {
  using A = Acc<T>;
  const int64_t channels = segments.channels;
  Matrix<A> rows;
  rows.resize_to_zeros(2, channels);
  A* whole = rows[0];
  A* share = rows[1];
  for (int64_t segment = first; segment < end; ++segment) {
    const int64_t begin = segments.begin(segment);
    const auto length = static_cast<int32_t>(segments.begin(segment + 1) - begin);
    const int32_t* own_marks = marks == nullptr ? nullptr : marks + segment * channels;
    bool loaded = false;
    for (int32_t rank = 0; rank < length; ++rank) {
      const int64_t row = segments.row(begin + rank);
      if (!wanted(row)) continue;
      if (segments.op == SegmentOp::kPad) {
        if (rank < segments.size)
          rows.load_row(0, grad + (segment * segments.size + rank) * channels, channels);
        body(row, rank < segments.size ? whole : share);
        continue;
      }
      if (!std::exchange(loaded, true)) {
        const int32_t mean_of = own_marks == nullptr ? length : own_marks[0];
        rows.load_row(0, grad + segment * channels, channels,
                      segments.op == SegmentOp::kMean ? 1 / static_cast<A>(mean_of) : 1);
      }
      if (segments.selects()) {
        for (int64_t c = 0; c < channels; ++c) {
          const A value = whole[c];
          share[c] = own_marks[c] == rank ? value : 0;
        }
      }
      body(row, segments.selects() ? share : whole);
    }
  }
}

}  // namespace

template <>
void segment_reduce(ThisCpu, const Segments& segments, const void* values, void* out, int32_t* marks) {
  dispatch_floating(segments.dtype, [&]<class T>() {
    const auto reduce = segments.selects() ? select_in_segments<T> : sum_segments<T>;
    reduce(segments, static_cast<const T*>(values), static_cast<T*>(out), marks);
  });
}

template <>
void segment_pad(ThisCpu, const Segments& segments, const void* values, void* out) {
  dispatch_floating(segments.dtype, [&]<class T>() {
    const int64_t channels = segments.channels;
    parallel_for(segments.count, segments.size * channels, [&](int64_t first, int64_t end) {
      for (int64_t segment = first; segment < end; ++segment) {
        const int64_t begin = segments.begin(segment);
        const int64_t kept = std::min(segments.begin(segment + 1) - begin, segments.size);
        T* to = static_cast<T*>(out) + segment * segments.size * channels;
        for (int64_t position = begin; position < begin + kept; ++position)
          to = std::copy_n(static_cast<const T*>(values) + segments.row(position) * channels, channels, to);
        std::fill_n(to, (segments.size - kept) * channels, T{0});
      }
    });
  });
}

template <>
void segment_gradient(ThisCpu, const Segments& segments, const void* any_grad, const int32_t* marks,
                      void* out, bool) {
  dispatch_floating(segments.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int64_t channels = segments.channels;
    const auto* grad = static_cast<const T*>(any_grad);
    if (!segments.order) {
      const auto store = [&](int64_t row, const A* share) {
        copy_row(AnyRow<T>{channels}, static_cast<T*>(out) + row * channels, share, A{1});
      };
      return for_each_task(segments, [&](int64_t first, int64_t end) {
        for_each_share(
            segments, first, end, grad, marks, [](int64_t) { return true; }, store);
      });
    }
    const auto add = [&](int64_t row, const A* share) {
      A* to = static_cast<A*>(out) + row * channels;
      AnyRow<A>{channels}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
        lanes.store(to + c, lanes.load(to + c) + lanes.load(share + c));
      });
    };
    // Each thread owns a range of the rows, so the sums keep their order.
    parallel_for(segments.rows, channels, [&](int64_t first, int64_t end) {
      std::fill(static_cast<A*>(out) + first * channels, static_cast<A*>(out) + end * channels, A{0});
      const auto owned = [=](int64_t row) { return row >= first && row < end; };
      for_each_share(segments, 0, segments.count, grad, marks, owned, add);
    });
  });
}

}  // namespace myop::kernels::primitives
