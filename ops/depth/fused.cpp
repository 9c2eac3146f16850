#include "ops/depth/fused.h"

#include <algorithm>

namespace myop::depth {
namespace {

namespace fused = kernels::depth;

constexpr int64_t kStagedBytes = 128 << 20;
// Small, so that the weights' gradient needs little more memory than that of an ordinary convolution.
constexpr int64_t kGradientBytes = 64 << 20;
constexpr int64_t kMostSums = 16 << 20;

[[maybe_unused]] int64_t staged_channels(const Pass& pass) {
  const int64_t granule = fused::kGranuleBytes / (pass.dtype == kernels::DType::kFloat32 ? 4 : 2);
  return pass.channels.groups * kernels::ceil_div(pass.channels.inputs, granule) * granule;
}

// Calls body(part) for parts of at most `most_pixels` targets, each with a source in the kernels' form.
template <class Cuda, class Body>
void for_each_fused_part(Cuda cuda, const Pass& pass, const Tensor& source, int64_t most_pixels,
                         const Body& body) {
  const int64_t channels = staged_channels(pass);
  const int64_t pixel_bytes = channels * source.element_size();
  const int64_t images_in_reach =
      fused::kMostFusedSourceBytes / (source.size(2) * source.size(3) * pixel_bytes);
  const bool in_place = images_in_reach > 0 && channels == source.size(1) &&
                        source.is_contiguous(at::MemoryFormat::ChannelsLast) && source.stride(1) == 1;
  const Box& targets = pass.sweep.targets;
  most_pixels =
      std::min(std::max(most_pixels, fused::kFusedSparePixels + 1),
               in_place ? targets.pixels() / targets.images * std::min(images_in_reach, targets.images)
                        : pixels_within_sources(pass.sweep, kStagedBytes / pixel_bytes));
  for_each_part(pass.sweep, most_pixels, [&](const Sweep& sweep) {
    const Box box = sources_of(sweep);
    const Tensor ready = in_place ? view_of(source, box)
                                  : new_output({box.images, channels, box.rows.count, box.columns.count},
                                               source.options(), at::MemoryFormat::ChannelsLast);
    if (!in_place && has_elements(ready)) fused::stage_source(cuda, pass, box, ready.mutable_data_ptr());
    body(Pass{sweep, pass.dtype, pass.channels, image_of(ready, box), pass.target});
  });
}

}  // namespace

fused::TensorCores tensor_cores(at::Device device) {
  fused::TensorCores cores = fused::TensorCores::kNone;
  launch_cuda(kDepthconv, device, [&](auto cuda) { cores = fused::fused_tensor_cores(cuda); });
  return cores;
}

bool can_fuse(const Pass& pass) {
  return pass.dtype != kernels::DType::kFloat64 && pass.sweep.slots() <= fused::kMostFusedSlots &&
         pass.channels.groups * pass.channels.outputs <= fused::kMostFusedChannels;
}

void convolve_fused(const kernels::depth::ConvolveArgs& args, const Tensor& source) {
  launch_cuda(kDepthconv, source.device(), [&](auto cuda) {
    fused::PackedWeights packed = fused::plan_weights(cuda, args.pass);
    const Tensor workspace = new_workspace(packed.bytes, source.device());
    packed.data = workspace.mutable_data_ptr();
    fused::pack_weights(cuda, args, packed);
    for_each_fused_part(cuda, args.pass, source, args.pass.sweep.targets.pixels(), [&](const Pass& part) {
      fused::convolve_fused(cuda, {part, args.filter, args.bias}, packed);
    });
  });
}

void weight_gradient_fused(const Pass& pass, const Tensor& input, const Tensor& grad_weight) {
  launch_cuda(kDepthconv, input.device(), [&](auto cuda) {
    const int64_t bytes = fused::fused_weight_gradient_bytes_per_pixel(cuda, pass);
    Tensor copies;
    for_each_fused_part(
        cuda, pass, input, kGradientBytes / bytes - fused::kFusedSparePixels, [&](const Pass& part) {
          const bool add = copies.defined();
          if (!add) {
            const int64_t count =
                fused::fused_weight_gradient_copies(cuda, part, kMostSums / grad_weight.numel());
            copies = new_output({count, grad_weight.numel()}, input.options().dtype(at::kFloat));
          }
          const Tensor workspace =
              new_workspace((part.sweep.targets.pixels() + fused::kFusedSparePixels) * bytes, input.device());
          fused::weight_gradient_fused(cuda, {part, copies.mutable_data_ptr(), copies.size(0)}, add,
                                       workspace.mutable_data_ptr());
        });
    fused::store_weight_gradient(cuda, {pass, copies.mutable_data_ptr(), copies.size(0)},
                                 image_of(grad_weight));
  });
}

}  // namespace myop::depth
