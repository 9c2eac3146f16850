#include "kernels/primitives/cub.cuh"
#include "kernels/primitives/runs.h"

namespace myop::kernels::primitives {
namespace {

struct StartsRun {
  const uint64_t* keys;

  __device__ bool operator()(int64_t i) const { return i == 0 || keys[i - 1] != keys[i]; }
};

}  // namespace

void find_runs(Cuda cuda, const uint64_t* keys, int64_t count, int64_t* starts, int64_t* runs) {
  cub_select(cuda, count, StartsRun{keys}, starts, runs);
}

}  // namespace myop::kernels::primitives
