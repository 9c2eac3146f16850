// Moves a block's contiguous share of an array between global and shared memory. From sm_90 on, one thread
// hands it to the bulk copy engine; before, all threads copy 16 bytes at a time.
//
// The whole block calls each function. Addresses and sizes are multiples of 16 bytes.
#pragma once

#include <cuda_pipeline.h>

#include <cstdint>

namespace myop::kernels {

// Starts to load when it is constructed, so that other work can overlap. A kernel may have one.
class StagedLoad {
 public:
  __device__ StagedLoad(void* shared, const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x != 0) return;
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;\n"
        "fence.proxy.async.shared::cta;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        :
        : "r"(barrier()), "r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))), "l"(global),
          "r"(bytes)
        : "memory");
#else
#pragma unroll 4
    for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) {
      __pipeline_memcpy_async(static_cast<uint4*>(shared) + i, static_cast<const uint4*>(global) + i, 16);
    }
    __pipeline_commit();
#endif
  }

  __device__ void wait() const {
#if __CUDA_ARCH__ >= 900
    __syncthreads();  // until the barrier is initialised
    for (uint32_t done = 0; done == 0;) {
      asm volatile(
          "{ .reg .pred p;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;\n"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(barrier())
          : "memory");
    }
#else
    __pipeline_wait_prior(0);
    __syncthreads();
#endif
  }

 private:
  __device__ static uint32_t barrier() {
    __shared__ uint64_t state;
    return static_cast<uint32_t>(__cvta_generic_to_shared(&state));
  }
};

// Waits for the block's writes to `shared` and stores them. This must be the kernel's last use of that
// memory.
__device__ __forceinline__ void store_staged(void* global, const void* shared, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  if (threadIdx.x != 0) return;
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;\n"
      "cp.async.bulk.wait_group.read 0;"
      :
      : "l"(global), "r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))), "r"(bytes)
      : "memory");
#else
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) {
    static_cast<uint4*>(global)[i] = static_cast<const uint4*>(shared)[i];
  }
#endif
}

}  // namespace myop::kernels
