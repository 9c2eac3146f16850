// Element types as types: the accumulator of each, conversions, and dispatch from a DType.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#endif

#include "kernels/common/dtype.h"
#include "kernels/common/inline.h"

namespace myop::kernels {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using Half = c10::Half;
using BFloat16 = c10::BFloat16;
#endif

// The type in which arithmetic on T is done.
template <class T>
using Acc = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <class To, class From>
MYOP_INLINE To cast(From value) {
  return static_cast<To>(static_cast<Acc<To>>(static_cast<Acc<From>>(value)));
}

// A product that is never fused with an addition. The CPU kernels are compiled not to fuse by themselves.
template <class A>
MYOP_INLINE A rounded_product(A a, A b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

// One instruction on either device. `a` may be NaN, and is then ignored.
template <class A>
MYOP_INLINE A min_of(A a, A b) {
#ifdef __CUDA_ARCH__
  return min(a, b);
#else
  return a < b ? a : b;
#endif
}

template <class A>
MYOP_INLINE A max_of(A a, A b) {
#ifdef __CUDA_ARCH__
  return max(a, b);
#else
  return a > b ? a : b;
#endif
}

// Calls `body`, a lambda of the form []<class T>() {...}, with the type that `dtype` names.
template <class Body>
void dispatch_floating(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body.template operator()<Half>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat64:
      return body.template operator()<double>();
    default:
      throw std::logic_error("myop: a kernel was given a type that its operator should have refused");
  }
}

template <class Body>
void dispatch_number(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kUInt8:
      return body.template operator()<uint8_t>();
    case DType::kInt8:
      return body.template operator()<int8_t>();
    case DType::kInt16:
      return body.template operator()<int16_t>();
    case DType::kInt32:
      return body.template operator()<int32_t>();
    case DType::kInt64:
      return body.template operator()<int64_t>();
    default:
      return dispatch_floating(dtype, body);
  }
}

}  // namespace myop::kernels
