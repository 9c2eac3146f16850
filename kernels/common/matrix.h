// Matrices on the CPU that are too small for a call into BLAS to pay.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "kernels/common/blas.h"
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

  // Becomes the transpose of the first rows and columns of `other`, padded with zeros.
  void transpose(const Matrix& other, int64_t rows, int64_t columns) {
    resize(columns, rows);  // NOLINT(*-suspicious-call-argument)
    const int64_t step = other.stride();
    constexpr int kSide = 16;
    const int64_t square_rows = rows - rows % kSide;
    const int64_t square_columns = columns - columns % kSide;
    for (int64_t c = 0; c < columns && rows > square_rows; ++c)
      Vec<A>(0).store((*this)[c] + stride_ - Vec<A>::size());
    for (int64_t c = 0; c < square_columns; c += kSide) {
      for (int64_t row = 0; row < square_rows; row += kSide)
        at::vec::transpose_mxn<A, kSide, kSide>(other[row] + c, step, (*this)[c] + row, stride_);
    }
    for (int64_t c = 0; c < columns; ++c) {
      A* to = (*this)[c];
      for (int64_t row = c < square_columns ? square_rows : 0; row < rows; ++row) to[row] = other[row][c];
    }
  }

  MYOP_INLINE int64_t stride() const { return stride_; }
  MYOP_INLINE A* operator[](int64_t row) const { return values_.get() + row * stride_; }
  MYOP_INLINE Rows<A> rows(int64_t first = 0) const { return {(*this)[first], stride_}; }

  // Pads the row with zeros.
  template <class T>
  MYOP_INLINE void load_row(int64_t row, const T* from, int64_t columns, A factor = 1) const {
    A* to = (*this)[row];
    Vec<A>(0).store(to + stride_ - Vec<A>::size());
    copy_row(AnyRow<T>{columns}, to, from, factor);
  }

  template <class T>
  MYOP_INLINE void store_row(int64_t row, T* to, int64_t columns, A factor = 1) const {
    copy_row(AnyRow<T>{columns}, to, (*this)[row], factor);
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

// Rows from `row` on, in blocks of kRows by kVectors and then smaller ones, for the columns from `column`.
template <bool kAdd, int kRows, int kVectors, class A>
void multiply_strip(Rows<A> out, Factor<A> left, Rows<A> right, int64_t rows, int64_t depth, int64_t row,
                    int64_t column) {
  using V = Vec<A>;
  constexpr int kCells = kRows * kVectors;
  // A small block keeps several sums for each cell, or each addition would wait for the last.
  constexpr int kSums = std::max(4 / kCells, 1);
  const int64_t stride = out.stride;
  for (; row + kRows <= rows; row += kRows) {
    std::array<V, size_t{kSums} * kCells> sums;
    MYOP_UNROLL
    for (int i = 0; i < kSums * kCells; ++i) sums[i] = V(0);
    const A* factors = left.data + row * left.row_stride;
    const A* terms = right.data + column;
    const auto add_terms = [&](int sum) MYOP_INLINE_LAMBDA {
      MYOP_UNROLL
      for (int i = 0; i < kCells; ++i) {
        V& cell = sums[sum * kCells + i];
        cell = multiply_add(V(factors[i / kVectors * left.row_stride]),
                            V::loadu(terms + i % kVectors * V::size()), cell);
      }
      factors += left.column_stride;
      terms += right.stride;
    };
    for (int64_t rounds = depth / kSums; rounds > 0; --rounds) {
      MYOP_UNROLL
      for (int sum = 0; sum < kSums; ++sum) add_terms(sum);
    }
    for (int64_t rest = depth % kSums; rest > 0; --rest) add_terms(0);

    A* corner = out.from(row, column).data;
    MYOP_UNROLL
    for (int i = 0; i < kCells; ++i) {
      A* to = corner + i / kVectors * stride + i % kVectors * V::size();
      V total = kAdd ? sums[i] + V::loadu(to) : sums[i];
      MYOP_UNROLL
      for (int sum = 1; sum < kSums; ++sum) total += sums[sum * kCells + i];
      total.store(to);
    }
  }
  if constexpr (kRows > 1) {
    if (row < rows) multiply_strip<kAdd, kRows / 2, kVectors>(out, left, right, rows, depth, row, column);
  }
}

// The first `rows` rows of `out` become, or with kAdd gain, left [rows, depth] times right [depth, ...].
template <bool kAdd, class A>
void multiply(Rows<A> out, Factor<A> left, Rows<A> right, int64_t rows, int64_t depth) {
  constexpr int64_t kLanes = Vec<A>::size();
  int64_t column = 0;
  for (; column + 3 * kLanes <= out.stride; column += 3 * kLanes)
    multiply_strip<kAdd, 4, 3>(out, left, right, rows, depth, 0, column);
  if (column + 2 * kLanes == out.stride) multiply_strip<kAdd, 4, 2>(out, left, right, rows, depth, 0, column);
  if (column + kLanes == out.stride) multiply_strip<kAdd, 8, 1>(out, left, right, rows, depth, 0, column);
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels
