// Several consecutive elements moved by one instruction of up to 16 bytes.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/scalar.h"

namespace myop::kernels {

constexpr int kMaxPackBytes = 16;

template <class T>
constexpr int kMaxWidth = kMaxPackBytes / sizeof(T);

// kWidth elements in registers, in the type that arithmetic on T is done in.
template <class T, int kWidth>
using Pack = std::array<Acc<T>, kWidth>;

template <size_t kBytes>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<
        kBytes == 8, uint2,
        std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class T, int kWidth>
__device__ __forceinline__ Pack<T, kWidth> unpack(const Bits<sizeof(T) * kWidth>& bits) {
  T elements[kWidth];
  memcpy(elements, &bits, sizeof(bits));
  Pack<T, kWidth> pack;
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) pack[i] = cast<Acc<T>>(elements[i]);
  return pack;
}

template <int kWidth, class T>
__device__ __forceinline__ Pack<T, kWidth> load_pack(const T* from) {
  const auto bits = *reinterpret_cast<const Bits<sizeof(T) * kWidth>*>(from);
  return unpack<T, kWidth>(bits);
}

// Zeros unless `wanted`. Only the load is conditional, so that it needs no branch and several can overlap.
// What is read only once should leave the cache first.
template <int kWidth, bool kOnce = false, class T, class Index>
__device__ __forceinline__ Pack<T, kWidth> load_pack_if(bool wanted, const T* array, Index offset) {
  Bits<sizeof(T) * kWidth> bits{};
  const auto* from = reinterpret_cast<const decltype(bits)*>(array + offset);
  if (wanted) bits = kOnce ? __ldcs(from) : __ldg(from);
  return unpack<T, kWidth>(bits);
}

template <class T, size_t kWidth>
__device__ __forceinline__ void store_pack(T* to, const std::array<Acc<T>, kWidth>& pack) {
  T elements[kWidth];
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) elements[i] = cast<T>(pack[i]);
  Bits<sizeof(T) * kWidth> bits;
  memcpy(&bits, elements, sizeof(bits));
  *reinterpret_cast<decltype(bits)*>(to) = bits;
}

// The same to global memory, in one instruction even where the compiler would store each element as it is
// ready.
template <class T, size_t kWidth>
__device__ __forceinline__ void store_whole_pack(T* to, const std::array<Acc<T>, kWidth>& pack) {
  Bits<sizeof(T) * kWidth> bits;
  store_pack(reinterpret_cast<T*>(&bits), pack);
  __stwb(reinterpret_cast<decltype(bits)*>(to), bits);
}

// Adds a pack to global memory; from sm_90 on, with one instruction for up to four floats.
template <class A, size_t kWidth>
__device__ __forceinline__ void atomic_add_pack(A* to, const std::array<A, kWidth>& pack) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  if constexpr (std::is_same_v<A, float> && kWidth == 4) {
    atomicAdd(reinterpret_cast<float4*>(to), make_float4(pack[0], pack[1], pack[2], pack[3]));
  } else if constexpr (std::is_same_v<A, float> && kWidth == 2) {
    atomicAdd(reinterpret_cast<float2*>(to), make_float2(pack[0], pack[1]));
  } else
#endif
  {
    MYOP_UNROLL
    for (int i = 0; i < kWidth; ++i) atomicAdd(to + i, pack[i]);
  }
}

// sum += scale * pack
template <class A, size_t kWidth>
__device__ __forceinline__ void add_scaled(std::array<A, kWidth>& sum, A scale,
                                           const std::array<A, kWidth>& pack) {
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) sum[i] += scale * pack[i];
}

// sum += a . b
template <class A, size_t kWidth>
__device__ __forceinline__ void add_dot(A& sum, const std::array<A, kWidth>& a,
                                        const std::array<A, kWidth>& b) {
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) sum += a[i] * b[i];
}

// The widest pack that divides `row_size` and to which every one of `arrays` is aligned.
template <class T>
int widest_pack(int64_t row_size, std::initializer_list<const void*> arrays) {
  uint64_t bits = kMaxPackBytes | (row_size * sizeof(T));
  for (const void* array : arrays) bits |= reinterpret_cast<uintptr_t>(array);
  return static_cast<int>((bits & (~bits + 1)) / sizeof(T));
}

// Calls `body`, a lambda of the form []<int kWidth>() {...}, with the greatest power of two that exceeds
// neither `width` nor kLimit.
template <int kLimit, class Body>
void dispatch_width(int width, const Body& body) {
  if constexpr (kLimit > 1) {
    if (width < kLimit) return dispatch_width<kLimit / 2>(width, body);
  }
  body.template operator()<kLimit>();
}

// The same with only two cases, 16 bytes and one element, for kernels that gain little in between.
template <class T, class Body>
void dispatch_full_or_single(int width, const Body& body) {
  if (width == kMaxWidth<T>) return body.template operator()<kMaxWidth<T>>();
  body.template operator()<1>();
}

// The same for arrays that are known to be aligned. The width, up to four, then follows from the row alone,
// so a sum rounds alike wherever its inputs lie.
template <class T, class Body>
void dispatch_four_or_single(int64_t row_size, const Body& body) {
  constexpr int kWidest = kMaxWidth<T> < 4 ? kMaxWidth<T> : 4;
  if (row_size % kWidest == 0) return body.template operator()<kWidest>();
  body.template operator()<1>();
}

}  // namespace myop::kernels
