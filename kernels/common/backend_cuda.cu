#include "kernels/common/backend.h"

namespace myop::kernels {

const char* take_cuda_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace myop::kernels
