// All inline PTX. An address in shared memory is the 32-bit one of shared_address().
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/common/scalar.h"

// Before CUDA 12.8 a bulk load can only name the cluster's shared memory. On sm_120 that becomes a system
// call which is reported to reserve gigabytes, so it is kept out of PTX that such a GPU might compile.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define MYOP_BULK_LOAD_SPACE "shared::cta"
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define MYOP_BULK_LOAD_SPACE "shared::cluster"
#endif

namespace myop::kernels::ptx {

// The compiler forgets where the value came from. So it stays in a register, instead of being worked out
// again at each use, and nothing that is derived from it is hoisted.
template <class T>
__device__ __forceinline__ void opaque(T& value) {
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(value));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

// No use of the register moves across this point, as an asynchronous instruction needs.
__device__ __forceinline__ void fence_operand(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void fence_operand(uint32_t& value) {
  asm volatile("" : "+r"(value)::"memory");
}

// threadIdx.x and blockIdx.y, read anew at each call.
__device__ __forceinline__ unsigned tid_x() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ unsigned ctaid_y() {
  unsigned index;
  asm volatile("mov.u32 %0, %%ctaid.y;" : "=r"(index));
  return index;
}

// Arithmetic

__device__ __forceinline__ float ex2(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// Memory

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// These six keep their order among themselves and with barriers, but not with accesses through pointers.

__device__ __forceinline__ float ld_shared(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

__device__ __forceinline__ float2 ld_shared_v2(uint32_t address) {
  float2 values;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(values.x), "=f"(values.y) : "r"(address));
  return values;
}

__device__ __forceinline__ void st_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" : : "r"(address), "f"(value));
}

__device__ __forceinline__ void st_shared(uint32_t address, float2 values) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" : : "r"(address), "f"(values.x), "f"(values.y));
}

// Lane l names four words, and lane 4 g + t gets word t of those of lanes g, g + 8, g + 16 and g + 24.
__device__ __forceinline__ uint4 ldmatrix_x4(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address));
  return words;
}

// The same with each 8 x 8 matrix of 16-bit elements transposed.
__device__ __forceinline__ uint4 ldmatrix_x4_trans(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address));
  return words;
}

// Transposes a warp's 8 x 8 matrix of 16-bit elements.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// 16 bytes, past L1 (sm_80 and later).
__device__ __forceinline__ void cp_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from) : "memory");
}

// The same, or zeros unless `wanted`. Before sm_80 it waits for them.
__device__ __forceinline__ void cp_async_or_zero(void* to, const void* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = wanted ? __ldg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

// Named barriers, which threads may reach at different statements

template <int kBarrier, int kThreads>
__device__ __forceinline__ void barrier_sync() {
  asm volatile("barrier.sync %0, %1;" : : "n"(kBarrier), "n"(kThreads) : "memory");
}

template <int kBarrier, int kThreads>
__device__ __forceinline__ bool barrier_or(bool flag) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred flag, any; setp.ne.u32 flag, %1, 0; barrier.red.or.pred any, %2, %3, flag; "
      "selp.u32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(static_cast<uint32_t>(flag)), "n"(kBarrier), "n"(kThreads)
      : "memory");
  return any != 0;
}

// mbarriers and bulk copies (sm_90 and later)

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

// Lets the copy engine and wgmma see this thread's writes to shared memory.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#ifdef MYOP_BULK_LOAD_SPACE
// Arrives at the barrier, whose phase then ends when the bytes have come.
__device__ __forceinline__ void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
      "cp.async.bulk." MYOP_BULK_LOAD_SPACE ".global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
      :
      : "r"(barrier), "r"(to), "l"(from), "r"(bytes)
      : "memory");
}

// Arrives likewise, for the boxes that follow.
__device__ __forceinline__ void mbarrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(barrier), "r"(bytes)
               : "memory");
}

// The box of a tensor map that has this corner.
__device__ __forceinline__ void bulk_load_box(uint32_t to, const void* map, int column, int row,
                                              uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.2d." MYOP_BULK_LOAD_SPACE
               ".global.tile.mbarrier::complete_tx::bytes [%1], [%2, {%3, %4}], [%0];"
               :
               : "r"(barrier), "r"(to), "l"(map), "r"(column), "r"(row)
               : "memory");
}
#endif

// Returns once the shared memory has been read.
__device__ __forceinline__ void bulk_store(void* to, uint32_t from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;\n"
      "cp.async.bulk.wait_group.read 0;"
      :
      : "l"(to), "r"(from), "r"(bytes)
      : "memory");
}

