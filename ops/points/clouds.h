// The arguments that sampling and searching share.
#pragma once

#include "kernels/points/clouds.h"
#include "ops/common/indices.h"
#include "ops/common/reals.h"

namespace myop::points {

// Checks that points are [B, N, 3], and few enough for 32-bit indices.
void check_points(const Check& check, const Tensor& points);

// Checks an argument [B, ...] with a floating type of its own.
void check_beside_points(const Check& check, Argument argument, const Tensor& points, const char* count,
                         Extent width);

class CloudArguments {
 public:
  CloudArguments(const char* op, const Tensor& points, const OptionalTensor& lengths);

  // Checks the lengths. False if there is nothing to launch, in which case `index` has been set to -1.
  bool prepare_launch(const Tensor& index);

  template <class Real>
  kernels::Clouds<Real> view(Reals<Real>& reals) const {
    return {points_.size(0), static_cast<int32_t>(points_.size(1)), reals.read(points_),
            checked_lengths_->view()};
  }

 private:
  const char* op_;
  const Tensor& points_;
  Tensor lengths_;
  std::optional<IndexArray> checked_lengths_;
};

}  // namespace myop::points
