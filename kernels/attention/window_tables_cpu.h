// One head's position tables on the CPU.
//
// As on CUDA, a point is multiplied with all the rows of a table at once, and a pair looks up three products.
// The other way, a point sums its pairs' weights by row, and that histogram is multiplied with the table.
#pragma once

#include "kernels/attention/relative_math.h"
#include "kernels/attention/window.h"
#include "kernels/gemm/microkernel_cpu.h"

namespace myop::kernels::attention {
inline namespace CPU_CAPABILITY {

constexpr int kQueriesPerStep = 48;
constexpr int kQueriesAtOnce = 16;  // whose rows are found together

// Row 3 r + a of a table is its entry r on axis a.
using PairRows = std::array<int32_t, 3>;

// Finds the rows that a step's queries take with one key after another.
class PairLocator {
 public:
  explicit PairLocator(const WindowAttentionArgs& args) : args_(args) {}

  // The points are padded with copies of the last, so that the last queries fill a vector too.
  void enter_window(const int64_t* points, int64_t size) {
    const int64_t padded = size + kQueriesAtOnce - 1;
    bins_.resize(3, padded);
    radii_.resize(1, padded);
    wide_radii_.resize(1, padded);
    for (int axis = 0; axis < 3; ++axis) {
      partial(bins_[axis], size,
              [&](int64_t j) { return static_cast<int32_t>(args_.bins[3 * points[j] + axis]); });
    }
    if (args_.radius != nullptr && args_.wide_radius) {
      partial(wide_radii_[0], size,
              [&](int64_t j) { return static_cast<const double*>(args_.radius)[points[j]]; });
    } else if (args_.radius != nullptr) {
      partial(radii_[0], size, [&](int64_t j) { return static_cast<const float*>(args_.radius)[points[j]]; });
    }
  }

  // Calls body(i, j, rows) for the step's query i and the window's key j.
  template <class Body>
  MYOP_INLINE void for_each_pair(int64_t first, int64_t queries, int64_t keys, const Body& body) const {
    // A few keys at a time, so that their rows have reached the cache before they are read.
    constexpr int64_t kKeysAtOnce = 8;
    alignas(64) std::array<KeyRows, kKeysAtOnce> rows;
    for (int64_t query = 0; query < queries; query += kQueriesAtOnce) {
      const int64_t lanes = std::min<int64_t>(kQueriesAtOnce, queries - query);
      for (int64_t key = 0; key < keys; key += kKeysAtOnce) {
        const int64_t count = std::min(kKeysAtOnce, keys - key);
        locate(rows.data(), first + query, key, count);
        for (int64_t j = 0; j < count; ++j) {
          for (int64_t i = 0; i < lanes; ++i)
            body(query + i, key + j, PairRows{rows[j][0][i], rows[j][1][i], rows[j][2][i]});
        }
      }
    }
  }

 private:
  using KeyRows = std::array<std::array<int32_t, kQueriesAtOnce>, 3>;

  template <class Value, class Source>
  static void partial(Value* to, int64_t size, const Source& source) {
    for (int64_t j = 0; j < size; ++j) to[j] = source(j);
    std::fill_n(to + size, kQueriesAtOnce - 1, to[size - 1]);
  }

  void locate(KeyRows* __restrict rows, int64_t query, int64_t key, int64_t count) const {
    const int32_t length = args_.table_length;
    const auto on_axis = [&](int axis, const auto* values, const auto& entry_from) MYOP_INLINE_LAMBDA {
      for (int64_t j = 0; j < count; ++j) {
        const auto entry = entry_from(values[key + j]);
        MYOP_KEEP_LOOP
        for (int i = 0; i < kQueriesAtOnce; ++i) rows[j][axis][i] = 3 * entry(values[query + i]) + axis;
      }
    };
    for (int axis = 0; axis < (args_.radius == nullptr ? 3 : 2); ++axis) {
      on_axis(axis, bins_[axis], [=](int32_t own) {
        return [from_key = LinearAxis<false>(own, length)](int32_t other) { return from_key.entry(other); };
      });
    }
    const auto radially = [=](auto steps) {
      return [=](auto own) { return [=](auto other) { return radial_entry(other - own, steps, length); }; };
    };
    if (args_.radius != nullptr && args_.wide_radius)
      on_axis(2, wide_radii_[0], radially(wide_steps_per_unit_));
    if (args_.radius != nullptr && !args_.wide_radius) on_axis(2, radii_[0], radially(steps_per_unit_));
  }

  const WindowAttentionArgs& args_;
  float steps_per_unit_ = steps_per_unit<float>(args_.radial_step);
  double wide_steps_per_unit_ = steps_per_unit<double>(args_.radial_step);
  Matrix<int32_t> bins_;
  Matrix<float> radii_;
  Matrix<double> wide_radii_;
};

// A number for each of some points and each row of a table: products, or a histogram.
template <class A>
struct PerRow {
  A* data;
  int64_t stride;

  explicit PerRow(const Matrix<A>& matrix) : data(matrix[0]), stride(matrix.stride()) {}

  MYOP_INLINE A sum(int64_t point, const PairRows& rows) const {
    const A* values = data + point * stride;
    return values[rows[0]] + values[rows[1]] + values[rows[2]];
  }

  MYOP_INLINE void add(int64_t point, const PairRows& rows, A weight) const {
    A* values = data + point * stride;
    MYOP_UNROLL
    for (const int32_t row : rows) values[row] += weight;
  }
};

// A table with its gradient, and the products and histograms of the points that use it. A missing one is
// zeros.
template <class A>
class HeadTable {
 public:
  HeadTable(const WindowAttentionArgs& args, int64_t head, const void* values)
      : args_(args), head_(head), present_(values != nullptr) {
    rows_.resize_to_zeros(count_, args.channels);
    gradient_columns_.resize_to_zeros(args.channels, count_);
    for (int64_t row = 0; present_ && row < count_; ++row) {
      rows_.load_row(row, static_cast<const A*>(values) + row_start(row), args.channels);
    }
    columns_.transpose(rows_, count_, args.channels);
  }

  PerRow<A> multiply_with(const Matrix<A>& points, int64_t count) {
    if (present_) {
      products_.resize(count, count_);
      gemm::small_gemm<false>(products_.rows(), gemm::StridedView<A>::of(points), columns_.rows(), count,
                              args_.channels);
    } else {
      products_.resize_to_zeros(count, count_);
    }
    return PerRow<A>(products_);
  }

  PerRow<A> products() const { return PerRow<A>(products_); }
  PerRow<A> histograms() const { return PerRow<A>(histograms_); }
  void clear_histograms(int64_t count) { histograms_.resize_to_zeros(count, count_); }

  // Each point's result gains the table's rows, weighted by its histogram.
  void add_rows_to(const Matrix<A>& results, int64_t count) const {
    if (present_)
      gemm::small_gemm<true>(results.rows(), gemm::StridedView<A>::of(histograms_), rows_.rows(), count,
                             count_);
  }

  void add_to_gradient(const Matrix<A>& points, int64_t count) {
    gemm::small_gemm<true>(gradient_columns_.rows(), gemm::StridedView<A>::transposed(points),
                           histograms_.rows(), args_.channels, count);
  }

  void store_gradient(void* partials, int64_t partial) const {
    for (int64_t row = 0; partials != nullptr && row < count_; ++row) {
      A* to = static_cast<A*>(partials) + row_start(partial * count_ + row);
      for (int64_t c = 0; c < args_.channels; ++c) to[c] = gradient_columns_[c][row];
    }
  }

 private:
  int64_t row_start(int64_t row) const { return (row * args_.heads + head_) * args_.channels; }

  const WindowAttentionArgs& args_;
  int64_t head_;
  bool present_;
  int64_t count_ = 3 * int64_t{args_.table_length};
  Matrix<A> rows_, columns_, gradient_columns_;
  Matrix<A> products_, histograms_;
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::attention
