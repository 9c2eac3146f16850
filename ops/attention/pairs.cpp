#include "ops/attention/pairs.h"

#include <ATen/Context.h>

#include "kernels/attention/pairs.h"
#include "ops/common/partials.h"
#include "ops/common/pointers.h"

namespace myop::attention {
namespace {

kernels::attention::PairSide side_of(Pointers& pointers, const PairSide& side) {
  return {pointers.dense(side.rows), pointers.indices(side.index), pointers.dense(side.table)};
}

// `rows` is any tensor that ends in [H, D].
kernels::attention::PairList list_of(Pointers& pointers, int64_t pairs, const Tensor& rows,
                                     const Tensor& entries) {
  return {.dtype = kernel_dtype(rows),
          .pairs = pairs,
          .heads = rows.size(-2),
          .channels = rows.size(-1),
          .entries = pointers.indices(entries)};
}

}  // namespace

void check_pair_index(const Check& check, Argument index, const c10::SymInt& pairs, Argument features) {
  check.shape(index, {{"M", pairs}});
  check.index(index);
  check.same_device(index, features);
}

void check_rel_idx(const Check& check, Argument rel_idx, const c10::SymInt& pairs, Argument features) {
  check.shape(rel_idx, {{"M", pairs}, 3});
  check.index(rel_idx);
  check.same_device(rel_idx, features);
}

void check_pair_table(const Check& check, Argument table, Argument features) {
  check.shape(table, {"L", 3, {"H", features.tensor.sym_size(1)}, {"D", features.tensor.sym_size(2)}});
  check.same_dtype(table, features);
  check.same_device(table, features);
}

void Pairs::dot(const Tensor& out, const PairSide& a, const PairSide& b, bool product) const {
  if (out.numel() == 0 || a.rows.numel() == 0) {
    out.zero_();
    return;
  }
  Pointers pointers;
  const kernels::attention::PairDotArgs args{.list = list_of(pointers, out.size(0), a.rows, entries),
                                             .a = side_of(pointers, a),
                                             .b = side_of(pointers, b),
                                             .product = product,
                                             .out = out.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::attention::pair_dot(backend, args); });
}

void Pairs::sum_segments(const Tensor& out, const Tensor& weights, const PairSide& terms,
                         const Tensor& offsets) const {
  if (out.numel() == 0) return;
  Pointers pointers;
  const kernels::attention::SegmentSumArgs args{.list = list_of(pointers, weights.size(0), out, entries),
                                                .weights = pointers.dense(weights),
                                                .terms = side_of(pointers, terms),
                                                .segments = out.size(0),
                                                .offsets = pointers.indices(offsets),
                                                .out = out.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::attention::segment_sum(backend, args); });
}

void Pairs::scatter(const Tensor& out, const Tensor& weights, const PairSide& terms,
                    const Tensor& targets) const {
  if (out.numel() == 0 || weights.numel() == 0) {
    out.zero_();
    return;
  }
  const bool sorts = out.is_cuda() && at::globalContext().deterministicAlgorithms();
  constexpr int64_t kPairsPerPartial = 4096;
  constexpr int64_t kMaxPartials = 64;
  const int64_t pairs = weights.size(0);
  const int64_t count =
      targets.defined() || sorts
          ? 1
          : affordable_partials(std::min(pairs / kPairsPerPartial, kMaxPartials), out.numel());
  const Tensor partials = new_partials(count, out);
  Pointers pointers;
  const kernels::attention::ScatterSumArgs args{.list = list_of(pointers, pairs, out, entries),
                                                .weights = pointers.dense(weights),
                                                .terms = side_of(pointers, terms),
                                                .targets = pointers.indices(targets),
                                                .rows = out.numel() / (out.size(-2) * out.size(-1)),
                                                .partials = count,
                                                .deterministic = sorts,
                                                .out = partials.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::attention::scatter_sum(backend, args); });
  sum_partials(partials, out);
}

}  // namespace myop::attention
