// What volume_render and distortion_loss share: intervals that are packed ray by ray.
#pragma once

#include <ATen/autocast_mode.h>

#include "kernels/render/composite.h"
#include "ops/common/indices.h"
#include "ops/common/reals.h"

namespace myop::render {

class Intervals {
 public:
  // `values` is the operator's first argument, which has a number for each sample.
  Intervals(const char* op, Argument values, const Tensor& t_starts, const Tensor& t_ends,
            const Tensor& offsets);

  c10::SymInt samples() const { return values_.sym_size(0); }
  c10::SymInt rays() const { return offsets_.sym_size(0) - 1; }

  // Checks the offsets, or leaves that to a CUDA kernel. False if there is then nothing to launch.
  bool prepare_launch();

  template <class A>
  kernels::PackedRays<A> view(Reals<A>& reals) const {
    return {offsets_.size(0) - 1, values_.size(0), indices_->view(), reals.read(t_starts_),
            reals.read(t_ends_)};
  }

 private:
  const char* op_;
  const Tensor& values_;
  const Tensor& t_starts_;
  const Tensor& t_ends_;
  const Tensor& offsets_;
  std::optional<IndexArray> indices_;
};

// Checks a result's gradient, if there is one.
void check_grad(const Check& check, const char* name, const OptionalTensor& grad, Argument values,
                std::initializer_list<Extent> shape);

// Calls an operator as autocast would have it: call(widen), where widen(tensor) is that in at least float32.
template <c10::DeviceType kDevice, class Call>
auto in_float32(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard guard(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  return call([](const Tensor& tensor) { return at::autocast::cached_cast(at::kFloat, tensor, kDevice); });
}

}  // namespace myop::render
