// The mainloop of a GEMM on tensor cores, with A in registers and B streaming through shared memory. On
// sm_90a that takes wgmma and the bulk copy engine; on sm_80 and the rest, mma.sync and cp.async. Both keep
// their accumulators and A in the same layout, so a kernel is written once.
//
// A step covers 128 bytes of K. B lies in global memory as packed tiles, one for each step: a row of eight
// 16-byte chunks for each column of the result, ordered by tile_chunk(). With wgmma, a 16-bit B whose rows
// are K can also be read in place, through a tensor map.
#pragma once

#include <cuda_pipeline.h>

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/gemm/tensor_map.cuh"

namespace myop::kernels::gemm {

constexpr int kStepBytes = 128;
constexpr int kStepChunks = 8;
constexpr int kWarpgroupSize = 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// The same value, which the compiler can then no longer work out again in every step to save a register.
__device__ __forceinline__ uint32_t keep_in_register(uint32_t value) {
  return __shfl_sync(kFullMask, value, threadIdx.x);
}

// Where a chunk lies in its tile. This is wgmma's 128-byte swizzle, which also spares ldmatrix any conflict.
__device__ __forceinline__ int tile_chunk(int column, int chunk) {
  return column * kStepChunks + (chunk ^ column % 8);
}

// A tile of B that is read in place.
struct MappedTile {
  const TensorMap* map;
  int column;
  int row;
};

// Lane 4 g + t holds a part of kRows rows: each a different row for each g and each warp.
// Of A it has word t of each chunk.
template <int kRows>
using FragmentA = uint32_t[kRows][kStepChunks];

// Of the result it has columns 8 j + 2 t and 8 j + 2 t + 1.
template <int kRows, int kColumns>
struct Accumulators {
  float values[kRows / 2][kColumns / 2] = {};

  __device__ __forceinline__ float at(int row, int j, int which) const {
    return values[row / 2][4 * j + row % 2 * 2 + which];
  }
};

// Runs in dynamic shared memory from its start. Every thread makes every call.
template <class T, int kThreads, int kColumns, int kStages>
class Mainloop {
  static constexpr int kTileBytes = kColumns * kStepBytes;
  static constexpr int kTileAlignment = 1024;

 public:
  static constexpr int kSharedBytes = kTileAlignment + kStages * (kTileBytes + 2 * sizeof(uint64_t));

  // The block must pass a barrier between this and run().
  __device__ __forceinline__ Mainloop() {
    const uint32_t start = ptx::shared_address(shared_array<char>());
    tiles_ = (start + kTileAlignment - 1) / kTileAlignment * kTileAlignment;
    ptx::opaque(tiles_);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (threadIdx.x < kStages) {
      ptx::mbarrier_init(full_barrier(threadIdx.x), 1);
      ptx::mbarrier_init(empty_barrier(threadIdx.x), kThreads / kWarpSize);
      ptx::fence_proxy_async();
    }
#endif
  }

