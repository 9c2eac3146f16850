// Floats in shared memory by their 32-bit address, for inner loops whose strides are known only at run time.
// Given a pointer, the compiler takes such sums apart and works them out again at every access.
#pragma once

#include <cstdint>

namespace myop::kernels {

class SharedAddress {
 public:
  SharedAddress() = default;
  explicit __device__ __forceinline__ SharedAddress(const float* pointer)
      : bytes_(static_cast<uint32_t>(__cvta_generic_to_shared(pointer))) {}

  __device__ __forceinline__ SharedAddress operator+(int floats) const {
    SharedAddress sum = *this;
    sum.bytes_ += 4 * floats;
    return sum;
  }

  __device__ __forceinline__ bool operator==(SharedAddress other) const { return bytes_ == other.bytes_; }

  // The same address, as a value that is to stay in a register.
  __device__ __forceinline__ SharedAddress kept() const {
    SharedAddress copy = *this;
    asm volatile("" : "+r"(copy.bytes_));
    return copy;
  }

  // These keep their order among themselves and with barriers, but not with accesses through pointers.

  __device__ __forceinline__ float load() const {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(bytes_));
    return value;
  }

  __device__ __forceinline__ float2 load_two() const {
    float2 values;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(values.x), "=f"(values.y) : "r"(bytes_));
    return values;
  }

  // Lane l names four floats, and lane 4 g + t gets element t of those of lanes g, g + 8, g + 16 and g + 24.
  __device__ __forceinline__ float4 load_matrices() const {
    uint4 bits;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "r"(bytes_));
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
  }

  __device__ __forceinline__ void store(float value) const {
    asm volatile("st.shared.f32 [%0], %1;" : : "r"(bytes_), "f"(value));
  }

  __device__ __forceinline__ void store(float2 values) const {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" : : "r"(bytes_), "f"(values.x), "f"(values.y));
  }

 private:
  uint32_t bytes_;
};

}  // namespace myop::kernels
