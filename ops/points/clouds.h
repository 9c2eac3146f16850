// The arguments that sampling and searching share.
#pragma once

#include "kernels/points/clouds.h"
#include "ops/common/indices.h"
#include "ops/common/pointers.h"

namespace myop::points {

class CloudArguments {
 public:
  CloudArguments(const char* op, const Tensor& points, const OptionalTensor& lengths);

  // Checks the lengths. False if there is nothing to launch, in which case `index` has been set to -1.
  bool prepare_launch(const Tensor& index) const;

  template <class Real>
  kernels::points::Clouds<Real> view(Pointers& pointers) const {
    return {points_.size(0), static_cast<int32_t>(points_.size(1)), pointers.as<Real>(points_),
            pointers.indices(lengths_)};
  }

 private:
  const char* op_;
  const Tensor& points_;
  Tensor lengths_;
};

}  // namespace myop::points
