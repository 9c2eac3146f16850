// Long matrix products on tensor cores, with the left factor in registers and the right one streaming through
// shared memory. On sm_90a that takes wgmma and the bulk copy engine; on sm_80 and the rest, mma.sync and
// cp.async. Both keep their sums and their left factor in the same layout, so a kernel is written once.
//
// A step covers 128 bytes of the inner dimension. The right factor lies in global memory as ready tiles, one
// for each step: a row of eight 16-byte chunks for each column of the result, ordered by tile_chunk().
#pragma once

#include <cuda_pipeline.h>

#include "kernels/common/launch.cuh"
#include "kernels/common/scalar.h"

namespace myop::kernels {

constexpr int kStepBytes = 128;
constexpr int kStepChunks = 8;
constexpr int kWarpgroupSize = 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// The same value, which the compiler can then no longer work out again in every step to save a register.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  return __shfl_sync(0xffffffff, value, threadIdx.x);
}

// Where a chunk lies in its tile. This is wgmma's 128-byte swizzle, which also spares ldmatrix any conflict.
__device__ __forceinline__ int tile_chunk(int column, int chunk) {
  return column * kStepChunks + (chunk ^ column % 8);
}

// Lane 4 g + t holds a part of kRows rows: each a different row for each g and each warp.
// Of the left factor it has word t of each chunk.
template <int kRows>
using LeftWords = uint32_t[kRows][kStepChunks];

// Of the result it has columns 8 j + 2 t and 8 j + 2 t + 1.
template <int kRows, int kColumns>
struct TileSums {
  float values[kRows / 2][kColumns / 2] = {};

  __device__ __forceinline__ float at(int row, int j, int which) const {
    return values[row / 2][4 * j + row % 2 * 2 + which];
  }
};

// The tensor cores would cut off the last bits instead, and so shrink every product.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// Runs a block's product, in dynamic shared memory from its start. Every thread makes every call.
template <class T, int kThreads, int kColumns, int kStages>
class TileProduct {
  static constexpr int kTileBytes = kColumns * kStepBytes;
  static constexpr int kTileAlignment = 1024;

 public:
  static constexpr int kSharedBytes = kTileAlignment + kStages * (kTileBytes + 2 * sizeof(uint64_t));

  // The block must pass a barrier between this and run().
  __device__ __forceinline__ TileProduct() {
    const auto start = static_cast<uint32_t>(__cvta_generic_to_shared(shared_array<char>()));
    tiles_ = (start + kTileAlignment - 1) / kTileAlignment * kTileAlignment;
    asm volatile("" : "+r"(tiles_));
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (threadIdx.x < kStages) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
          "mbarrier.init.shared::cta.b64 [%1], %2;\n"
          "fence.proxy.async.shared::cta;"
          :
          : "r"(filled(threadIdx.x)), "r"(emptied(threadIdx.x)), "n"(kThreads / kWarpSize)
          : "memory");
    }
#endif
  }

  // next_tile() gives the address of one tile after another. fetch() starts to load the next step's left
  // factor into the caller's registers, where it arrives during the step before, and take(words) hands it
  // over.
  template <int kRows, class NextTile, class Fetch, class Take>
  __device__ __forceinline__ void run(TileSums<kRows, kColumns>& sums, int steps, const NextTile& next_tile,
                                      const Fetch& fetch, const Take& take) const {
    if (steps == 0) return;
    LeftWords<kRows> words;
    Stage stage;
    Stage previous;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const bool loads_tiles = threadIdx.x == 0;
    if (loads_tiles) {
      for (int step = 0; step < kStages && step < steps; ++step) load_tile(step, next_tile());
    }
    fetch();
    // A warp is held up while its wgmma read their registers, so it is other warpgroups that fill the gaps.
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      take(words);
      if (step + 1 < steps) fetch();
      wait_for(filled(stage.index), stage.parity);
      start_multiplying(sums, words, tile(stage.index));
      if (loads_tiles && step > 0 && step - 1 + kStages < steps) {
        wait_for(emptied(previous.index), previous.parity);
        load_tile(previous.index, next_tile());
      }
      __syncwarp();
      finish_multiplying(sums, words);
      if (threadIdx.x % kWarpSize == 0)
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(emptied(stage.index)) : "memory");
      previous = stage;
      stage.advance();
    }
