// The CPU's way through the windows, in both directions. It copies one head of a group of points into scratch
// matrices, and takes its queries a few at a time through small GEMMs. Scores are [key][query], so
// that the softmax has a query in each lane.
//
// A group is one window. Without tables it may be several small ones, which would each leave most lanes idle,
// and then the pairs that span two are masked.
#pragma once

#include <initializer_list>
#include <limits>
#include <vector>

#include "kernels/attention/window_tables_cpu.h"

namespace myop::kernels::attention {
inline namespace CPU_CAPABILITY {

inline HeadRows contiguous_rows(const WindowAttentionArgs& args, const void* data) {
  return {data, args.heads * args.channels, args.channels};
}

// Copies between the arguments' rows and scratch matrices. Only this depends on the features' own type.
template <class A>
class RowCopier {
 public:
  RowCopier(const WindowAttentionArgs& args, int64_t head) : args_(args), head_(head) {}

  void load(const Matrix<A>& to, const HeadRows& from, const int64_t* points, int64_t count,
            A factor = 1) const {
    dispatch([&]<class T>(const auto row) {
      const T* source = from.row<T>(0, head_);
      const int64_t step = from.point_stride;
      const int64_t stride = to.stride();
      const bool padded = row.size < stride;
      A* target = to[0];
      for (int64_t i = 0; i < count; ++i, target += stride) {
        if (padded) Vec<A>(0).store(target + stride - Vec<A>::size());
        copy_row(row, target, source + points[i] * step, factor);
      }
    });
  }

  template <class Factors>
  void store(void* to, const Matrix<A>& from, const int64_t* points, int64_t count,
             const Factors& factor) const {
    dispatch([&]<class T>(const auto row) {
      T* target = static_cast<T*>(to) + head_ * row.size;
      const int64_t step = args_.heads * row.size;
      const MatrixView<A> source = from.rows();
      for (int64_t i = 0; i < count; ++i)
        copy_row(row, target + points[i] * step, source.data + i * source.stride, factor(i));
    });
  }

  void prefetch_positions(std::initializer_list<HeadRows> arrays, int64_t begin, int64_t end) const {
    end = std::min(end, args_.points);
    dispatch([&]<class T>(const auto row) {
      for (const HeadRows& rows : arrays) {
        for (int64_t position = begin; rows.data != nullptr && position < end; ++position)
          prefetch(rows.row<T>(args_.order ? args_.order[position] : position, head_),
                   row.size * int64_t{sizeof(T)});
      }
    });
  }

 private:
  template <class Body>
  void dispatch(const Body& body) const {
    dispatch_floating(args_.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Acc<T>, A>) {
        if (args_.channels == Vec<A>::size()) return body.template operator()<T>(FullVectorRow<T>{});
        body.template operator()<T>(AnyRow<T>{args_.channels});
      }
    });
  }

  const WindowAttentionArgs& args_;
  int64_t head_;
};

template <class A>
class Walker {
  using V = Vec<A>;

 public:
  Walker(const WindowAttentionArgs& args, int64_t head)
      : args(args),
        copier(args, head),
        table_q(args, head, args.table_q),
        table_k(args, head, args.table_k),
        table_v(args, head, args.table_v),
        head_(head),
        locator_(args) {
    queries.resize_to_zeros(kQueriesPerStep, args.channels);
  }

  // Calls body(begin, end) with the queries of each group that lie between the two positions. 0 times NaN
  // crosses the mask, so a group whose results are not finite is done again, one window at a time.
  template <class Body>
  void for_each_group(int64_t begin, int64_t end, const Body& body) {
    int64_t alone_until = has_tables ? end : 0;
    for (int64_t window = find_segment(args.offsets, args.windows, begin); args.offsets[window] < end;) {
      const int64_t next = enter_group(window, args.offsets[window] < alone_until ? 0 : end);
      if (size > 0) body(std::max<int64_t>(begin - start_, 0), std::min(end - start_, size));
      if (faults_.has_inf_nan()) {
        alone_until = start_ + size;
      } else {
        window = next;
      }
    }
  }

  // Calls body() for each step, once `weights` holds the products of its queries with the keys. The rows of
  // `upcoming` are prefetched about a group ahead.
  template <class Body>
  void for_each_step(int64_t begin, int64_t end, std::initializer_list<HeadRows> upcoming, const Body& body) {
    for (first_ = begin; first_ < end; first_ += kQueriesPerStep) {
      count = std::min<int64_t>(kQueriesPerStep, end - first_);
      prefetch_rows(upcoming);
      load_step(queries, args.q, static_cast<A>(args.scale));
      multiply_all(weights, keys, queries);
      if (is_mixed_) mask_other_windows();
      body();
    }
  }

