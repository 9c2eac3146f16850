// What the rendering operators share: samples that are packed ray by ray.
#pragma once

#include "kernels/render/composite.h"
#include "ops/common/indices.h"
#include "ops/common/pointers.h"

namespace myop::render {

class PackedSamples {
 public:
  // `values` is the operator's first argument, which has a number for each sample.
  PackedSamples(const char* op, Argument values, const Tensor& offsets);

  c10::SymInt samples() const { return values_.tensor.sym_size(0); }
  c10::SymInt rays() const { return offsets_.sym_size(0) - 1; }

  void check_channels(Argument argument) const;  // [S, C]

  // Checks the offsets, or leaves that to a CUDA kernel. False if there is then nothing to launch.
  bool prepare_launch() const;

  template <class Real>
  kernels::render::PackedRays<Real> view(Pointers& pointers) const {
    return {offsets_.size(0) - 1, values_.tensor.size(0), pointers.indices(offsets_)};
  }

 private:
  const char* op_;
  Argument values_;
  const Tensor& offsets_;
};

// Samples that each have a start and an end.
class Intervals : public PackedSamples {
 public:
  Intervals(const char* op, Argument values, const Tensor& t_starts, const Tensor& t_ends,
            const Tensor& offsets);

  template <class Real>
  kernels::render::PackedRays<Real> view_with_t(Pointers& pointers) const {
    kernels::render::PackedRays<Real> packed = view<Real>(pointers);
    packed.t_starts = pointers.as<Real>(t_starts_);
    packed.t_ends = pointers.as<Real>(t_ends_);
    return packed;
  }

 private:
  const Tensor& t_starts_;
  const Tensor& t_ends_;
};

// Checks a result's gradient, if there is one.
void check_grad(const Check& check, const char* name, const OptionalTensor& grad, Argument values,
                std::initializer_list<Extent> shape);

}  // namespace myop::render
