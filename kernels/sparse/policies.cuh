// A kernel map as the shared GEMMs read it: a gather policy for a pass, and one for the lists of pairs.
#pragma once

#include "kernels/gemm/masked_tile.cuh"
#include "kernels/gemm/pair_splits.cuh"
#include "kernels/sparse/convolution.h"

namespace myop::kernels::sparse {

using gemm::Vector;

// An array of rows, and the same summed over the rows of each site.
struct Source {
  const Vector* own;
  const Vector* merged;    // written only if sites repeat
  const int32_t* repeats;  // on the device. Null where that does not matter.

  __device__ __forceinline__ bool has_repeats() const { return repeats != nullptr && __ldg(repeats) != 0; }
};

struct TableGather {
  const int32_t* table;
  const int32_t* order;
  const int32_t* lowest;
  Source sources;
  uint32_t rows;
  int taps;
  int centre;

  TableGather(const Pass& pass, const Source& source)
      : table(pass.table),
        order(pass.order),
        lowest(pass.lowest),
        sources(source),
        rows(static_cast<uint32_t>(pass.rows)),
        taps(pass.taps),
        centre(pass.centre) {}

  __device__ __forceinline__ TableGather ready() const {
    TableGather copy = *this;
    if (!sources.has_repeats()) copy.lowest = nullptr, copy.sources.merged = sources.own;
    return copy;
  }

  __device__ __forceinline__ int32_t row(int64_t position) const {
    const int32_t row = position < rows ? __ldg(order + position) : -1;
    return static_cast<uint32_t>(row) < rows ? row : -1;
  }

  __device__ __forceinline__ bool is_padding(int32_t row) const {
    return __ldg(table + int64_t{row} * taps) == kPaddingRow;
  }
  __device__ __forceinline__ bool is_skipped(int32_t row) const {
    return lowest != nullptr && __ldg(lowest + row) != row;
  }
  __device__ __forceinline__ const Vector* source(int tap) const {
    return tap == centre ? sources.own : sources.merged;
  }

  template <int kRows>
  __device__ __forceinline__ void load(int32_t own_row, int tap, int32_t (&entries)[kRows]) const {
    const char* column = reinterpret_cast<const char*>(table + tap);
    uint32_t row_bytes = taps * sizeof(int32_t);
    ptx::opaque(column), ptx::opaque(row_bytes);  // or each load reads both from the parameters again
    const int32_t absent = tap < taps ? 0 : -1;
    MYOP_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int32_t row = shuffle(own_row, i) | absent;
      entries[i] = row >= 0 ? __ldg(reinterpret_cast<const int32_t*>(column + uint64_t{row_bytes} *
                                                                                  static_cast<uint32_t>(row)))
                            : kNoNeighbor;
    }
    if (lowest == nullptr) return;
    const uint32_t skipped = ballot(own_row >= 0 && is_skipped(own_row));
    MYOP_UNROLL
    for (int i = 0; i < kRows; ++i)
      entries[i] = tap != centre && (skipped >> i & 1) != 0 ? kNoNeighbor : entries[i];
  }
};

struct PairLists {
  KernelMap map;
  bool inverse;
  Source grad;

  struct List {
    const int2* pairs;
    int64_t count;
    const Vector* grad;
    uint32_t outputs;
    uint32_t inputs;
    bool swapped;

    __device__ __forceinline__ int2 rows(int2 pair) const {
      if (static_cast<uint32_t>(pair.x) >= outputs || static_cast<uint32_t>(pair.y) >= inputs)
        return {-1, -1};
      return swapped ? int2{pair.y, pair.x} : pair;
    }
  };

  __device__ __forceinline__ int64_t offset(int list) const {
    return std::clamp<int64_t>(__ldg(map.pair_offsets + list), 0, map.pair_capacity);
  }

  __device__ __forceinline__ int64_t pairs_before(int tap) const {
    const int lists = map.listed_taps();
    return tap <= lists ? offset(tap) : offset(lists - 1) + offset(lists) - offset(map.taps - tap);
  }

  __device__ __forceinline__ List list(int tap) const {
    const ListOfTap which(map, inverse, tap);
    const int64_t begin = offset(which.list);
    const bool merged = grad.has_repeats() && !(map.submanifold && tap == map.taps / 2);
    return {reinterpret_cast<const int2*>(map.pairs) + begin,
            max(offset(which.list + 1) - begin, int64_t{0}),
            merged ? grad.merged : grad.own,
            static_cast<uint32_t>(map.outputs),
            static_cast<uint32_t>(map.inputs),
            which.swapped};
  }
};

// The steps of convolution_cuda.cu, in files of their own so that they compile side by side.

// Sums rows [map.inputs, vectors] over each site, in the workspace.
Source merge_repeats(Cuda cuda, DType dtype, const KernelMap& map, const Vector* rows, int64_t vectors,
                     bool deterministic);

void depthwise(Cuda cuda, const gemm::masked::Problem& problem, const TableGather& gather,
               const gemm::Weights& weights);
void depthwise_weight_gradient(Cuda cuda, const gemm::paired::Problem& problem, const PairLists& pairs,
                               const gemm::Weights& gradient);
void weight_gradient(Cuda cuda, const gemm::paired::Problem& problem, const PairLists& pairs,
                     const gemm::Weights& gradient);
void implicit_gemm(Cuda cuda, const gemm::masked::Problem& problem, const TableGather& gather,
                   const gemm::Weights& weights);

}  // namespace myop::kernels::sparse
