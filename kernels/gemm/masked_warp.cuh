// The masked implicit GEMM for narrow layers, whose steps are too short to repay a barrier. Each warp has a
// tile and a mask of its own, and reads the weights through L1 straight into mma.sync's fragments.
#pragma once

#include "kernels/gemm/masked_tile.cuh"

namespace myop::kernels::gemm::masked {

constexpr int kWarpsPerBlock = 2;

// The accumulators and the operands take all but 40 of a thread's registers.
constexpr int blocks_per_sm(int rows, int columns, int depth) {
  return 65536 / (rows * columns / 4 + depth * (4 * rows + columns / 2) + 40) / (kWarpsPerBlock * kWarpSize);
}

// A lane has kRows rows. The operands of kDepth steps are in flight or in use.
template <class T, int kRows, int kColumns, int kDepth, class Gather>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, blocks_per_sm(kRows, kColumns, kDepth))
    masked_warp_kernel(const Problem problem, const Gather any_gather, const PackedWeights weights) {
#if __CUDA_ARCH__ >= 800
  constexpr int kWarpRows = 8 * kRows;
  __shared__ WarpEntries<kWarpRows> all_entries[kWarpsPerBlock];
  auto& entries = all_entries[warp_id()];
  const Place place(problem, weights);
  const int32_t own_row =
      any_gather.row((place.row_tile * kWarpsPerBlock + warp_id()) * kWarpRows + lane_id() % kWarpRows);
  const Gather gather = any_gather.ready();
  const int32_t own_marked = marked_row(gather, own_row);
  const uint32_t row_vectors = static_cast<uint32_t>(problem.channels.groups) * problem.vectors;

  struct Operands {
    Vector a[kRows];
    Vector b[kColumns / 8];
  };
  Accumulators<kRows, kColumns> acc;
  for (int first_tap = 0; first_tap < problem.taps; first_tap += kWarpSize) {
    Cursor cursor{entries.load(gather, own_row, first_tap)};
    const Vector* tiles =
        static_cast<const Vector*>(weights.tiles) + lane_id() +
        (int64_t{place.across} * problem.taps + first_tap) * weights.steps * (kColumns * kQuad);
    int steps = __popc(cursor.mask) * weights.steps;
    const auto fetch = [&](Operands& to) {
      if (cursor.mask == 0) return;
      const int tap = cursor.tap();
      const auto sources = entries.of_quad(tap);
      const int vector = cursor.step * kQuad + lane_id() % kQuad;
      const Vector* source = gather.source(first_tap + tap) + place.group * problem.vectors + vector;
      MYOP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        to.a[row] = load_vector_if(sources.rows[row] >= 0 && vector < problem.vectors,
                                   source + uint64_t{row_vectors} * static_cast<uint32_t>(sources.rows[row]));
      }
      const Vector* tile = tiles + int64_t{tap * weights.steps + cursor.step} * (kColumns * kQuad);
      MYOP_UNROLL
      for (int j = 0; j < kColumns / 8; ++j) to.b[j] = load_vector_if(true, tile + j * kWarpSize);
      cursor.advance(weights.steps);
    };
    const auto multiply = [&](const Operands& operands) {
      MYOP_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const int word = i / (kRows / 2) * 2;
        const int row = i % (kRows / 2) * 2;
        const uint32_t* top = operands.a[row].words + word;
        const uint32_t* bottom = operands.a[row + 1].words + word;
        const uint4 a{rounded_word<T>(top[0]), rounded_word<T>(bottom[0]), rounded_word<T>(top[1]),
                      rounded_word<T>(bottom[1])};
        MYOP_UNROLL
        for (int j = 0; j < kColumns / 8; ++j) {
          float* d = acc.values[row / 2] + 4 * j;
          ptx::mma<T>(d[0], d[1], d[2], d[3], a, {operands.b[j].words[word], operands.b[j].words[word + 1]});
        }
      }
    };

    Operands ring[kDepth];
    MYOP_UNROLL
    for (Operands& operands : ring) fetch(operands);
    MYOP_KEEP_LOOP
    for (; steps > 0; steps -= kDepth) {
      MYOP_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (i < steps) multiply(ring[i]), fetch(ring[i]);
      }
    }
  }
  epilogue<T>(problem, place, acc, own_marked);
#else
  __trap();
#endif
}

template <class T, int kRows, int kColumns, int kDepth, class Gather>
void launch_warps(Cuda cuda, const Problem& problem, const Gather& gather, const Weights& weights) {
  constexpr int kThreads = kWarpsPerBlock * kWarpSize;
  const PackedWeights packed = pack_weights(cuda, problem, weights, Layout::kFragments, kColumns);
  masked_warp_kernel<T, kRows, kColumns, kDepth>
      <<<tile_count(problem, packed, kWarpsPerBlock * 8 * kRows), kThreads, 0, cuda.stream>>>(problem, gather,
                                                                                              packed);
}

}  // namespace myop::kernels::gemm::masked