// Programmatic dependent launch (sm_90 and later; see launch_dependent)

// Lets the next kernel start.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until the last kernel has ended.
__device__ __forceinline__ void wait_for_prerequisite() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Tensor cores. T is Half, BFloat16, or float for TF32, and the accumulators are float.

// 16 rows by 8 columns by 32 bytes of K (sm_80 and later). Rows 0 to 7 accumulate in `top`, and take a.x and
// a.z.
template <class T>
__device__ __forceinline__ void mma(float& top0, float& top1, float& bottom0, float& bottom1, uint4 a,
                                    uint2 b) {
#if __CUDA_ARCH__ >= 800
#define MYOP_MMA(shape_and_types)                                            \
  asm("mma.sync.aligned." shape_and_types                                    \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(top0), "+f"(top1), "+f"(bottom0), "+f"(bottom1)                 \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, float>) {
    MYOP_MMA("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (std::is_same_v<T, Half>) {
    MYOP_MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    MYOP_MMA("m16n8k16.row.col.f32.bf16.bf16");
  }
#undef MYOP_MMA
#else
  __trap();
#endif
}

// 64 rows by kColumns by 32 bytes of K (sm_90a). `a` is as for mma, and `b` describes shared memory,
// where with kTransposed, in a 16-bit type, K is the rows.
template <class T, int kColumns, bool kTransposed = false>
__device__ __forceinline__ void wgmma(float* d, uint4 a, uint64_t b) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
#define MYOP_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MYOP_16(i) MYOP_4(i), MYOP_4(i + 4), MYOP_4(i + 8), MYOP_4(i + 12)
#define MYOP_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define MYOP_FIRST_32 \
  MYOP_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MYOP_NEXT_32                                                                 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MYOP_OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
#define MYOP_WGMMA(types, options)                                                                 \
  if constexpr (kColumns == 32) {                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32" types " {" MYOP_FIRST_16                    \
                 "}, {%16, %17, %18, %19}, %20, " options                                          \
                 : MYOP_16(0)                                                                      \
                 : MYOP_OPERANDS);                                                                 \
  } else if constexpr (kColumns == 64) {                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64" types " {" MYOP_FIRST_32                    \
                 "}, {%32, %33, %34, %35}, %36, " options                                          \
                 : MYOP_16(0), MYOP_16(16)                                                         \
                 : MYOP_OPERANDS);                                                                 \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" MYOP_FIRST_32 ", " MYOP_NEXT_32 \
                 "}, {%64, %65, %66, %67}, %68, " options                                          \
                 : MYOP_16(0), MYOP_16(16), MYOP_16(32), MYOP_16(48)                               \
                 : MYOP_OPERANDS);                                                                 \
  }
  if constexpr (std::is_same_v<T, float>) {
    MYOP_WGMMA("k8.f32.tf32.tf32", "1, 1, 1;")
  } else if constexpr (std::is_same_v<T, Half> && kTransposed) {
    MYOP_WGMMA("k16.f32.f16.f16", "1, 1, 1, 1;")
  } else if constexpr (std::is_same_v<T, Half>) {
    MYOP_WGMMA("k16.f32.f16.f16", "1, 1, 1, 0;")
  } else if constexpr (kTransposed) {
    MYOP_WGMMA("k16.f32.bf16.bf16", "1, 1, 1, 1;")
  } else {
    MYOP_WGMMA("k16.f32.bf16.bf16", "1, 1, 1, 0;")
  }
#undef MYOP_WGMMA
#undef MYOP_OPERANDS
}

// 64 rows by 128 columns by 16 of K in a 16-bit type, where both operands lie in shared memory with K as
// their rows.
template <class T>
__device__ __forceinline__ void wgmma_transposed(float* d, uint64_t a, uint64_t b) {
#define MYOP_WGMMA(types)                                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" MYOP_FIRST_32 ", " MYOP_NEXT_32 \
               "}, %64, %65, 1, 1, 1, 1, 1;"                                                             \
               : MYOP_16(0), MYOP_16(16), MYOP_16(32), MYOP_16(48)                                       \
               : "l"(a), "l"(b))
  if constexpr (std::is_same_v<T, Half>) {
    MYOP_WGMMA("f16.f16");
  } else {
    MYOP_WGMMA("bf16.bf16");
  }
#undef MYOP_WGMMA
}

#undef MYOP_NEXT_32
#undef MYOP_FIRST_32
#undef MYOP_FIRST_16
#undef MYOP_16
#undef MYOP_4

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_wait_all() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

}  // namespace myop::kernels::ptx
