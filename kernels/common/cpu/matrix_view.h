#pragma once

#include <cstdint>

namespace myop::kernels {

// Row-major, with `stride` elements from one row to the next.
template <class Element>
struct MatrixView {
  Element* data;
  int64_t stride;

  MatrixView from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

}  // namespace myop::kernels
