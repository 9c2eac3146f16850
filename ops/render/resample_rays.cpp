#include "kernels/render/resample.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::render::resampling {
namespace {

using ResampleRays =
    Operator<"myop::resample_rays",
             std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, int64_t, const OptionalTensor&)>;

std::tuple<Tensor, Tensor> host(const Tensor& edges, const Tensor& cdf, int64_t count,
                                const OptionalTensor& jitter) {
  const Check check{ResampleRays::kName};
  const Argument first{"edges", edges};
  check.floating_beside(first, first, {"R", "K + 1"});
  TORCH_SYM_CHECK(edges.sym_size(1).sym_ge(2), check.op, ": edges must have at least two for each ray, got ",
                  edges.sym_sizes());
  check.countable(first, 1, "for each ray");
  const c10::SymInt rays = edges.sym_size(0);
  check.floating_beside({"cdf", cdf}, first, {{"R", rays}, {"K + 1", edges.sym_size(1)}});
  if (jitter.has_value()) check.floating_beside({"jitter", *jitter}, first, {{"R", rays}});
  TORCH_CHECK(count >= 1 && count <= 1 << 30, check.op, ": count must be from 1 to 2^30, got ", count);

  const auto options = edges.options().dtype(working_type(edges, cdf, jitter));
  const Tensor new_edges = new_output({rays, count + 1}, options);
  const Tensor samples = new_output({rays, count}, options);
  if (!has_elements(samples)) return {new_edges, samples};
  dispatch_real(samples.scalar_type(), [&]<class Real>() {
    Pointers pointers;
    const kernels::render::ResampleArgs<Real> args{.rays = edges.size(0),
                                                   .bins = static_cast<int>(edges.size(1) - 1),
                                                   .count = static_cast<int>(count),
                                                   .edges = pointers.as<Real>(edges),
                                                   .cdf = pointers.as<Real>(cdf),
                                                   .jitter = pointers.as<Real>(jitter),
                                                   .new_edges = data_as<Real>(new_edges),
                                                   .samples = data_as<Real>(samples)};
    launch(check.op, edges.device(), [&](auto backend) { kernels::render::resample(backend, args); });
  });
  return {new_edges, samples};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  ResampleRays::define_detached<host>(
      library,
      "(Tensor edges, Tensor cdf, int count, Tensor? jitter=None) -> (Tensor edges, Tensor samples)");
}

}  // namespace myop::render::resampling

namespace myop {

std::tuple<Tensor, Tensor> resample_rays(const Tensor& edges, const Tensor& cdf, int64_t count,
                                         const OptionalTensor& jitter) {
  return render::resampling::ResampleRays::call(edges, cdf, count, jitter);
}

}  // namespace myop