  // next_tile() gives one tile after another, by its address or as a MappedTile. fetch() starts to load the
  // next step's A into the caller's registers, where it arrives during the step before, and take(words) hands
  // it over.
  template <int kRows, class NextTile, class Fetch, class Take>
  __device__ __forceinline__ void run(Accumulators<kRows, kColumns>& acc, int steps,
                                      const NextTile& next_tile, const Fetch& fetch, const Take& take) const {
    if (steps == 0) return;
    FragmentA<kRows> words;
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
      ptx::mbarrier_wait(full_barrier(stage.index), stage.parity);
      issue_wgmma<std::is_same_v<decltype(next_tile()), MappedTile>>(acc, words, tile(stage.index));
      if (loads_tiles && step > 0 && step - 1 + kStages < steps) {
        ptx::mbarrier_wait(empty_barrier(previous.index), previous.parity);
        load_tile(previous.index, next_tile());
      }
      __syncwarp();
      wait_for_wgmma(acc, words);
      if (threadIdx.x % kWarpSize == 0) ptx::mbarrier_arrive(empty_barrier(stage.index));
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
      multiply(acc, words, tile(stage.index));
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

  // Two chunks of two rows.
  __device__ __forceinline__ static uint4 operand_a(const uint32_t* top, const uint32_t* bottom) {
    return {top[0], bottom[0], top[1], bottom[1]};
  }

  __device__ __forceinline__ uint32_t tile(uint32_t stage) const {
    return tiles_ + stage * kTileBytes;
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ __forceinline__ uint32_t full_barrier(uint32_t stage) const {
    return tiles_ + kStages * kTileBytes + stage * sizeof(uint64_t);
  }
  __device__ __forceinline__ uint32_t empty_barrier(uint32_t stage) const {
    return full_barrier(stage) + kStages * sizeof(uint64_t);
  }

  __device__ __forceinline__ void load_tile(uint32_t stage, const void* from) const {
    ptx::bulk_load(tile(stage), from, kTileBytes, full_barrier(stage));
  }

  __device__ __forceinline__ void load_tile(uint32_t stage, const MappedTile& from) const {
    ptx::mbarrier_expect(full_barrier(stage), kTileBytes);
    MYOP_UNROLL
    for (int column = 0; column < kColumns; column += kBoxSide) {
      ptx::bulk_load_box(tile(stage) + column * kStepBytes, from.map, from.column + column, from.row,
                         full_barrier(stage));
    }
  }

  template <int kRows>
  __device__ __forceinline__ static void fence_operands(Accumulators<kRows, kColumns>& acc,
                                                        FragmentA<kRows>& words) {
    MYOP_UNROLL
    for (int i = 0; i < kRows * kStepChunks; ++i) ptx::fence_operand(words[i / kStepChunks][i % kStepChunks]);
    MYOP_UNROLL
    for (int i = 0; i < kRows * kColumns / 4; ++i)
      ptx::fence_operand(acc.values[i / (kColumns / 2)][i % (kColumns / 2)]);
  }

  static constexpr int kWgmmaColumns = kColumns % 128 == 0 ? 128 : kColumns % 64 == 0 ? 64 : 32;

  template <bool kMapped, int kRows>
  __device__ __forceinline__ static void issue_wgmma(Accumulators<kRows, kColumns>& acc,
                                                     FragmentA<kRows>& words, uint32_t tile) {
    // In units of chunks: the address, the distance between boxes, and that between groups of eight rows.
    // Then the swizzle.
    const uint64_t descriptor = (tile & 0x3ffff) / 16 | uint64_t{kMapped ? kBoxSide * kStepChunks : 1} << 16 |
                                uint64_t{8 * kStepChunks} << 32 | uint64_t{1} << 62;
    constexpr int kChunkStep = kMapped ? 8 * kStepChunks : 1;
    fence_operands(acc, words);
    ptx::wgmma_fence();
    MYOP_UNROLL
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      MYOP_UNROLL
      for (int row = 0; row < kRows; row += 2) {
        MYOP_UNROLL
        for (int column = 0; column < kColumns; column += kWgmmaColumns) {
          ptx::wgmma<T, kWgmmaColumns, kMapped>(acc.values[row / 2] + column / 2,
                                                operand_a(words[row] + chunk, words[row + 1] + chunk),
                                                descriptor + column * kStepChunks + chunk * kChunkStep);
        }
      }
    }
    ptx::wgmma_commit();
  }

  template <int kRows>
  __device__ __forceinline__ static void wait_for_wgmma(Accumulators<kRows, kColumns>& acc,
                                                        FragmentA<kRows>& words) {
    ptx::wgmma_wait_all();
    fence_operands(acc, words);
  }
#elif __CUDA_ARCH__ >= 800
  __device__ __forceinline__ void load_tile(uint32_t stage, const void* from) const {
    MYOP_UNROLL
    for (int first = 0; first < kTileBytes; first += 16 * kThreads) {
      const int byte = first + 16 * threadIdx.x;
      ptx::cp_async(tile(stage) + byte, static_cast<const char*>(from) + byte);
    }
  }

  template <int kRows>
  __device__ __forceinline__ static void multiply(Accumulators<kRows, kColumns>& acc,
                                                  const FragmentA<kRows>& words, uint32_t tile) {
    const int lane = threadIdx.x % kWarpSize;
    MYOP_UNROLL
    for (int chunk = 0; chunk < kStepChunks; chunk += 4) {
      const uint32_t own = tile + 16 * tile_chunk(lane % 8, chunk + lane / 8);
      MYOP_UNROLL
      for (int column = 0; column < kColumns; column += 8) {
        const uint4 b = ptx::ldmatrix_x4(own + column * kStepBytes);
        MYOP_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const int row = i % (kRows / 2) * 2;
          const int pair = i / (kRows / 2) * 2;
          float* d = acc.values[row / 2] + column / 2;
          ptx::mma<T>(d[0], d[1], d[2], d[3],
                      operand_a(words[row] + chunk + pair, words[row + 1] + chunk + pair),
                      pair == 0 ? uint2{b.x, b.y} : uint2{b.z, b.w});
        }
      }
    }
  }
#endif

  uint32_t tiles_;
};

}  // namespace myop::kernels::gemm
