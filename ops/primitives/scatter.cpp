#include "ops/primitives/scatter.h"

#include <ATen/Context.h>

#include "kernels/primitives/gather.h"
#include "ops/common/pointers.h"

namespace myop::primitives {

void scatter_add(const char* op, const Tensor& rows, const Tensor& index, const Tensor& weights,
                 const Tensor& sums) {
  if (!has_elements(sums) || !has_elements(index)) return;
  // Some columns of a contiguous tensor need no copy.
  const Tensor flat = (rows.stride(2) == 1 ? rows : rows.contiguous()).flatten(0, 1);
  Pointers pointers;
  const kernels::primitives::Taps taps{.dtype = kernel_dtype(rows),
                                       .batch = rows.size(0),
                                       .points = sums.size(1),
                                       .rows = rows.size(1),
                                       .taps = index.numel() / flat.size(0),
                                       .channels = rows.size(2),
                                       .index = pointers.indices(index),
                                       .weights = data_or_null(weights)};
  launch(op, rows.device(), [&](auto backend) {
    kernels::primitives::scatter_add(backend, taps, flat.const_data_ptr(), flat.stride(0),
                                     sums.mutable_data_ptr(), at::globalContext().deterministicAlgorithms());
  });
}

Tensor scatter(const char* op, const Tensor& rows, const Tensor& index, const Tensor& weights,
               int64_t points) {
  Tensor sums =
      new_output({rows.size(0), points, rows.size(2)}, rows.options().dtype(accumulator_type(rows))).zero_();
  scatter_add(op, rows, index, weights, sums);
  return sums;
}

}  // namespace myop::primitives
