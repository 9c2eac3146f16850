#include "kernels/gemm/masked_gemm.cuh"
#include "kernels/sparse/policies.cuh"

namespace myop::kernels::sparse {

void implicit_gemm(Cuda cuda, const gemm::masked::Problem& problem, const TableGather& gather,
                   const gemm::Weights& weights) {
  gemm::masked::implicit_gemm(cuda, problem, gather, weights);
}

}  // namespace myop::kernels::sparse
