// The implicit GEMM with nothing to gather, for a convolution's im2col columns. It serves where ATen's matmul
// will not: for TF32 by torch's setting for cuDNN, and on the CPU for results that do not follow the threads.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/gemm/gemm.h"

namespace myop::kernels::gemm {

// Both arrays are contiguous and aligned. On CUDA they are float32, there are fewer than 2^31 rows, within
// the limits of gemm.h, and a group's inputs are whole sectors of 32 bytes.
struct DenseProblem {
  DType dtype;
  Channels channels;
  int64_t rows;
  const void* source;  // [rows, groups, inputs]
  void* target;        // [rows, groups, outputs]: the result, or its gradient
};

// `bias` may be null, and is otherwise aligned.
template <class Backend>
void dense_gemm(Backend, const DenseProblem& problem, const Weights& weights, const void* bias);

// Adds the weights' gradient to partials [splits, groups, outputs, inputs] of the accumulator type.
template <class Backend>
void add_dense_wgrad(Backend, const DenseProblem& problem, void* partials, int64_t splits);

// How many keep the device busy.
int64_t dense_wgrad_splits(Cuda, const DenseProblem& problem);

}  // namespace myop::kernels::gemm
