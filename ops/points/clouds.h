// The arguments that sampling and searching share.
#pragma once

#include "kernels/points/clouds.h"
#include "ops/common/indices.h"
#include "ops/common/pointers.h"

namespace myop::points {

// Flat points are [N, 3]: one cloud, or with offsets a ragged batch. Others are padded, as [B, N, 3].
inline bool is_flat(const Tensor& points) {
  return points.dim() == 2;
}

// The gradient of a flat argument from that of a batch of one. The placeholder of new_gradient stays as it
// is.
inline Tensor without_batch(const Tensor& gradient) {
  return gradient.dim() == 3 ? gradient.squeeze(0) : gradient;
}

void check_clouds(const Check& check, Argument points);
// That the queries have the same form, with any number of points.
void check_beside(const Check& check, Argument queries, Argument points);
// That there are neither or both, for as many clouds, and then that the points are flat.
void check_offsets_pair(const Check& check, Argument offsets, Argument second, Argument points);

// Some clouds, and the rows of a result that belong to each: its queries or its samples.
class CloudArguments {
 public:
  CloudArguments(const char* op, const Tensor& points, const OptionalTensor& lengths,
                 const OptionalTensor& offsets, const char* row_offsets_name,
                 const OptionalTensor& row_offsets);

  // Checks the lengths and offsets. False if there is nothing to launch, in which case `index` has been set
  // to -1.
  bool prepare_launch(const Tensor& index);

  template <class Real>
  kernels::points::Clouds<Real> view(Pointers& pointers) const {
    return {ranges(pointers, points_, offsets_), pointers.as<Real>(points_), pointers.indices(lengths_)};
  }
  kernels::points::Ranges rows_of(Pointers& pointers, const Tensor& index) const {
    return ranges(pointers, index, row_offsets_);
  }

 private:
  kernels::points::Ranges ranges(Pointers& pointers, const Tensor& rows, const Tensor& offsets) const;

  const char* op_;
  const Tensor& points_;
  Tensor lengths_;
  Tensor offsets_;
  const char* row_offsets_name_;
  Tensor row_offsets_;
};

}  // namespace myop::points
