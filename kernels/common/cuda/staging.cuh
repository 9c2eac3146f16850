// Moves a block's contiguous share of an array between global and shared memory. From sm_90 on, one thread
// hands it to the bulk copy engine; before, all threads copy 16 bytes at a time.
//
// The whole block calls each function. Addresses and sizes are multiples of 16 bytes.
#pragma once

#include <cuda_pipeline.h>

#include <cstdint>

#include "kernels/common/cuda/ptx.cuh"

namespace myop::kernels {

// Starts to load when it is constructed, so that other work can overlap. A kernel may have one.
class StagedLoad {
 public:
  __device__ StagedLoad(void* shared, const void* global, int bytes) {
#ifdef MYOP_BULK_LOAD_SPACE
    if (threadIdx.x != 0) return;
    ptx::mbarrier_init(barrier(), 1);
    ptx::fence_proxy_async();
    ptx::bulk_load(ptx::shared_address(shared), global, bytes, barrier());
#else
#pragma unroll 4
    for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) {
      __pipeline_memcpy_async(static_cast<uint4*>(shared) + i, static_cast<const uint4*>(global) + i, 16);
    }
    __pipeline_commit();
#endif
  }

  __device__ void wait() const {
#ifdef MYOP_BULK_LOAD_SPACE
    __syncthreads();  // until the barrier is initialised
    ptx::mbarrier_wait(barrier(), 0);
#else
    __pipeline_wait_prior(0);
    __syncthreads();
#endif
  }

 private:
  __device__ static uint32_t barrier() {
    __shared__ uint64_t state;
    return ptx::shared_address(&state);
  }
};

// Waits for the block's writes to `shared` and stores them. This must be the kernel's last use of that
// memory.
__device__ __forceinline__ void store_staged(void* global, const void* shared, int bytes) {
#if __CUDA_ARCH__ >= 900
  ptx::fence_proxy_async();
  __syncthreads();
  if (threadIdx.x == 0) ptx::bulk_store(global, ptx::shared_address(shared), bytes);
#else
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) {
    static_cast<uint4*>(global)[i] = static_cast<const uint4*>(shared)[i];
  }
#endif
}

}  // namespace myop::kernels
