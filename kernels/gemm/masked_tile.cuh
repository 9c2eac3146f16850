// The masked implicit GEMM, for rows that have few of the taps. A tile of rows multiplies only the taps that
// one of them has, and takes 32 taps at a time. This is what its three kernels share.
//
// A gather policy is a plain struct that is passed to the kernels by value, with these members:
//
//   Gather ready();                        a copy that has read whatever it needs from the device's memory
//   int32_t row(int64_t position);         the row of the result at that place of the tiles, or -1
//   bool is_padding(int32_t row);          whether the row is stored as zeros
//   load(own_row, tap, int32_t (&)[kRows]) for the whole warp: at this lane's tap, the source row of each of
//                                          the first lanes' rows, or a negative number
//   const Vector* source(int tap);         [source rows, groups, vectors], with zeros after each group's
//   inputs
#pragma once

#include "kernels/common/cuda/warp.cuh"
#include "kernels/common/indices.h"
#include "kernels/gemm/gather.cuh"

namespace myop::kernels::gemm::masked {

struct Problem {
  DType dtype;
  Channels channels;
  int64_t rows;
  int taps;
  int vectors;           // of a group, in the source
  void* target;          // [rows, groups, outputs]
  const void* bias;      // may be null
  const void* residual;  // like the target, and may be null
  bool relu;
  TensorCores cores;  // kNone for exact float32 and for float64
  // The policy's int32 entries, aligned. The launch that packs the weights checks them: an assertion makes
  // ptxas serialise a kernel's wgmma, and slows the other kernels by more than that pass takes.
  IndexCheckArgs table;
};

// Where a kernel wants each weight of a tile.
enum class Layout {
  kFragments,  // [columns / 8, lanes] of vectors, as mma.sync takes them from registers
  kMainloop,   // the packed tiles of mainloop.cuh
  kSimt,       // [inputs, columns] in the accumulator type
};

struct PackedWeights {
  void* tiles;  // [groups, column tiles, taps, steps]
  int columns;  // of a tile
  int column_tiles;
  int steps;  // of a tap
};

// The vectors of each row that one step takes.
MYOP_INLINE constexpr int step_vectors(Layout layout) {
  return layout == Layout::kMainloop ? 2 * kQuad : kQuad;
}

// How many consecutive outputs a lane has after an MMA.
template <class T>
MYOP_INLINE constexpr int output_width(int columns) {
  return std::min(int{kVectorSize<T>}, columns / kQuad);
}

// In the workspace.
PackedWeights pack_weights(Cuda cuda, const Problem& problem, const Weights& weights, Layout layout,
                           int columns);

// The blocks that read the same rows run together.
struct Place {
  int64_t row_tile;
  int across;  // counts groups and their column tiles
  int group;
  int first_output;

  __device__ __forceinline__ Place(const Problem& problem, const PackedWeights& weights) {
    const unsigned tiles_across = weights.column_tiles * static_cast<unsigned>(problem.channels.groups);
    row_tile = blockIdx.x / tiles_across;
    across = static_cast<int>(blockIdx.x % tiles_across);
    group = across / weights.column_tiles;
    first_output = across % weights.column_tiles * weights.columns;
  }
};

template <class Gather>
void launch_tiles(Cuda cuda, void (*kernel)(Problem, Gather, PackedWeights), const Problem& problem,
                  const Gather& gather, const PackedWeights& weights, int tile_rows, int threads,
                  int shared_bytes = 0) {
  const int64_t tiles =
      ceil_div<int64_t>(problem.rows, tile_rows) * weights.column_tiles * problem.channels.groups;
  // Too few blocks would crowd on the multiprocessors that the packing leaves first.
  const bool early =
      problem.cores == TensorCores::kWgmma && tiles * threads >= multiprocessors() * 4 * kWarpgroupSize;
  launch_dependent(cuda, early, kernel, blocks_for(tiles, 1), threads, shared_bytes, problem, gather,
                   weights);
}

// A warp's source rows for 32 taps. The padding spares the writes any bank conflict.
template <int kRows>
struct alignas(16) WarpEntries {
  int32_t rows[kWarpSize][kRows + 4];

