// Floats in shared memory by their 32-bit address, for inner loops whose strides are known only at run time.
// Given a pointer, the compiler takes such sums apart and works them out again at every access.
#pragma once

#include <cstdint>

#include "kernels/common/cuda/ptx.cuh"

namespace myop::kernels {

class SharedAddress {
 public:
  SharedAddress() = default;
  explicit __device__ __forceinline__ SharedAddress(const float* pointer)
      : bytes_(ptx::shared_address(pointer)) {}

  __device__ __forceinline__ SharedAddress operator+(int floats) const {
    SharedAddress sum = *this;
    sum.bytes_ += 4 * floats;
    return sum;
  }

  __device__ __forceinline__ bool operator==(SharedAddress other) const { return bytes_ == other.bytes_; }

  // The same address, as a value that is to stay in a register.
  __device__ __forceinline__ SharedAddress opaque() const {
    SharedAddress copy = *this;
    ptx::opaque(copy.bytes_);
    return copy;
  }

  __device__ __forceinline__ float load() const { return ptx::ld_shared(bytes_); }
  __device__ __forceinline__ float2 load_two() const { return ptx::ld_shared_v2(bytes_); }
  __device__ __forceinline__ void store(float value) const { ptx::st_shared(bytes_, value); }
  __device__ __forceinline__ void store(float2 values) const { ptx::st_shared(bytes_, values); }

  __device__ __forceinline__ float4 load_matrices() const {
    const uint4 bits = ptx::ldmatrix_x4(bytes_);
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
  }

 private:
  uint32_t bytes_;
};

}  // namespace myop::kernels
