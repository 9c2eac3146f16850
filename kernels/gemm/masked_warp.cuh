// The masked implicit GEMM for narrow layers, whose steps are too short to repay a barrier. Each warp has a
// tile and a mask of its own, and reads the weights through L1 straight into mma.sync's fragments.
#pragma once

#include "kernels/gemm/masked_tile.cuh"

namespace myop::kernels::gemm::masked {

constexpr int kWarpsPerBlock = 2;
constexpr int kLaneRows = 4;

// Whose rows are gathered together.
MYOP_INLINE constexpr int steps_at_once(int columns) {
  return columns <= 32 ? 2 : 1;
}

// The accumulators and the operands take all but 32 of a thread's registers.
constexpr int blocks_per_sm(int columns) {
  const int registers = columns + steps_at_once(columns) * 4 * kLaneRows + columns / 2 + 32;
  return std::min(65536 / registers / (kWarpsPerBlock * kWarpSize), 16);
}

template <class T, int kRows, int kColumns>
__device__ __forceinline__ void multiply(Accumulators<kRows, kColumns>& acc, const Vector (&a)[kRows],
                                         const Vector* b) {
  MYOP_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const int word = i / (kRows / 2) * 2;
    const int row = i % (kRows / 2) * 2;
    const uint32_t* top = a[row].words + word;
    const uint32_t* bottom = a[row + 1].words + word;
    const uint4 fragment{rounded_word<T>(top[0]), rounded_word<T>(bottom[0]), rounded_word<T>(top[1]),
                         rounded_word<T>(bottom[1])};
    MYOP_UNROLL
    for (int j = 0; j < kColumns / 8; ++j) {
      float* d = acc.values[row / 2] + 4 * j;
      ptx::mma<T>(d[0], d[1], d[2], d[3], fragment, {b[j].words[word], b[j].words[word + 1]});
    }
  }
}

template <class T, int kColumns, class Gather>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, blocks_per_sm(kColumns))
    masked_warp_kernel(const Problem problem, const Gather any_gather, const PackedWeights weights) {
#if __CUDA_ARCH__ >= 800
  constexpr int kRows = kLaneRows;
  constexpr int kDepth = steps_at_once(kColumns);
  __shared__ WarpEntries<kWarpSize> all_entries[kWarpsPerBlock];
  auto& entries = all_entries[warp_id()];
  const Place place(problem, weights);
  const int32_t own_row = any_gather.row(place.row_tile * blockDim.x + threadIdx.x);
  const Gather gather = any_gather.ready();
  const int32_t own_encoded = encode_row(gather, own_row);
  const uint32_t row_vectors = static_cast<uint32_t>(problem.channels.groups) * problem.vectors;

  Accumulators<kRows, kColumns> acc;
  for (int first_tap = 0; first_tap < problem.taps; first_tap += kWarpSize) {
    Cursor cursor{entries.load(gather, own_row, first_tap)};
    const Vector* tiles =
        static_cast<const Vector*>(weights.tiles) + lane_id() +
        (int64_t{place.across} * problem.taps + first_tap) * weights.steps * (kColumns * kQuad);
    while (cursor.mask != 0) {
      Vector a[kDepth][kRows];
      int tile_of[kDepth];
      MYOP_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        const int tap = max(cursor.tap(), 0);
        const auto sources = entries.of_quad(tap);
        const int vector = cursor.step * kQuad + lane_id() % kQuad;
        const bool wanted = cursor.mask != 0 && vector < problem.vectors;
        const Vector* source = gather.source(first_tap + tap) + place.group * problem.vectors + vector;
        MYOP_UNROLL
        for (int row = 0; row < kRows; ++row) {
          a[d][row] =
              load_vector_if(wanted && sources.rows[row] >= 0,
                             source + uint64_t{row_vectors} * static_cast<uint32_t>(sources.rows[row]));
        }
        tile_of[d] = cursor.mask != 0 ? tap * weights.steps + cursor.step : -1;
        cursor.advance(weights.steps);
      }
      MYOP_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        if (d > 0 && tile_of[d] < 0) break;
        Vector b[kColumns / 8];
        MYOP_UNROLL
        for (int j = 0; j < kColumns / 8; ++j)
          b[j] = load_vector_if(true, tiles + int64_t{tile_of[d]} * (kColumns * kQuad) + j * kWarpSize);
        multiply<T>(acc, a[d], b);
      }
    }
  }
  epilogue<T>(problem, place, acc, own_encoded);
#else
  __trap();
#endif
}

template <class T, int kColumns, class Gather>
void launch_warps(Cuda cuda, const Problem& problem, const Gather& gather, const Weights& weights) {
  const PackedWeights packed = pack_weights(cuda, problem, weights, Layout::kFragments, kColumns);
  launch_tiles(cuda, masked_warp_kernel<T, kColumns, Gather>, problem, gather, packed,
               kWarpsPerBlock * kWarpSize, kWarpsPerBlock * kWarpSize);
}

}  // namespace myop::kernels::gemm::masked
