// The masked implicit GEMM without tensor cores: for exact float32, float64, and GPUs before sm_80. A block
// shares the weights, but each warp multiplies only the taps of its own rows.
#pragma once

#include "kernels/gemm/masked_tile.cuh"

namespace myop::kernels::gemm::masked {

constexpr int kSimtWarps = 4;
constexpr int kSimtThreads = kSimtWarps * kWarpSize;

// A lane has every fourth row of its warp, and four of every 32 columns.
template <class T, int kColumns, class Gather>
__global__ void __launch_bounds__(kSimtThreads, 3)
    masked_simt_kernel(const Problem problem, const Gather any_gather, const PackedWeights weights) {
  using A = Acc<T>;
  constexpr int kVector = kVectorSize<T>;
  constexpr int kRows = 8;
  constexpr int kSpans = kColumns / 32;
  struct alignas(16) Columns {
    A values[4];
  };
  struct Stage {
    Vector a[kSimtWarps][kWarpSize][kQuad + 1];
    Columns b[kQuad * kVector][kColumns / 4];
  };
  constexpr int kTileVectors = sizeof(Stage::b) / sizeof(Vector);
  __shared__ Stage stages[2];
  __shared__ WarpEntries<kWarpSize> all_entries[kSimtWarps];
  __shared__ uint32_t masks[kSimtWarps];

  auto& entries = all_entries[warp_id()];
  const Place place(problem, weights);
  const int32_t own_row = any_gather.row(place.row_tile * kSimtThreads + threadIdx.x);
  const Gather gather = any_gather.ready();
  const int32_t own_encoded = encode_row(gather, own_row);
  const uint32_t row_vectors = static_cast<uint32_t>(problem.channels.groups) * problem.vectors;
  const int first_row = lane_id() / 8;
  const int first_columns = lane_id() % 8;

  A acc[kRows][kSpans][4] = {};
  for (int first_tap = 0; first_tap < problem.taps; first_tap += kWarpSize) {
    const uint32_t own_mask = entries.load(gather, own_row, first_tap);
    __syncthreads();
    Cursor loading{block_mask(own_mask, masks)};
    Cursor cursor = loading;
    const auto load = [&](Stage& stage) {
      const int tap = loading.tap();
      const Vector* tile =
          static_cast<const Vector*>(weights.tiles) +
          ((int64_t{place.across} * problem.taps + first_tap + tap) * weights.steps + loading.step) *
              kTileVectors;
      MYOP_UNROLL
      for (int i = 0; i < kTileVectors; i += kSimtThreads)
        ptx::cp_async_or_zero(reinterpret_cast<Vector*>(stage.b) + i + threadIdx.x, tile + i + threadIdx.x,
                              true);
      if (own_mask >> tap & 1) {
        const auto sources = entries.of_quad(tap);
        const int vector = loading.step * kQuad + lane_id() % kQuad;
        const Vector* source = gather.source(first_tap + tap);
        MYOP_UNROLL
        for (int row = 0; row < 4; ++row) {
          const bool wanted = sources.rows[row] >= 0 && vector < problem.vectors;
          const uint64_t offset = uint64_t{row_vectors} * static_cast<uint32_t>(sources.rows[row]) +
                                  place.group * problem.vectors + vector;
          ptx::cp_async_or_zero(&stage.a[warp_id()][lane_id() / kQuad * 4 + row][lane_id() % kQuad],
                                source + (wanted ? offset : 0), wanted);
        }
      }
      __pipeline_commit();
      loading.advance(weights.steps);
    };

    if (loading.mask != 0) load(stages[0]);
    for (int current = 0; cursor.mask != 0; cursor.advance(weights.steps), current ^= 1) {
      __pipeline_wait_prior(0);
      __syncthreads();
      if (loading.mask != 0) load(stages[current ^ 1]);
      const Stage& stage = stages[current];
      const int vectors =
          own_mask >> cursor.tap() & 1 ? min(kQuad, problem.vectors - cursor.step * kQuad) : 0;
      MYOP_KEEP_LOOP
      for (int vector = 0; vector < vectors; ++vector) {
        Pack<T, kVector> a[kRows];
        MYOP_UNROLL
        for (int row = 0; row < kRows; ++row)
          a[row] = load_pack<kVector>(
              reinterpret_cast<const T*>(&stage.a[warp_id()][first_row + 4 * row][vector]));
        MYOP_UNROLL
        for (int k = 0; k < kVector * kSpans; ++k) {
          const Columns b = stage.b[vector * kVector + k / kSpans][k % kSpans * 8 + first_columns];
          MYOP_UNROLL
          for (int i = 0; i < 4 * kRows; ++i)
            acc[i / 4][k % kSpans][i % 4] += a[i / 4][k / kSpans] * b.values[i % 4];
        }
      }
    }
  }

  constexpr int kWidth = std::min(kVector, 4);
  const int outputs = static_cast<int>(problem.channels.outputs);
  MYOP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const int32_t encoded = shuffle(own_encoded, first_row + 4 * row);
    MYOP_UNROLL
    for (int i = 0; i < 4 * kSpans; i += kWidth) {
      const int output = place.first_output + i / 4 * 32 + first_columns * 4 + i % 4;
      if (output >= outputs) break;
      Pack<T, kWidth> values;
      MYOP_UNROLL
      for (int c = 0; c < kWidth; ++c) values[c] = acc[row][i / 4][i % 4 + c];
      const int channel = place.group * outputs + output;
      outputs % kWidth == 0 ? finish<T, true>(problem, values, encoded, channel, kWidth)
                            : finish<T, false>(problem, values, encoded, channel, outputs - output);
    }
  }
}

template <class T, int kColumns, class Gather>
void launch_simt(Cuda cuda, const Problem& problem, const Gather& gather, const Weights& weights) {
  const PackedWeights packed = pack_weights(cuda, problem, weights, Layout::kSimt, kColumns);
  launch_tiles(cuda, masked_simt_kernel<T, kColumns, Gather>, problem, gather, packed, kSimtThreads,
               kSimtThreads);
}

}  // namespace myop::kernels::gemm::masked
