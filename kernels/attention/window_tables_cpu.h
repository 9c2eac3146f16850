// One head's position tables on the CPU, as a query sees them from its window.
//
// Every pair reads its three rows directly. The tables fit in the first-level cache, and a row is a vector or
// a few, so making the products beforehand, as CUDA does, would save little.
#pragma once

#include <vector>

#include "kernels/attention/relative_math.h"
#include "kernels/attention/window.h"
#include "kernels/common/matrix.h"

namespace myop::kernels {
inline namespace CPU_CAPABILITY {

template <class A>
class WindowTables {
  using V = Vec<A>;
  static constexpr int kLanes = V::size();

 public:
  WindowTables(const WindowAttentionArgs& args, int64_t head) : args_(args), head_(head) {}

  // A missing table is zeros.
  Matrix<A> load(const void* table) const {
    Matrix<A> rows;
    rows.resize_to_zeros(3 * int64_t{args_.table_length}, args_.channels);
    for (int64_t row = 0; table != nullptr && row < 3 * int64_t{args_.table_length}; ++row) {
      rows.load_row(row, static_cast<const A*>(table) + row_start(row), args_.channels);
    }
    return rows;
  }

  void store(const Matrix<A>& rows, void* table, int64_t copy) const {
    const int64_t count = 3 * int64_t{args_.table_length};
    for (int64_t row = 0; table != nullptr && row < count; ++row) {
      rows.store_row(row, static_cast<A*>(table) + row_start(copy * count + row), args_.channels);
    }
  }

  // The keys are padded to whole vectors with copies of the last.
  void enter_window(const std::vector<int64_t>& points, int64_t stride) {
    stride_ = stride;
    keys_ = static_cast<int64_t>(points.size());
    padded_ = ceil_div<int64_t>(keys_, V::size()) * V::size();
    bins_.resize(3, padded_);
    starts_.resize(3, padded_);
    radii_.resize(1, padded_);
    wide_radii_.resize(1, padded_);
    for (int64_t j = 0; j < padded_; ++j) {
      const int64_t point = points[std::min(j, keys_ - 1)];
      for (int axis = 0; axis < 3; ++axis)
        bins_[axis][j] = static_cast<int32_t>(args_.bins[3 * point + axis]);
      if (args_.radius == nullptr) continue;
      if (args_.wide_radius) {
        wide_radii_[0][j] = static_cast<const double*>(args_.radius)[point];
      } else {
        radii_[0][j] = static_cast<const float*>(args_.radius)[point];
      }
    }
  }

  // Finds the rows of this query's pairs, for the functions below.
  void locate(int64_t query) {
    for (int axis = 0; axis < (args_.radius == nullptr ? 3 : 2); ++axis) {
      const int32_t* bins = bins_[axis];
      const LinearAxis<true> own(bins[query], args_.table_length);
      locate_on(axis, [=](int64_t j) { return own.entry(bins[j]); });
    }
    const auto locate_radially = [&](const auto* radii, auto steps) {
      locate_on(2, [=, own = radii[query], length = args_.table_length](int64_t j) {
        return radial_entry(own - radii[j], steps, length);
      });
    };
    if (args_.radius != nullptr && args_.wide_radius) locate_radially(wide_radii_[0], wide_steps_per_unit_);
    if (args_.radius != nullptr && !args_.wide_radius) locate_radially(radii_[0], steps_per_unit_);
  }

  // T(j): the sum of key j's three rows, from channel c on.
  MYOP_INLINE V lookup(const A* table, int64_t j, int64_t c) const {
    return V::loadu(table + c + starts_[0][j]) + V::loadu(table + c + starts_[1][j]) +
           V::loadu(table + c + starts_[2][j]);
  }

  // dots[j] gains the sum of all the lanes of terms(j, c) over the channels.
  template <class Terms>
  MYOP_INLINE void add_dots(A* dots, const Terms& terms) const {
    for (int64_t first = 0; first < padded_; first += V::size()) {
      std::array<V, V::size()> sums;
      MYOP_UNROLL
      for (int j = 0; j < kLanes; ++j) sums[j] = terms(first + j, 0);
      for (int64_t c = V::size(); c < stride_; c += V::size()) {
        MYOP_UNROLL
        for (int j = 0; j < kLanes; ++j) sums[j] += terms(first + j, c);
      }
      (V::loadu(dots + first) + V::loadu(fold_lanes<V::size()>(sums).data())).store(dots + first);
    }
  }

  // row += the sum of weights[j] T(j)
  void gather(A* row, const A* weights, const A* table) const {
    for (int64_t c = 0; c < stride_; c += V::size()) {
      V even = V::loadu(row + c);
      V odd(0);
      int64_t j = 0;
      for (; j + 1 < keys_; j += 2) {
        even = multiply_add(V(weights[j]), lookup(table, j, c), even);
        odd = multiply_add(V(weights[j + 1]), lookup(table, j + 1, c), odd);
      }
      if (j < keys_) even = multiply_add(V(weights[j]), lookup(table, j, c), even);
      (even + odd).store(row + c);
    }
  }

  // rows[j] += weights[j] T(j)
  void gather_each(A* rows, const A* weights, const A* table) const {
    for_each_pair([=](int64_t j, int64_t c, const Starts& starts, int64_t stride) MYOP_INLINE_LAMBDA {
      const V sum =
          V::loadu(table + c + starts[0]) + V::loadu(table + c + starts[1]) + V::loadu(table + c + starts[2]);
      multiply_add(V(weights[j]), sum, V::loadu(rows + j * stride + c)).store(rows + j * stride + c);
    });
  }

  // Key j's three rows gain weights[j] times the row at rows + j * row_stride.
  void scatter(A* table, const A* weights, const A* rows, int64_t row_stride) const {
    for_each_pair([=](int64_t j, int64_t c, const Starts& starts, int64_t) MYOP_INLINE_LAMBDA {
      const V term = V(weights[j]) * V::loadu(rows + j * row_stride + c);
      MYOP_UNROLL
      for (const int64_t start : starts) (V::loadu(table + c + start) + term).store(table + c + start);
    });
  }

 private:
  using Starts = std::array<int64_t, 3>;

  int64_t row_start(int64_t row) const { return (row * args_.heads + head_) * args_.channels; }

  template <class Entry>
  MYOP_INLINE void locate_on(int axis, const Entry& entry) {
    int64_t* __restrict starts = starts_[axis];
    const int64_t stride = stride_;
    for (int64_t first = 0, end = padded_; first < end; first += V::size()) {
      for (int64_t j = first; j < first + V::size(); ++j)
        starts[j] = static_cast<uint32_t>(3 * entry(j) + axis) * stride;
    }
  }

  // The members are copied, because the compiler must assume that a vector store changes them.
  template <class Body>
  MYOP_INLINE void for_each_pair(const Body& body) const {
    const std::array<const int64_t*, 3> starts{starts_[0], starts_[1], starts_[2]};
    const int64_t stride = stride_;
    const int64_t keys = keys_;
    for (int64_t c = 0; c < stride; c += V::size()) {
      for (int64_t j = 0; j < keys; ++j) body(j, c, {starts[0][j], starts[1][j], starts[2][j]}, stride);
    }
  }

  const WindowAttentionArgs& args_;
  int64_t head_;
  float steps_per_unit_ = steps_per_unit<float>(args_.radial_step);
  double wide_steps_per_unit_ = steps_per_unit<double>(args_.radial_step);
  int64_t stride_ = 0;
  int64_t keys_ = 0;
  int64_t padded_ = 0;
  Matrix<int32_t> bins_;
  Matrix<float> radii_;
  Matrix<double> wide_radii_;
  Matrix<int64_t> starts_;
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels
