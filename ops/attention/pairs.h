// What the steps on explicit pairs share: their checks, and the three sums that all of them are made of.
#pragma once

#include "ops/common/indices.h"
#include "ops/common/operator.h"

namespace myop::attention {

// `index` must be [M], and `rel_idx` [M, 3], on the device of `features`.
void check_pair_index(const Check& check, Argument index, const c10::SymInt& pairs, Argument features);
void check_rel_idx(const Check& check, Argument rel_idx, const c10::SymInt& pairs, Argument features);

// `table` must be [L, 3, H, D], and like `features` [N, H, D] in everything else.
void check_pair_table(const Check& check, Argument table, Argument features);

// Pair m takes rows[index[m]] and the sum of its three rows of the table. Either may be undefined.
struct PairSide {
  Tensor rows;
  Tensor index;
  Tensor table;
};

// Launches on pairs whose indices have been checked. Each function fills `out`.
struct Pairs {
  const char* op;
  Tensor entries;  // rel_idx; undefined without tables

  // out[m] = a . Ta + b . Tb, and with `product` also a . b.
  void dot(const Tensor& out, const PairSide& a, const PairSide& b, bool product) const;

  // out[i] = the sum of weights[m] (row + table) over the pairs from offsets[i] to offsets[i + 1].
  void sum_segments(const Tensor& out, const Tensor& weights, const PairSide& terms,
                    const Tensor& offsets) const;

  // The same over the pairs with targets[m] = i. With no targets, `out` is a table and takes each pair
  // thrice.
  void scatter(const Tensor& out, const Tensor& weights, const PairSide& terms,
               const Tensor& targets = {}) const;
};

// The forward half of a step's autograd function.
template <class Derived, class Op>
struct SavesItsInputs : Gradient<Derived> {
  template <class... Tensors>
  static Tensor forward(AutogradContext* context, const Tensors&... inputs) {
    context->save_for_backward({inputs...});
    return Op::call_below_autograd(inputs...);
  }
};

}  // namespace myop::attention
