// Matrices on the CPU that are too small for a call into BLAS to pay.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "kernels/common/rows.h"

namespace myop::kernels {
inline namespace CPU_CAPABILITY {

// Scratch space whose rows are whole, aligned vectors.
template <class A>
class Matrix {
 public:
  // The values are then undefined.
  void resize(int64_t rows, int64_t columns) {
    rows_ = rows;
    stride_ = ceil_div<int64_t>(columns, Vec<A>::size()) * Vec<A>::size();
    if (rows_ * stride_ <= capacity_) return;
    capacity_ = std::max(rows_ * stride_, 2 * capacity_);
    values_.reset(static_cast<A*>(::operator new(capacity_ * sizeof(A), kAlignment)));
  }

  void resize_to_zeros(int64_t rows, int64_t columns) {
    resize(rows, columns);
    std::fill_n(values_.get(), rows_ * stride_, A{0});
  }

  MYOP_INLINE int64_t stride() const { return stride_; }
  MYOP_INLINE A* operator[](int64_t row) const { return values_.get() + row * stride_; }

  // Pads the row with zeros.
  template <class T>
  MYOP_INLINE void load_row(int64_t row, const T* from, int64_t columns, A factor = 1) const {
    A* to = (*this)[row];
    Vec<A>(0).store(to + stride_ - Vec<A>::size());
    AnyRow<T>{columns}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
      lanes.store(to + c, lanes.load(from + c) * typename decltype(lanes)::Value(factor));
    });
  }

  template <class T>
  MYOP_INLINE void store_row(int64_t row, T* to, int64_t columns, A factor = 1) const {
    const A* from = (*this)[row];
    AnyRow<T>{columns}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
      lanes.store(to + c, lanes.load(from + c) * typename decltype(lanes)::Value(factor));
    });
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(A* values) const { ::operator delete(values, kAlignment); }
  };

  std::unique_ptr<A, Free> values_;
  int64_t capacity_ = 0;
  int64_t rows_ = 0;
  int64_t stride_ = 0;
};

// The left factor of a product, which is read an element at a time and so may have any strides.
template <class A>
struct Factor {
  const A* data;
  int64_t row_stride;
  int64_t column_stride;

  static Factor of(const Matrix<A>& matrix) { return {matrix[0], matrix.stride(), 1}; }
  static Factor transposed(const Matrix<A>& matrix) { return {matrix[0], 1, matrix.stride()}; }
};

// The first `rows` rows of `out` become, or with kAdd gain, left [rows, depth] times right [depth, ...].
// A row's result does not depend on the other rows.
template <bool kAdd, int kRows = 8, class A>
void multiply(const Matrix<A>& out, Factor<A> left, const Matrix<A>& right, int64_t rows, int64_t depth,
              int64_t row = 0) {
  const int64_t stride = out.stride();
  for (; row + kRows <= rows; row += kRows) {
    for (int64_t c = 0; c < stride; c += Vec<A>::size()) {
      A* to = out[row] + c;
      std::array<Vec<A>, kRows> sums;
      MYOP_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i] = Vec<A>(0);
      const A* factors = left.data + row * left.row_stride;
      const A* terms = right[0] + c;
      for (int64_t k = 0; k < depth; ++k, factors += left.column_stride, terms += stride) {
        const Vec<A> term = Vec<A>::loadu(terms);
        MYOP_UNROLL
        for (int i = 0; i < kRows; ++i)
          sums[i] = multiply_add(Vec<A>(factors[i * left.row_stride]), term, sums[i]);
      }
      MYOP_UNROLL
      for (int i = 0; i < kRows; ++i)
        (kAdd ? sums[i] + Vec<A>::loadu(to + i * stride) : sums[i]).store(to + i * stride);
    }
  }
  if constexpr (kRows > 1) {
    if (row < rows) multiply<kAdd, kRows / 2>(out, left, right, rows, depth, row);
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels
