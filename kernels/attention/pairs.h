// The steps of attention on explicit pairs of points. The kernels trust every index.
//
// With T(m) the sum of a table's three rows for pair m, all the steps and their gradients are derivatives of
//     sum over m of weights[m] (a[i_m] . b[j_m] + a[i_m] . Ta(m) + b[j_m] . Tb(m)).
// That by the weights is pair_dot, and all the others are segment_sum or scatter_sum.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/common/indices.h"

namespace myop::kernels::attention {

// All arrays are contiguous and aligned to 16 bytes, and rows are [heads, channels].
struct PairList {
  DType dtype;
  int64_t pairs;
  int64_t heads;
  int64_t channels;
  Indices entries;  // [pairs, 3], in the tables; none without them

  MYOP_INLINE int64_t table_row(int64_t pair, int axis) const { return 3 * entries[3 * pair + axis] + axis; }
};

// Pair m takes rows[index[m]] and the table's T(m). Either may be null.
struct PairSide {
  const void* rows;
  Indices index;
  const void* table;
};

struct PairDotArgs {
  PairList list;
  PairSide a;
  PairSide b;
  bool product;  // whether a . b is a term
  void* out;     // [pairs, heads]
};

// Sums weights[m] (rows[index[m]] + T(m)) over the pairs that `offsets` gives to each row of `out`.
struct SegmentSumArgs {
  PairList list;
  const void* weights;  // [pairs, heads]
  PairSide terms;
  int64_t segments;
  Indices offsets;  // [segments + 1]
  void* out;
};

// Adds the same terms to row targets[m], or with no targets to the pair's three rows of a table.
struct ScatterSumArgs {
  PairList list;
  const void* weights;
  PairSide terms;
  Indices targets;
  int64_t rows;
  int64_t partials;
  bool deterministic;  // on CUDA, whether the additions keep one order; there is then one partial
  void* out;           // [partials, rows] rows of zeros in the accumulator type, for the caller to sum
};

// With `grad`, turns the gradient to a softmax, which is then `in`, into that to its scores.
struct SegmentSoftmaxArgs {
  DType dtype;
  int64_t pairs;
  int64_t heads;
  int64_t segments;
  Indices offsets;
  const void* in;  // [pairs, heads], like the next two
  const void* grad;
  void* out;
};

// All the pairs within windows of consecutive points.
struct ListPairsArgs {
  int64_t windows;
  int64_t points;
  int64_t pairs;
  const int64_t* first_points;  // [windows + 1]
  const int64_t* first_pairs;   // [windows + 1]
  int64_t* row_starts;          // [points + 1]
  int64_t* column_starts;       // [points]
  int64_t* queries;             // [pairs]
  int64_t* keys;                // [pairs]
};

template <class Backend>
void pair_dot(Backend backend, const PairDotArgs& args);

template <class Backend>
void segment_sum(Backend, const SegmentSumArgs& args);

template <class Backend>
void scatter_sum(Backend backend, const ScatterSumArgs& args);

template <class Backend>
void segment_softmax(Backend backend, const SegmentSoftmaxArgs& args);

template <class Backend>
void list_pairs(Backend backend, const ListPairsArgs& args);

// Fills in the pairs first, first + step, ... of one point's row.
MYOP_INLINE void list_row(const ListPairsArgs& args, int64_t point, int first, int step) {
  const int64_t window = find_segment({args.first_points}, args.windows, point);
  const int64_t begin = args.first_points[window];
  const int64_t size = args.first_points[window + 1] - begin;
  const int64_t row_start = args.first_pairs[window] + (point - begin) * size;
  if (first == 0) {
    args.row_starts[point] = row_start;
    args.column_starts[point] = args.first_pairs[window] + point - begin;
    if (point + 1 == args.points) args.row_starts[args.points] = args.pairs;
  }
  int64_t* queries = args.queries + row_start;
  int64_t* keys = args.keys + row_start;
  for (int64_t j = first; j < size; j += step) {
    queries[j] = point;
    keys[j] = begin + j;
  }
}

}  // namespace myop::kernels::attention