#elif __CUDA_ARCH__ >= 800
    const auto load_if_any = [&](int step, uint32_t index) {
      if (step < steps) load_tile(index, next_tile());
      __pipeline_commit();
    };
    for (int step = 0; step < kStages - 1; ++step, previous.advance()) load_if_any(step, step);
    fetch();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      take(words);
      if (step + 1 < steps) fetch();
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
      load_if_any(step + kStages - 1, previous.index);
      multiply(sums, words, tile(stage.index));
      previous = stage;
      stage.advance();
    }
#else
    __trap();
#endif
  }

 private:
  struct Stage {
    uint32_t index = 0;
    uint32_t parity = 0;  // of the rounds through all stages

    __device__ __forceinline__ void advance() {
      if (++index == kStages) index = 0, parity ^= 1;
    }
  };

  __device__ __forceinline__ uint32_t tile(uint32_t stage) const {
    return tiles_ + stage * kTileBytes;
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ __forceinline__ uint32_t filled(uint32_t stage) const {
    return tiles_ + kStages * kTileBytes + stage * sizeof(uint64_t);
  }
  __device__ __forceinline__ uint32_t emptied(uint32_t stage) const {
    return filled(stage) + kStages * sizeof(uint64_t);
  }

  __device__ __forceinline__ static void wait_for(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }"
        :
        : "r"(barrier), "r"(parity)
        : "memory");
  }

  __device__ __forceinline__ void load_tile(uint32_t stage, const void* from) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        :
        : "r"(filled(stage)), "r"(tile(stage)), "l"(from), "n"(kTileBytes)
        : "memory");
  }

  // Keeps the compiler from moving any use of these registers across this point.
  template <int kRows>
  __device__ __forceinline__ static void pin(TileSums<kRows, kColumns>& sums, LeftWords<kRows>& words) {
    MYOP_UNROLL
    for (int i = 0; i < kRows * kStepChunks; ++i)
      asm volatile("" : "+r"(words[i / kStepChunks][i % kStepChunks])::"memory");
    MYOP_UNROLL
    for (int i = 0; i < kRows * kColumns / 4; ++i)
      asm volatile("" : "+f"(sums.values[i / (kColumns / 2)][i % (kColumns / 2)])::"memory");
  }

  static constexpr int kWgmmaColumns = kColumns < 128 ? 64 : 128;

  // 64 rows by kWgmmaColumns by two chunks.
  __device__ __forceinline__ static void multiply_async(float* s, const uint32_t* top, const uint32_t* bottom,
                                                        uint64_t descriptor) {
#define MYOP_4(i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define MYOP_16(i) MYOP_4(i), MYOP_4(i + 4), MYOP_4(i + 8), MYOP_4(i + 12)
#define MYOP_FIRST_32                                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MYOP_NEXT_32                                                                 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MYOP_FACTORS "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "l"(descriptor)
#define MYOP_WGMMA(types, options)                                                                 \
  if constexpr (kWgmmaColumns == 64) {                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64" types " {" MYOP_FIRST_32                    \
                 "}, {%32, %33, %34, %35}, %36, " options                                          \
                 : MYOP_16(0), MYOP_16(16)                                                         \
                 : MYOP_FACTORS);                                                                  \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" MYOP_FIRST_32 ", " MYOP_NEXT_32 \
                 "}, {%64, %65, %66, %67}, %68, " options                                          \
                 : MYOP_16(0), MYOP_16(16), MYOP_16(32), MYOP_16(48)                               \
                 : MYOP_FACTORS);                                                                  \
  }
    if constexpr (std::is_same_v<T, float>) {
      MYOP_WGMMA("k8.f32.tf32.tf32", "1, 1, 1;")
    } else if constexpr (std::is_same_v<T, Half>) {
      MYOP_WGMMA("k16.f32.f16.f16", "1, 1, 1, 0;")
    } else {
      MYOP_WGMMA("k16.f32.bf16.bf16", "1, 1, 1, 0;")
    }
