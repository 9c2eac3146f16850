#pragma once

#include <cuda_runtime.h>

#include "kernels/common/backend.h"

namespace myop::kernels {

// Throws a CudaError unless the call has succeeded.
void check(cudaError_t status);

}  // namespace myop::kernels
