// A row-major matrix of 16-bit elements, as the copy engine (TMA) of sm_90 reads it: in boxes of 64 x 64,
// with the 128-byte swizzle, and zeros past its edges.
#pragma once

#include <cuda.h>

#include <bit>
#include <cstddef>
#include <stdexcept>

#include "kernels/common/cuda/error.cuh"

namespace myop::kernels::gemm {

constexpr int kBoxSide = 64;

// CUDA 13 aligns CUtensorMap to 128 bytes, which MSVC cannot pass to a kernel. The hardware needs 64.
struct alignas(64) TensorMap {
  std::byte bytes[sizeof(CUtensorMap)];
};

// `data` and each row are aligned to 16 bytes.
inline TensorMap tensor_map(const void* data, int64_t rows, int64_t columns) {
  // Asking the runtime for it spares the library a link to the driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 13000
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[]{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = sizes[0] * sizeof(uint16_t);
  const cuuint32_t box[]{kBoxSide, kBoxSide};
  const cuuint32_t steps[]{1, 1};
  CUtensorMap map;
  if (encode == nullptr ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("myop: the CUDA driver could not make a tensor map");
  }
  return std::bit_cast<TensorMap>(map);
}

}  // namespace myop::kernels::gemm
