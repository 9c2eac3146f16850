// What volume_render and distortion_loss share: intervals that are packed ray by ray.
#pragma once

#include "kernels/render/composite.h"
#include "ops/common/indices.h"
#include "ops/common/pointers.h"

namespace myop::render {

class Intervals {
 public:
  // `values` is the operator's first argument, which has a number for each sample.
  Intervals(const char* op, Argument values, const Tensor& t_starts, const Tensor& t_ends,
            const Tensor& offsets);

  c10::SymInt samples() const { return values_.sym_size(0); }
  c10::SymInt rays() const { return offsets_.sym_size(0) - 1; }

  // Checks the offsets, or leaves that to a CUDA kernel. False if there is then nothing to launch.
  bool prepare_launch() const;

  template <class Real>
  kernels::render::PackedRays<Real> view(Pointers& pointers) const {
    return {offsets_.size(0) - 1, values_.size(0), pointers.indices(offsets_), pointers.as<Real>(t_starts_),
            pointers.as<Real>(t_ends_)};
  }

 private:
  const char* op_;
  const Tensor& values_;
  const Tensor& t_starts_;
  const Tensor& t_ends_;
  const Tensor& offsets_;
};

// Checks a result's gradient, if there is one.
void check_grad(const Check& check, const char* name, const OptionalTensor& grad, Argument values,
                std::initializer_list<Extent> shape);

}  // namespace myop::render
