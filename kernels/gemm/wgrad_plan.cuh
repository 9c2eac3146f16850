// How the weights' gradient is tiled and split. Its M is (taps x inputs), its N the outputs, and its K the
// rows.
#pragma once

#include "kernels/gemm/gather.cuh"

namespace myop::kernels::gemm::wgrad {

constexpr int kLaneRows = 4;  // the words of one vector
constexpr int kWarpRows = 32;
constexpr int kThreads = kWarpgroupSize;
constexpr int kBlocksPerSm = 2;
constexpr int kStages = 3;

// Of the result, in one step along K.
template <class T>
constexpr int kStepRows = kStepChunks* kVectorSize<T>;
constexpr int64_t kMaxStepRows = kStepRows<Half>;

// M counts vectors of inputs, ordered by block of vectors and then tap: those of a tile then overlap in L1.
struct Plan {
  int block_vectors = kStepChunks;
  int64_t vectors;
  int row_tiles;
  int columns;       // of a tile
  int column_tiles;  // of a group
  int steps;
  uint32_t row_bytes;              // of the source
  Vector* tiles = nullptr;         // [groups, column tiles, steps], of the result's gradient
  GatherEntry* entries = nullptr;  // [taps, steps, rows of a step]

  explicit Plan(const Problem& problem);

  int64_t tile_count(const Problem& problem) const {
    return problem.channels.groups * column_tiles * row_tiles;
  }
  // What `tiles` and `entries` take for each row of the result, which are padded to whole steps.
  int64_t tile_bytes_per_row(const Problem& problem) const;
  int64_t bytes_per_row(const Problem& problem, bool in_place) const {
    return (in_place ? 0 : tile_bytes_per_row(problem)) + problem.taps * sizeof(GatherEntry);
  }
};

// Whether the result's gradient needs no tiles, if its rows are consecutive.
bool can_read_in_place(Cuda cuda, const Problem& problem);

// Split-K: each share of the rows has sums of its own.
struct Partials {
  float* sums = nullptr;  // [splits, groups, outputs, taps, inputs]
  int64_t splits = 0;
  bool started = false;  // until then the sums are uninitialised
};

// As many as keep the device busy with a problem of this size.
int64_t choose_splits(const Problem& problem);
// That many, from the workspace.
Partials take_partials(Cuda cuda, const Problem& problem);

// Sets `gradient` to their sum, in the problem's type.
void reduce(Cuda cuda, const Problem& problem, const Partials& partials, const Weights& gradient);

}  // namespace myop::kernels::gemm::wgrad
