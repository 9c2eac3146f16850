#include "ops/attention/pairs.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "kernels/attention/pairs.h"
#include "ops/common/copies.h"
#include "ops/common/launch.h"

namespace myop::attention {
namespace {

// Turns tensors into a kernel's pointers, and keeps alive any copies that this takes.
class Pointers {
 public:
  const void* values(const Tensor& tensor) { return data_or_null(kept_.emplace_back(dense(tensor))); }

  kernels::Indices indices(const Tensor& tensor) {
    return {.data = values(tensor), .wide = tensor.defined() && tensor.scalar_type() == at::kLong};
  }

  kernels::PairSide side(const PairSide& side) {
    return {values(side.rows), indices(side.index), values(side.table)};
  }

  // `rows` is any tensor that ends in [H, D].
  kernels::PairList list(int64_t pairs, const Tensor& rows, const Tensor& entries) {
    return {.dtype = kernel_dtype(rows),
            .pairs = pairs,
            .heads = rows.size(-2),
            .channels = rows.size(-1),
            .entries = indices(entries)};
  }

 private:
  std::vector<Tensor> kept_;
};

// For deterministic mode: a stable sort turns the targets into segments.
void scatter_in_order(const Pairs& pairs, const Tensor& out, const Tensor& weights, const PairSide& terms,
                      const Tensor& targets) {
  const auto options = out.options().dtype(at::kLong);
  const Tensor keys =
      targets.defined() ? targets.to(at::kLong) : at::arange(3, options).add(pairs.entries, /*alpha=*/3);
  const auto [sorted, order] = keys.flatten().sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const Tensor rows = out.flatten(0, -3);
  pairs.sum_segments(rows, weights, terms, at::searchsorted(sorted, at::arange(rows.size(0) + 1, options)),
                     targets.defined() ? order : order.div(3, "floor"));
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
  const kernels::PairDotArgs args{.list = pointers.list(out.size(0), a.rows, entries),
                                  .a = pointers.side(a),
                                  .b = pointers.side(b),
                                  .product = product,
                                  .out = out.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::pair_dot(backend, args); });
}

void Pairs::sum_segments(const Tensor& out, const Tensor& weights, const PairSide& terms,
                         const Tensor& offsets, const Tensor& order) const {
  if (out.numel() == 0) return;
  Pointers pointers;
  const kernels::SegmentSumArgs args{.list = pointers.list(weights.size(0), out, entries),
                                     .weights = pointers.values(weights),
                                     .terms = pointers.side(terms),
                                     .segments = out.size(0),
                                     .offsets = pointers.indices(offsets),
                                     .order = static_cast<const int64_t*>(pointers.values(order)),
                                     .out = out.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::segment_sum(backend, args); });
}

void Pairs::scatter(const Tensor& out, const Tensor& weights, const PairSide& terms,
                    const Tensor& targets) const {
  if (out.numel() == 0 || weights.numel() == 0) {
    out.zero_();
    return;
  }
  if (out.is_cuda() && at::globalContext().deterministicAlgorithms())
    return scatter_in_order(*this, out, weights, terms, targets);

  constexpr int64_t kPairsPerCopy = 4096;
  constexpr int64_t kMostCopies = 64;
  const int64_t pairs = weights.size(0);
  const int64_t count =
      targets.defined() ? 1 : affordable_copies(std::min(pairs / kPairsPerCopy, kMostCopies), out.numel());
  const Tensor copies = new_copies(count, out);
  Pointers pointers;
  const kernels::ScatterSumArgs args{.list = pointers.list(pairs, out, entries),
                                     .weights = pointers.values(weights),
                                     .terms = pointers.side(terms),
                                     .targets = pointers.indices(targets),
                                     .rows = out.numel() / (out.size(-2) * out.size(-1)),
                                     .copies = count,
                                     .out = copies.mutable_data_ptr()};
  launch(op, out.device(), [&](auto backend) { kernels::scatter_sum(backend, args); });
  sum_copies(copies, out);
}

}  // namespace myop::attention
