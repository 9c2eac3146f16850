// A thread's own matrices on the CPU.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "kernels/common/cpu/matrix_view.h"
#include "kernels/common/cpu/rows.h"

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
  MYOP_INLINE MatrixView<A> rows(int64_t first = 0) const { return {(*this)[first], stride_}; }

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

  // Becomes some rows of a contiguous array, of any type whose accumulator is A.
  void load_rows(DType dtype, const void* array, int64_t first, int64_t rows, int64_t columns) {
    resize(rows, columns);
    dispatch_floating(dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Acc<T>, A>) {
        for (int64_t row = 0; row < rows; ++row)
          load_row(row, static_cast<const T*>(array) + (first + row) * columns, columns);
      }
    });
  }

  void store_rows(DType dtype, void* array, int64_t first, int64_t rows, int64_t columns) const {
    dispatch_floating(dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Acc<T>, A>) {
        for (int64_t row = 0; row < rows; ++row)
          store_row(row, static_cast<T*>(array) + (first + row) * columns, columns);
      }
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

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels
