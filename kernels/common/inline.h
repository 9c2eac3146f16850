// What formulas shared between the CPU and CUDA are written with.
#pragma once

// Forced inlining also keeps one instruction set's copy of a function from serving another.
#if defined(__CUDACC__)
#define MYOP_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define MYOP_INLINE __forceinline
#else
#define MYOP_INLINE inline __attribute__((always_inline))
#endif

// For a lambda that is the body of an inner loop, which GCC may otherwise call.
#ifdef __GNUC__
#define MYOP_INLINE_LAMBDA __attribute__((always_inline))
#else
#define MYOP_INLINE_LAMBDA
#endif

#if defined(__CUDA_ARCH__) || defined(__clang__)
#define MYOP_UNROLL _Pragma("unroll")
#elif defined(__GNUC__) && !defined(__CUDACC__)
#define MYOP_UNROLL _Pragma("GCC unroll 16")
#else
#define MYOP_UNROLL
#endif

// For a short loop that is to become vector instructions. GCC would unroll it first, and then give up.
// On a GPU it keeps the code small.
#if defined(__CUDA_ARCH__)
#define MYOP_KEEP_LOOP _Pragma("unroll 1")
#elif defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define MYOP_KEEP_LOOP _Pragma("GCC unroll 1")
#else
#define MYOP_KEEP_LOOP
#endif

namespace myop::kernels {

template <class Integer>
MYOP_INLINE constexpr Integer ceil_div(Integer numerator, Integer denominator) {
  return (numerator + denominator - 1) / denominator;
}

}  // namespace myop::kernels
