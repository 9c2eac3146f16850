#include <cuda/std/functional>

#include "kernels/primitives/runs.cuh"
#include "kernels/primitives/runs.h"

namespace myop::kernels::primitives {

void find_runs(Cuda cuda, const uint64_t* keys, int64_t count, int64_t* starts, int64_t* runs) {
  find_runs(cuda, keys, count, ::cuda::std::equal_to<uint64_t>(), starts, runs);
}

}  // namespace myop::kernels::primitives
