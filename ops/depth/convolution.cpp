#include "ops/depth/convolution.h"

#include <algorithm>

#include "ops/common/partials.h"
#include "ops/common/precision.h"
#include "ops/depth/im2col.h"

namespace myop::depth {
namespace {

using kernels::ceil_div;
using kernels::conv::Axis;
using kernels::conv::Phase;
using kernels::gemm::TensorCores;

enum class Path { kDepthwise, kDirect, kTiles, kImplicitGemm, kIm2col, kCol2im };
enum class Result { kFeatures, kWeights };

// The implicit GEMM and col2im copy all the pixels that a part's windows span, between their taps too.
bool has_modest_span(const Pass& pass) {
  constexpr int64_t kMaxElements = 1 << 23;
  const auto& windows = pass.geometry.windows;
  const int64_t pixels = int64_t{windows.y.extent() + 1} * (windows.x.extent() + 1);
  return pixels <= kMaxElements / (pass.channels.groups * (pass.channels.inputs + 16));
}

bool fits_tensor_cores(const Pass& pass) {
  return pass.dtype != kernels::DType::kFloat64 && pass.geometry.taps() <= kernels::gemm::kMaxTaps &&
         pass.channels.groups * pass.channels.outputs <= kernels::gemm::kMaxChannels;
}

// docs/operators/depth.md states this rule, and the times behind it.
Path choose_path(const Pass& pass, Result result, at::Device device) {
  const Channels& channels = pass.channels;
  if (channels.inputs == 1 && channels.outputs == 1) return Path::kDepthwise;
  if (device.is_cpu()) {
    const auto [fewer, more] = std::minmax(channels.inputs, channels.outputs);
    return fewer <= 8 && more <= 16 ? Path::kDirect : Path::kTiles;
  }

  const TensorCores cores = tensor_cores(kDepthconv, device);
  const bool is_float = pass.dtype == kernels::DType::kFloat32;
  const bool implicit = cores != TensorCores::kNone && fits_tensor_cores(pass) && has_modest_span(pass) &&
                        (!is_float || convolutions_allow_tf32());

  // With so few channels on one side, the tensor cores' tiles would be mostly padding.
  const int64_t narrow_side = result == Result::kWeights ? channels.inputs : channels.outputs;
  if (channels.groups == 1 && narrow_side <= kernels::depth::kFewChannels) {
    if (result == Result::kWeights && pass.target.channel_stride == 1 && !is_float) return Path::kIm2col;
    const bool shrinks = channels.outputs * pass.geometry.taps() <= channels.inputs && has_modest_span(pass);
    if (result == Result::kFeatures && shrinks && (pass.source.channel_stride == 1 || !implicit))
      return Path::kCol2im;
  }

  if (!implicit) return Path::kIm2col;
  // cuBLAS would ignore the setting for convolutions, and so leave TF32 off.
  if (is_float) return Path::kImplicitGemm;
  if (cores == TensorCores::kWgmma && result == Result::kFeatures) return Path::kImplicitGemm;
  const int64_t max_narrow_outputs = pass.source.channel_stride == 1 ? 256 : 512;
  return channels.outputs <= max_narrow_outputs ? Path::kImplicitGemm : Path::kIm2col;
}

void run_pass(const Geometry& geometry, const Tensor& source, const Tensor& filter, const Tensor& bias,
              const Tensor& target) {
  const Pass pass = make_pass(geometry, conv::channels_of(filter), source, target);
  const kernels::depth::ConvolveArgs args{pass, conv::weights_of(filter), data_or_null(bias)};
  switch (choose_path(pass, Result::kFeatures, source.device())) {
    case Path::kDepthwise: {
      const bool across_taps =
          source.is_cuda() && geometry.taps() > kernels::depth::kMaxCachedTaps && !is_channels_last(pass);
      const Tensor weights = across_taps ? dense(filter) : channel_weights(filter);
      return launch(kDepthconv, source.device(), [&](auto backend) {
        kernels::depth::depthwise(backend,
                                  {.pass = pass, .weights = weights.const_data_ptr(), .bias = args.bias});
      });
    }
    case Path::kDirect:
      return launch_cpu([&](auto cpu) { kernels::depth::convolve_directly(cpu, args); });
    case Path::kTiles:
      return launch_cpu([&](auto cpu) { kernels::depth::convolve_tiles(cpu, args); });
    case Path::kImplicitGemm:
      return launch_cuda(kDepthconv, source.device(),
                         [&](auto cuda) { kernels::depth::convolve_implicit_gemm(cuda, args); });
    case Path::kCol2im:
      return convolve_col2im(pass, source, filter, bias);
    case Path::kIm2col:
      return convolve_im2col(pass, filter, bias, target);
  }
}

// How many partials of `elements` sums the targets are shared among. It never depends on the number of
// threads.
int64_t partials_for(const Pass& pass, int64_t elements, at::Device device) {
  const int64_t pixels = pass.geometry.targets.pixels();
  return affordable_partials(device.is_cuda() ? std::min<int64_t>(ceil_div<int64_t>(pixels, 128), 1024)
                                              : std::min<int64_t>(ceil_div<int64_t>(pixels, 1024), 64),
                             elements);
}

}  // namespace

Tensor channel_weights(const Tensor& filter) {
  return dense(filter.permute({1, 2, 3, 4, 0}));
}

void convolve(const Layer& layer, const Tensor& input, const Tensor& bias, const Tensor& out) {
  run_pass(layer.fprop, input, layer.filter, bias, out);
}

// One pass for each phase, with only its own taps, so that a stride multiplies no zeros. A large stride, as
// of a patch embedding, would take too many.
void input_gradient(const Layer& layer, const Tensor& grad, const Tensor& grad_input) {
  const Axis& y = layer.fprop.windows.y;
  const Axis& x = layer.fprop.windows.x;
  const std::vector<Phase> row_phases = phases_of(y);
  const std::vector<Phase> column_phases = phases_of(x);
  Geometry geometry = layer.fprop;
  geometry.reverse();
  constexpr size_t kMaxPhases = 9;
  const Tensor whole = layer.filter.transpose(1, 2);
  const Pass at_once = make_pass(geometry, conv::channels_of(whole), grad, grad_input);
  if (row_phases.size() * column_phases.size() > kMaxPhases && has_modest_span(at_once))
    return convolve_col2im(at_once, grad, whole, Tensor());

  if (std::ssize(row_phases) < std::min(y.stride, y.size) ||
      std::ssize(column_phases) < std::min(x.stride, x.size))
    grad_input.zero_();

  for (const Phase& rows : row_phases) {
    for (const Phase& columns : column_phases) {
      const Tensor filter = whole.slice(3, rows.first_tap, y.kernel, y.tap_step)
                                .slice(4, columns.first_tap, x.kernel, x.tap_step);
      geometry.targets.rows = rows.positions;
      geometry.targets.columns = columns.positions;
      geometry.tap_rows = static_cast<int>(filter.size(3));
      geometry.tap_columns = static_cast<int>(filter.size(4));
      run_pass(geometry, grad, filter, Tensor(), grad_input);
    }
  }
}

void weight_gradient(const Layer& layer, const Tensor& input, const Tensor& grad, const Tensor& grad_weight) {
  const at::Device device = input.device();
  const Pass pass = make_pass(layer.fprop, conv::channels_of(layer.filter), input, grad);
  const int64_t elements = grad_weight.numel();
  const auto options = input.options().dtype(accumulator_type(input));
  const Path path = choose_path(pass, Result::kWeights, device);
  if (path == Path::kImplicitGemm) {
    const auto gradient = conv::weights_of(grad_weight.unflatten(0, {pass.channels.groups, -1}));
    return launch_cuda(kDepthconv, device, [&](auto cuda) {
      kernels::depth::weight_gradient_implicit_gemm(cuda, pass, gradient);
    });
  }

  Tensor partials;
  if (path == Path::kIm2col) {
    partials = weight_gradient_im2col(pass, grad).reshape({1, -1});
  } else {
    partials = new_output({partials_for(pass, elements, device), elements}, options).zero_();
    const kernels::depth::WeightGradientArgs args{pass, partials.mutable_data_ptr(), partials.size(0)};
    if (path == Path::kDirect) {
      launch_cpu([&](auto cpu) { kernels::depth::direct_weight_gradient(cpu, args); });
    } else if (path == Path::kTiles) {
      launch_cpu([&](auto cpu) { kernels::depth::weight_gradient_of_tiles(cpu, args); });
    } else {
      launch(kDepthconv, device,
             [&](auto backend) { kernels::depth::depthwise_weight_gradient(backend, args); });
    }
  }

  Tensor sums = partials;
  if (partials.size(0) > 1) {
    sums = new_output({elements}, options);
    sum_partials(partials, sums);
  }
  const Tensor by_tap = grad_weight.permute({0, 2, 3, 1});
  by_tap.copy_(sums.reshape(by_tap.sizes()));
}

}  // namespace myop::depth
