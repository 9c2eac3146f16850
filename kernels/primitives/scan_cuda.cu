#include "kernels/primitives/cub.cuh"
#include "kernels/primitives/scan.h"

namespace myop::kernels::primitives {

void inclusive_sum(Cuda cuda, int64_t* values, int64_t count) {
  cub_inclusive_sum(cuda, values, count);
}

}  // namespace myop::kernels::primitives
