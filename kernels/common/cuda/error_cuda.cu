#include "kernels/common/cuda/error.cuh"

#include <string>

namespace myop::kernels {
namespace {

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// The runtime is linked statically, so a driver that suits torch's may be too old for it.
std::string driver_advice() {
  int driver = 0;
  const bool found = cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0;
  const std::string built = version_name(CUDART_VERSION);
  return ". myop was built with CUDA " + built + ", but " +
         (found ? "the NVIDIA driver supports only CUDA " + version_name(driver)
                : "there is no NVIDIA driver") +
         ". Install a driver for CUDA " + built +
         " or later, or install myop again with the nvcc of torch.version.cuda first on PATH.";
}

std::string advice(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
      return driver_advice();
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidKernelImage:
    case cudaErrorInvalidDeviceFunction:
      return ". `python -m myop` lists the GPUs that this build has kernels for.";
    default:
      return "";
  }
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next operator would report it again
  throw CudaError(cudaGetErrorString(status) + advice(status));
}

void check_launches() {
  check(cudaGetLastError());
}

}  // namespace myop::kernels
