// ATen's GEMM, for blocks that fit in a core's cache.
#pragma once

#include <cstdint>

#include "kernels/common/cpu/matrix_view.h"

namespace myop::kernels::gemm {

struct GemmSize {
  int64_t rows;
  int64_t columns;
  int64_t inner;
};

// out [rows, columns] becomes, or with `add` gains, left [rows, inner] times right [inner, columns].
void block_gemm(bool add, MatrixView<float> out, MatrixView<float> left, MatrixView<float> right,
                GemmSize size);
void block_gemm(bool add, MatrixView<double> out, MatrixView<double> left, MatrixView<double> right,
                GemmSize size);

// The same where each element of an operand holds two bfloat16 that follow each other in K (the VNNI layout).
void block_gemm_vnni(bool add, MatrixView<float> out, MatrixView<float> left, MatrixView<float> right,
                     GemmSize size);

// Whether the processor has instructions for that, and torch can use them.
bool has_vnni_gemm();

}  // namespace myop::kernels::gemm
