// The weights as the mainloop's B, and the choice of tiles that their packing fixes.
#pragma once

#include "kernels/gemm/split_k.cuh"

namespace myop::kernels::gemm {

constexpr int kTileRows = 128;

// The order of K. In a step each lane of a quad reads two vectors of one tap. Where the inputs allow, all
// four take the same tap; otherwise they spread over two or four. The taps pass before the inputs move on, so
// that L1 still holds what the last one read.
struct KOrder {
  int lanes_log2;  // to a tap
  int tap_steps;
  int input_blocks;

  explicit KOrder(const Problem& problem)
      : lanes_log2(std::countr_zero(static_cast<unsigned>(problem.group_vectors() / 2 | kQuad))),
        tap_steps(ceil_div(problem.taps << lanes_log2, kQuad)),
        input_blocks(problem.group_vectors() / 2 >> lanes_log2) {}

  __host__ __device__ int64_t steps() const { return int64_t{tap_steps} * input_blocks; }
  __device__ int block_vectors() const { return 2 << lanes_log2; }
  __device__ int step_of(int tap) const { return (tap << lanes_log2) / kQuad; }
  __device__ int tap(int tap_step, int lane) const { return (tap_step * kQuad + lane) >> lanes_log2; }
  // Within a block of inputs.
  __device__ int vector(int lane, int which) const {
    return which << lanes_log2 | lane & (1 << lanes_log2) - 1;
  }
};

// With wgmma, two warpgroups share a tile, because four of them to an SM hide each other's work best. With
// mma.sync, or few columns, one takes twice the rows, which halves the reads of shared memory or the
// overhead.
template <class T, int kWarpgroups, int kTileColumns>
struct TileShape {
  static constexpr int kThreads = kWarpgroups * kWarpgroupSize;
  static constexpr int kRows = kTileRows * kQuad / kThreads;  // of a lane
  static_assert(kRows % 2 == 0);
  static constexpr int kColumns = kTileColumns;
  static constexpr int kBlocksPerSm = kColumns == 256 ? 1 : kColumns == 128 ? 2 : 3;
  static constexpr bool kIsUsed = kColumns == 64 || kHasWgmma == (kWarpgroups == 2);
  using Loop = Mainloop<T, kThreads, kColumns, kColumns == 256 ? 4 : 3>;

  struct Shared {
    int first_tap;  // of those at which some row gathers
    int last_tap;
    int64_t targets[kTileRows];  // offsets, or -1
    GatherEntry entries[1][kTileRows];
  };

  static int shared_bytes(int64_t taps) {
    return Loop::kSharedBytes + sizeof(Shared) + taps * kTileRows * sizeof(GatherEntry);
  }
};

struct PackedWeights {
  KOrder order;
  int columns;       // of a tile
  int column_tiles;  // of a group
  SplitK split_k;
  Vector* tiles;  // [groups, column tiles, input blocks, tap steps]
};

// In the workspace. They serve the problem, and any other that differs only in its arrays and by fewer rows.
PackedWeights pack_weights(Cuda cuda, const Problem& problem, const Weights& weights);
// For a kernel that chooses its own tiles.
PackedWeights pack_weights(Cuda cuda, const Problem& problem, const Weights& weights, int columns,
                           int splits);

}  // namespace myop::kernels::gemm
