#include "kernels/gemm/dense.h"
#include "kernels/gemm/implicit_gemm.cuh"
#include "kernels/gemm/wgrad.cuh"

namespace myop::kernels::gemm {
namespace {

// Each row reads its own.
struct DenseGather {
  using Element = float;
  static constexpr bool kScaled = false;

  int64_t row_size;  // of the target

  __device__ __forceinline__ int64_t row(int64_t index) const { return index; }
  __device__ __forceinline__ int64_t next(int64_t row) const { return row + 1; }
  __device__ __forceinline__ int64_t target_offset(int64_t row) const { return row * row_size; }

  template <class Body>
  __device__ __forceinline__ void for_each_entry(int64_t row, const Body& body, int part, int) const {
    if (part == 0) body(0, static_cast<int32_t>(row), 1);
  }
};

Problem problem_of(const DenseProblem& dense) {
  return {
      dense.dtype, dense.channels, dense.rows, 1, static_cast<const Vector*>(dense.source), dense.target, 1};
}

DenseGather gather_of(const DenseProblem& dense) {
  return {dense.channels.groups * dense.channels.outputs};
}

}  // namespace

template <>
void dense_gemm(Cuda cuda, const DenseProblem& dense, const Weights& weights, const void* bias) {
  const Problem problem = problem_of(dense);
  implicit_gemm(cuda, problem, gather_of(dense), pack_weights(cuda, problem, weights), bias);
}

template <>
void add_dense_wgrad(Cuda cuda, const DenseProblem& dense, void* sums, int64_t splits) {
  wgrad::Partials partials{static_cast<float*>(sums), splits, /*started=*/true};
  wgrad::accumulate(cuda, problem_of(dense), gather_of(dense), partials);
}

int64_t dense_wgrad_splits(Cuda, const DenseProblem& dense) {
  return wgrad::choose_splits(problem_of(dense));
}

}  // namespace myop::kernels::gemm
