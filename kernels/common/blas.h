// ATen's matrix products, for blocks that fit in a core's cache.
#pragma once

#include <cstdint>

namespace myop::kernels {

template <class Element>
struct Rows {
  Element* data;
  int64_t stride;

  Rows from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

struct ProductSize {
  int64_t rows;
  int64_t columns;
  int64_t inner;
};

// out [rows, columns] becomes, or with `add` gains, left [rows, inner] times right [inner, columns].
void multiply_blocks(bool add, Rows<float> out, Rows<float> left, Rows<float> right, ProductSize size);
void multiply_blocks(bool add, Rows<double> out, Rows<double> left, Rows<double> right, ProductSize size);

// The same where each element of a factor holds two bfloat16 that follow each other in the inner dimension.
void multiply_pairs(bool add, Rows<float> out, Rows<float> left, Rows<float> right, ProductSize size);

// Whether the processor has instructions for that, and torch can use them.
bool can_multiply_pairs();

}  // namespace myop::kernels
