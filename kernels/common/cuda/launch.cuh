// Launch sizes, and the arithmetic by which a thread finds its work.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "kernels/common/cuda/error.cuh"
#include "kernels/common/inline.h"

namespace myop::kernels {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffff;
constexpr int kBlockSize = 256;

inline unsigned blocks_for(int64_t items, int64_t items_per_block) {
  const int64_t blocks = ceil_div(items, items_per_block);
  if (blocks > INT_MAX) throw std::length_error("myop: the input is too large for one CUDA launch");
  return static_cast<unsigned>(blocks);
}

// Of the current device.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 1;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int shared_memory_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

inline int64_t multiprocessors() {
  return device_attribute(cudaDevAttrMultiProcessorCount);
}

// Beyond 48 KiB a kernel has to ask.
template <class Kernel>
void allow_shared_memory(Kernel kernel, int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

// For a kernel whose blocks loop over the jobs: as many as run at once, or as there are jobs.
template <class Kernel>
int persistent_blocks(Kernel kernel, int64_t jobs, int threads, int shared_bytes) {
  int resident = 1;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, shared_bytes));
  return static_cast<int>(std::min(jobs, resident * multiprocessors()));
}

// For a kernel whose blocks wait for each other, and so must all run at once.
template <class Args>
void launch_cooperative(Cuda cuda, void (*kernel)(Args), int64_t blocks, int threads, Args args) {
  void* parameter = &args;
  check(cudaLaunchCooperativeKernel(kernel, static_cast<unsigned>(blocks), threads, &parameter, 0,
                                    cuda.stream));
}

// If `early`, the kernel may start while the last one runs, and must call ptx::wait_for_prerequisite(). That
// does nothing in code for GPUs before sm_90, even on a later one, so `early` must then be false.
template <class... Args>
void launch_dependent(Cuda cuda, bool early, void (*kernel)(Args...), unsigned blocks, int threads,
                      int shared_bytes, std::type_identity_t<Args>... args) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), static_cast<size_t>(shared_bytes),
                                  cuda.stream,  &attribute,    early ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

// Waits for the stream.
template <class T>
T read_back(Cuda cuda, const T* on_device) {
  T value;
  check(cudaMemcpyAsync(&value, on_device, sizeof(T), cudaMemcpyDeviceToHost, cuda.stream));
  check(cudaStreamSynchronize(cuda.stream));
  return value;
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Division of non-negative numbers by a divisor that the host knows.
template <class Index>
struct Divisor {
  Index value = 1;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor) {}
  __device__ __forceinline__ Index divide(Index dividend) const { return dividend / value; }
};

// In 32 bits it takes one multiplication (Granlund and Montgomery 1994).
template <>
struct Divisor<int32_t> {
  int32_t value = 1;
  uint32_t shift = 0;
  uint32_t multiplier = 1;

  Divisor() = default;
  explicit Divisor(int64_t divisor)
      : value(static_cast<int32_t>(divisor)),
        shift(std::bit_width(static_cast<uint32_t>(divisor - 1))),
        multiplier(static_cast<uint32_t>((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1)) {}
  __device__ __forceinline__ int32_t divide(int32_t dividend) const {
    return static_cast<int32_t>((__umulhi(dividend, multiplier) + dividend) >> shift);
  }
};

// For numbers that seldom need more than 31 bits, where a second kernel for those is not worth its code.
struct AnyDivisor {
  int64_t value;
  Divisor<int32_t> narrow;

  explicit AnyDivisor(int64_t divisor) : value(divisor), narrow(std::min<int64_t>(divisor, INT_MAX)) {}
  __device__ __forceinline__ int64_t divide(int64_t dividend) const {
    return dividend < INT_MAX ? narrow.divide(static_cast<int32_t>(dividend)) : dividend / value;
  }
};

// How many lanes of a warp share a job that has work for `wanted`: a power of two, as its logarithm.
inline int group_size_log2(int64_t wanted) {
  return static_cast<int>(std::bit_width(std::min<uint64_t>(wanted, kWarpSize) - 1));
}

// Sums each of `values` over each aligned group of `lanes` lanes, a power of two. The whole warp must call
// it.
template <class A, size_t kCount>
__device__ __forceinline__ void sum_over_lanes(std::array<A, kCount>& values, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    MYOP_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(kFullMask, values[i], distance);
  }
}

// The block's dynamic shared memory.
template <class T>
__device__ __forceinline__ T* shared_array() {
  extern __shared__ __align__(128) uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

}  // namespace myop::kernels