#undef MYOP_WGMMA
#undef MYOP_FACTORS
#undef MYOP_NEXT_32
#undef MYOP_FIRST_32
#undef MYOP_16
#undef MYOP_4
  }

  template <int kRows>
  __device__ __forceinline__ static void start_multiplying(TileSums<kRows, kColumns>& sums,
                                                           LeftWords<kRows>& words, uint32_t tile) {
    // In units of chunks: the address, and the distance between groups of eight rows. Then the swizzle.
    const uint64_t descriptor =
        (tile & 0x3ffff) / 16 | uint64_t{1} << 16 | uint64_t{8 * kStepChunks} << 32 | uint64_t{1} << 62;
    pin(sums, words);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    MYOP_UNROLL
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      MYOP_UNROLL
      for (int row = 0; row < kRows; row += 2) {
        MYOP_UNROLL
        for (int column = 0; column < kColumns; column += kWgmmaColumns) {
          multiply_async(sums.values[row / 2] + column / 2, words[row] + chunk, words[row + 1] + chunk,
                         descriptor + column * kStepChunks + chunk);
        }
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kRows>
  __device__ __forceinline__ static void finish_multiplying(TileSums<kRows, kColumns>& sums,
                                                            LeftWords<kRows>& words) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums, words);
  }
#elif __CUDA_ARCH__ >= 800
  __device__ __forceinline__ void load_tile(uint32_t stage, const void* from) const {
    MYOP_UNROLL
    for (int first = 0; first < kTileBytes; first += 16 * kThreads) {
      const int byte = first + 16 * threadIdx.x;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   :
                   : "r"(tile(stage) + byte), "l"(static_cast<const char*>(from) + byte)
                   : "memory");
    }
  }

  // 16 rows by 8 columns by two chunks.
  __device__ __forceinline__ static void multiply(float* s, const uint32_t* top, const uint32_t* bottom,
                                                  const uint32_t* right) {
#define MYOP_MMA(shape_and_types)                                            \
  asm("mma.sync.aligned." shape_and_types                                    \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])                       \
      : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(right[0]), "r"(right[1]))
    if constexpr (std::is_same_v<T, float>) {
      MYOP_MMA("m16n8k8.row.col.f32.tf32.tf32");
    } else if constexpr (std::is_same_v<T, Half>) {
      MYOP_MMA("m16n8k16.row.col.f32.f16.f16");
    } else {
      MYOP_MMA("m16n8k16.row.col.f32.bf16.bf16");
    }
#undef MYOP_MMA
  }

  template <int kRows>
  __device__ __forceinline__ static void multiply(TileSums<kRows, kColumns>& sums,
                                                  const LeftWords<kRows>& words, uint32_t tile) {
    const int lane = threadIdx.x % kWarpSize;
    MYOP_UNROLL
    for (int chunk = 0; chunk < kStepChunks; chunk += 4) {
      const uint32_t own = tile + 16 * tile_chunk(lane % 8, chunk + lane / 8);
      MYOP_UNROLL
      for (int column = 0; column < kColumns; column += 8) {
        uint32_t right[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(right[0]), "=r"(right[1]), "=r"(right[2]), "=r"(right[3])
                     : "r"(own + column * kStepBytes));
        MYOP_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const int row = i % (kRows / 2) * 2;
          const int pair = i / (kRows / 2) * 2;
          multiply(sums.values[row / 2] + column / 2, words[row] + chunk + pair,
                   words[row + 1] + chunk + pair, right + pair);
        }
      }
    }
  }
#endif

  uint32_t tiles_;
};

}  // namespace myop::kernels
