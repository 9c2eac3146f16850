// Pixels as the rows of a matrix, and the GEMMs of a convolution on such rows.
#pragma once

#include "ops/conv/geometry.h"

namespace myop::conv {

// Whether images [B, C, H, W] already lie as contiguous and aligned [B, H, W, C].
bool lies_in_rows(const Tensor& images);

// That view of them, or else a copy.
Tensor to_rows(const char* op, const Tensor& images);

// For a kernel to fill: that view if it has the type, or else new memory. Call from_rows afterwards.
Tensor rows_for(const Tensor& images, at::ScalarType type);
void from_rows(const char* op, const Tensor& rows, const Tensor& images);

// target [rows, groups, outputs] = bias + source [rows, groups, inputs] times weights [groups, outputs,
// inputs]. All but the weights are contiguous and aligned, and the bias may be undefined.
void multiply_rows(const char* op, const Tensor& source, const Tensor& weights, const Tensor& bias,
                   const Tensor& target);

// The gradient to those weights, from one part of the rows after another. None is larger than the first.
class WeightGradient {
 public:
  // At most, in bytes, for a source of that type and device.
  static int64_t scratch_per_row(const Tensor& source, int64_t groups, int64_t outputs);

  void add(const char* op, const Tensor& source, const Tensor& grad);
  // [groups, outputs, inputs], in the accumulator type.
  Tensor sum() const;

 private:
  Tensor partials_;
};

}  // namespace myop::conv