  void load_step(const Matrix<A>& to, const HeadRows& from, A factor = 1) const {
    copier.load(to, from, &points_[first_], count, factor);
  }

  // products[j][i] = group_rows[j] . step_rows[i]. The columns after the last query come from older rows.
  void multiply_all(Matrix<A>& products, const Matrix<A>& group_rows, const Matrix<A>& step_rows) {
    columns_.transpose(step_rows, ceil_div<int64_t>(count, kQueriesAtOnce) * kQueriesAtOnce,
                       step_rows.stride());
    products.resize(size, count);
    gemm::small_gemm<false>(products.rows(), gemm::StridedView<A>::of(group_rows), columns_.rows(), size,
                            args.channels);
  }

  template <class Body>
  MYOP_INLINE void for_each_pair(const Body& body) const {
    locator_.for_each_pair(first_, count, size, body);
  }

  template <class Factors>
  void store_step(void* to, const Matrix<A>& rows, const Factors& factor) {
    note_faults(rows, count);
    copier.store(to, rows, &points_[first_], count, factor);
  }

  void store_group(void* to, const Matrix<A>& rows) {
    note_faults(rows, size);
    copier.store(to, rows, points_.data(), size, [](int64_t) { return A{1}; });
  }

  A* step_lse() const { return static_cast<A*>(args.lse) + head_ * args.points + start_ + first_; }

  const WindowAttentionArgs& args;
  RowCopier<A> copier;
  HeadTable<A> table_q, table_k, table_v;
  const bool has_tables = args.table_length > 0;

  // The group.
  int64_t size = 0;
  Matrix<A> keys, values;

  // The step.
  int64_t count = 0;
  Matrix<A> queries, weights;

 private:
  // Further windows join the first if they end by `limit`. Returns the window after the group.
  int64_t enter_group(int64_t window, int64_t limit) {
    start_ = args.offsets[window];
    limit = std::min(limit, start_ + kQueriesAtOnce);
    int64_t next = window + 1;
    window_starts_.fill(0);
    for (; args.offsets[next] < limit && args.offsets[next + 1] <= limit; ++next) {
      const int64_t start = args.offsets[next] - start_;
      std::fill_n(&window_starts_[start], kQueriesAtOnce, static_cast<A>(start));
    }
    size = args.offsets[next] - start_;
    is_mixed_ = next - window > 1;
    faults_ = V(0);
    if (size > 0) load_group();
    return next;
  }

  void load_group() {
    if (std::ssize(points_) < size) points_.resize(size);
    for (int64_t j = 0; j < size; ++j) points_[j] = args.order ? args.order[start_ + j] : start_ + j;
    keys.resize(size, args.channels);
    values.resize(size, args.channels);
    copier.load(keys, args.k, points_.data(), size);
    copier.load(values, args.v, points_.data(), size);
    if (!has_tables) return;
    locator_.enter_window(points_.data(), size);
    table_k.multiply_with(keys, size);
  }

  void mask_other_windows() {
    const V never(-std::numeric_limits<A>::infinity());
    const MatrixView<A> scores = weights.rows();
    for (int64_t i = 0; i < count; i += V::size()) {
      const V own = V::loadu(&window_starts_[first_ + i]);
      for (int64_t j = 0, end = size; j < end; ++j) {
        A* score = scores.from(j, i).data;
        V::blendv(never, V::loadu(score), own == V(window_starts_[j])).store(score);
      }
    }
  }

  void note_faults(const Matrix<A>& results, int64_t rows) {
    if (!is_mixed_) return;
    V faults = faults_;
    for (int64_t i = 0; i < rows * results.stride(); i += V::size())
      faults = faults | (V::loadu(results[0] + i) * V(0));
    faults_ = faults;
  }

  void prefetch_rows(std::initializer_list<HeadRows> upcoming) {
    constexpr int64_t kPointsAhead = 32;
    const int64_t begin = std::max(prefetched_, start_ + size);
    const int64_t end = std::min(start_ + size + first_, begin) + count + kPointsAhead;
    copier.prefetch_positions(upcoming, begin, end);
    prefetched_ = std::max(begin, end);
  }

  int64_t head_;
  PairLocator locator_;
  int64_t start_ = 0;  // the group's position
  int64_t first_ = 0;  // the step's, within the group
  int64_t prefetched_ = 0;
  std::vector<int64_t> points_;
  Matrix<A> columns_;

  bool is_mixed_ = false;
  std::array<A, size_t{2} * kQueriesAtOnce> window_starts_{};  // of each point, in a mixed group
  V faults_{0};
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::attention
