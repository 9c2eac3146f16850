#include "kernels/gemm/pair_wgrad.cuh"
#include "kernels/sparse/policies.cuh"

namespace myop::kernels::sparse {

void weight_gradient(Cuda cuda, const gemm::paired::Problem& problem, const PairLists& pairs,
                     const gemm::Weights& gradient) {
  gemm::paired::weight_gradient(cuda, problem, pairs, gradient,
                                std::max(pairs.map.inputs, pairs.map.outputs));
}

}  // namespace myop::kernels::sparse