  // Returns the mask of the taps that some row has.
  template <class Gather>
  __device__ __forceinline__ uint32_t load(const Gather& gather, int32_t own_row, int first_tap) {
    constexpr int kAtOnce = 16;  // more would not fit in the registers beside the accumulators
    int32_t signs = -1;
    __syncwarp();
    ptx::opaque(own_row);  // or a loop over the taps keeps every row's address in registers
    MYOP_KEEP_LOOP
    for (int first = 0; first < kRows; first += kAtOnce) {
      int32_t entries[kAtOnce];
      gather.load(shuffle(own_row, first + lane_id() % kAtOnce), first_tap + lane_id(), entries);
      MYOP_UNROLL
      for (int i = 0; i < kAtOnce; i += 4) {
        *reinterpret_cast<int4*>(rows[lane_id()] + first + i) = {entries[i], entries[i + 1], entries[i + 2],
                                                                 entries[i + 3]};
        signs &= entries[i] & entries[i + 1] & entries[i + 2] & entries[i + 3];
      }
    }
    __syncwarp();
    uint32_t mask = ballot(signs >= 0);
    // Up to here a block overlaps the launch that packs the weights and checks these entries.
    ptx::wait_for_prerequisite();
    ptx::opaque(mask);  // so that no load of either moves above that
    return mask;
  }

  // Each quad has consecutive rows.
  static constexpr int kQuadRows = kRows / 8;
  struct alignas(4 * kQuadRows) OfQuad {
    int32_t rows[kQuadRows];
  };

  __device__ __forceinline__ OfQuad of_quad(int tap) const {
    return reinterpret_cast<const OfQuad*>(rows[tap])[lane_id() / kQuad];
  }
};

// The union of the warps' masks, behind a barrier.
template <int kWarps>
__device__ __forceinline__ uint32_t block_mask(uint32_t own, uint32_t (&masks)[kWarps]) {
  if (lane_id() == 0) masks[warp_id()] = own;
  __syncthreads();
  MYOP_UNROLL
  for (const uint32_t mask : masks) own |= mask;
  return own;
}

// Walks over the steps of the taps in a mask.
struct Cursor {
  uint32_t mask;
  int step = 0;

  __device__ __forceinline__ int tap() const { return lowest_bit(mask); }
  __device__ __forceinline__ void advance(int steps) {
    if (++step == steps) step = 0, mask &= mask - 1;
  }
};

// A row of the result as the epilogue needs it: -1 for none, and below that a padding row.
template <class Gather>
__device__ __forceinline__ int32_t encode_row(const Gather& gather, int32_t row) {
  return row >= 0 && gather.is_padding(row) ? -2 - row : row;
}

// The epilogue of kWidth outputs of a row, of which the first `wanted` exist. If kAligned, that is all of
// them.
template <class T, bool kAligned, size_t kWidth>
__device__ __forceinline__ void finish(const Problem& problem, std::array<Acc<T>, kWidth> values,
                                       int32_t encoded, int channel, int wanted) {
  if (encoded == -1) return;
  const int64_t row = encoded < 0 ? -2 - encoded : encoded;
  const int64_t offset = row * static_cast<int>(problem.channels.groups * problem.channels.outputs) + channel;
  const auto add = [&](const void* array, int64_t first) {
    if (array == nullptr) return;
    const T* from = static_cast<const T*>(array) + first;
    if constexpr (kAligned) {
      add_scaled(values, Acc<T>{1}, load_pack_if<kWidth>(true, from, 0));
    } else {
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] += load_pack_if<1>(i < wanted, from, i)[0];
    }
  };
  add(problem.bias, channel);
  add(problem.residual, offset);
  T* to = static_cast<T*>(problem.target) + offset;
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if (encoded < 0 || (problem.relu && values[i] < 0)) values[i] = 0;
    if (!kAligned && i < wanted) to[i] = cast<T>(values[i]);
  }
  if constexpr (kAligned) store_whole_pack(to, values);
}

// Of the accumulators of an MMA. Lane i has the warp's row i in `own_encoded`.
template <class T, int kRows, int kColumns>
__device__ __forceinline__ void epilogue(const Problem& problem, const Place& place,
                                         const Accumulators<kRows, kColumns>& acc, int32_t own_encoded) {
  constexpr int kWidth = output_width<T>(kColumns);
  const int outputs = static_cast<int>(problem.channels.outputs);
  int32_t encoded[kRows];
  MYOP_UNROLL
  for (int row = 0; row < kRows; ++row) encoded[row] = shuffle(own_encoded, lane_id() / kQuad * kRows + row);
  const auto store = [&](auto aligned) {
    MYOP_UNROLL
    for (int v = 0; v < kColumns / kQuad / kWidth; ++v) {
      const int output = place.first_output + (v * kQuad + lane_id() % kQuad) * kWidth;
      if (output >= outputs) break;
      MYOP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Pack<T, kWidth> values;
        MYOP_UNROLL
        for (int i = 0; i < kWidth; ++i) values[i] = acc.at(row, (v * kWidth + i) / 2, i % 2);
        finish<T, decltype(aligned)::value>(problem, values, encoded[row], place.group * outputs + output,
                                            outputs - output);
      }
    }
  };
  outputs % kWidth == 0 ? store(std::true_type()) : store(std::false_type());
}

}  // namespace myop::kernels::gemm::masked
