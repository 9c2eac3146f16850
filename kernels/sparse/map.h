// Kernel maps: which input row each output row reads at each tap.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/sparse/sites_math.h"

namespace myop::kernels::sparse {

// The entries of a table that name no row.
constexpr int32_t kNoNeighbor = -1;
constexpr int32_t kPaddingRow = -2;  // at every tap of a row whose batch is -1

constexpr int64_t kMaxRows = int64_t{1} << 30;

struct alignas(8) Pair {
  int32_t output;
  int32_t input;
};

// The two tables, and what the opaque plan holds. A plan is the caller's tensor, so no kernel trusts its
// values.
struct KernelMap {
  int64_t outputs;
  int64_t inputs;
  int taps;
  bool submanifold;
  int32_t* neighbors;  // [outputs, taps]
  int32_t* reverse;    // [inputs, taps], for repeated rows too. A submanifold map has none.

  // The pairs of each tap in turn, for the weights' gradient. They are absent if the capacity is 0.
  int64_t pair_capacity;
  int64_t* pair_offsets;  // [taps + 1]
  Pair* pairs;
  int32_t* repeats;        // whether any input row repeats a site
  int32_t* lowest;         // [inputs]: the lowest row of the same site
  int32_t* order;          // [outputs]: such that rows with like taps meet
  int32_t* reverse_order;  // [inputs]

  // In a submanifold map, the taps after the centre have the pairs of those before it, swapped.
  MYOP_INLINE int listed_taps() const { return submanifold ? taps / 2 + 1 : taps; }

  // Only the lowest rows of their sites pair up, or the lists could not be swapped. The centre pairs all
  // rows.
  MYOP_INLINE bool lists(int64_t output, int tap) const {
    return !submanifold || tap == taps / 2 || lowest[output] == output;
  }

  // The words of a plan without pairs, and those that the pairs add.
  template <class Size>
  static Size plan_words(const Size& outputs, const Size& inputs, bool submanifold) {
    return outputs + inputs * (submanifold ? 1 : 2) + 1;
  }
  template <class Size>
  static Size pair_words(int64_t taps, const Size& capacity) {
    return (capacity + taps + 1) * 2;
  }

  // False if no plan of this map has that size.
  bool use_plan(int32_t* plan, int64_t words) {
    const int64_t extra = words - plan_words(outputs, inputs, submanifold);
    if (extra != 0 && (extra % 2 != 0 || extra < pair_words<int64_t>(taps, 0))) return false;
    if (extra != 0) use_pairs(plan, extra / 2 - taps - 1);
    repeats = plan + extra;
    lowest = repeats + 1;
    order = lowest + inputs;
    reverse_order = submanifold ? nullptr : order + outputs;
    return true;
  }

  void use_pairs(int32_t* words, int64_t capacity) {
    pair_capacity = capacity;
    pair_offsets = reinterpret_cast<int64_t*>(words);
    pairs = reinterpret_cast<Pair*>(pair_offsets + taps + 1);
  }
};

// On CUDA these check the indices. The pairs are left to list_pairs.

void submanifold_map(AnyCpu cpu, const Sites& sites, const Window& window, const KernelMap& map);
void submanifold_map(Cuda cuda, const Sites& sites, const Window& window, const KernelMap& map);

struct StridedResults {
  int32_t* indices;
  KernelMap map;
};

struct StridedMapArgs {
  Sites sites;
  Window window;
  Grid grid;         // of the outputs
  int64_t capacity;  // or -1, and then CUDA waits for the count
  const char* bad_index;
  const char* overflow;
  // Called once, with the number of output sites. On CUDA a capacity stands in for that.
  std::function<StridedResults(int64_t)> allocate;
};

void strided_map(AnyCpu cpu, const StridedMapArgs& args);
void strided_map(Cuda cuda, const StridedMapArgs& args);

// From the table, in the order of the output rows. The rest of the capacity becomes zeros.
void list_pairs(AnyCpu cpu, const KernelMap& map);
void list_pairs(Cuda cuda, const KernelMap& map);

}  // namespace myop::kernels::sparse
