// A register-blocked GEMM for matrices that are too small for a call into BLAS to pay.
#pragma once

#include "kernels/common/cpu/matrix.h"

namespace myop::kernels::gemm {
inline namespace CPU_CAPABILITY {

// The left operand, which is read an element at a time and so may have any strides.
template <class A>
struct StridedView {
  const A* data;
  int64_t row_stride;
  int64_t column_stride;

  static StridedView of(const Matrix<A>& matrix) { return {matrix[0], matrix.stride(), 1}; }
  static StridedView transposed(const Matrix<A>& matrix) { return {matrix[0], 1, matrix.stride()}; }
};

// Rows from `row` on, in blocks of kRows by kVectors and then smaller ones, for the columns from `column`.
template <bool kAdd, int kRows, int kVectors, class A>
void microkernel(MatrixView<A> out, StridedView<A> left, MatrixView<A> right, int64_t rows, int64_t inner,
                 int64_t row, int64_t column) {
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
    for (int64_t rounds = inner / kSums; rounds > 0; --rounds) {
      MYOP_UNROLL
      for (int sum = 0; sum < kSums; ++sum) add_terms(sum);
    }
    for (int64_t rest = inner % kSums; rest > 0; --rest) add_terms(0);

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
    if (row < rows) microkernel<kAdd, kRows / 2, kVectors>(out, left, right, rows, inner, row, column);
  }
}

// The first `rows` rows of `out` become, or with kAdd gain, left [rows, inner] times right [inner, ...].
template <bool kAdd, class A>
void small_gemm(MatrixView<A> out, StridedView<A> left, MatrixView<A> right, int64_t rows, int64_t inner) {
  constexpr int64_t kLanes = Vec<A>::size();
  int64_t column = 0;
  for (; column + 3 * kLanes <= out.stride; column += 3 * kLanes)
    microkernel<kAdd, 4, 3>(out, left, right, rows, inner, 0, column);
  if (column + 2 * kLanes == out.stride) microkernel<kAdd, 4, 2>(out, left, right, rows, inner, 0, column);
  if (column + kLanes == out.stride) microkernel<kAdd, 8, 1>(out, left, right, rows, inner, 0, column);
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::gemm
