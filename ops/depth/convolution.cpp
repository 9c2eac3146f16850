#include "ops/depth/convolution.h"

#include <ATen/ops/sum.h>

#include <algorithm>

#include "ops/common/copies.h"
#include "ops/depth/columns.h"
#include "ops/depth/fused.h"

namespace myop::depth {
namespace {

using kernels::ceil_div;
using kernels::depth::Axis;
using kernels::depth::Range;
using kernels::depth::TensorCores;

enum class Path { kChannels, kTiles, kFused, kColumns, kTerms };
enum class Result { kFeatures, kWeights };

// The fused path and that by terms copy all the pixels that a part's windows span, between their taps too.
bool has_modest_span(const Pass& pass) {
  constexpr int64_t kMostElements = 1 << 23;
  const Windows& windows = pass.sweep.windows;
  const int64_t pixels = int64_t{windows.y.extent() + 1} * (windows.x.extent() + 1);
  return pixels <= kMostElements / (pass.channels.groups * (pass.channels.inputs + 16));
}

// docs/depth.md states this rule, and the times behind it.
Path choose_path(const Pass& pass, Result result, at::Device device) {
  const Channels& channels = pass.channels;
  if (channels.inputs == 1 && channels.outputs == 1) return Path::kChannels;
  if (device.is_cpu()) return Path::kTiles;

  const TensorCores cores = tensor_cores(device);
  const bool is_float = pass.dtype == kernels::DType::kFloat32;
  const bool fusable =
      cores != TensorCores::kNone && can_fuse(pass) && has_modest_span(pass) && (!is_float || allows_tf32());

  // With so few channels on one side, the tensor cores' tiles would be mostly padding.
  const int64_t narrow_side = result == Result::kWeights ? channels.inputs : channels.outputs;
  if (channels.groups == 1 && narrow_side <= kernels::depth::kFewChannels) {
    if (result == Result::kWeights && pass.target.channel_stride == 1 && !is_float) return Path::kColumns;
    const bool shrinks = channels.outputs * pass.sweep.slots() <= channels.inputs && has_modest_span(pass);
    if (result == Result::kFeatures && shrinks && (pass.source.channel_stride == 1 || !fusable))
      return Path::kTerms;
  }

  if (!fusable) return Path::kColumns;
  // cuBLAS would ignore the setting for convolutions, and so leave TF32 off.
  if (is_float) return Path::kFused;
  if (cores == TensorCores::kWarpgroups && result == Result::kFeatures) return Path::kFused;
  const int64_t most_narrow_outputs = pass.source.channel_stride == 1 ? 256 : 512;
  return channels.outputs <= most_narrow_outputs ? Path::kFused : Path::kColumns;
}

Channels channels_of(const Tensor& filter) {
  return {.groups = filter.size(0), .inputs = filter.size(2), .outputs = filter.size(1)};
}

// Runs body(backend) for a kernel that only the CPU has.
template <class Body>
void launch_cpu(const Body& body) {
  launch(kDepthconv, at::kCPU, [&]<class Backend>(Backend backend) {
    if constexpr (!std::is_same_v<Backend, kernels::Cuda>) body(backend);
  });
}

void run_sweep(const Sweep& sweep, const Tensor& source, const Tensor& filter, const Tensor& bias,
               const Tensor& target) {
  const Pass pass = make_pass(sweep, channels_of(filter), source, target);
  const kernels::depth::ConvolveArgs args{pass,
                                          {filter.const_data_ptr(), filter.stride(0), filter.stride(1),
                                           filter.stride(2), filter.stride(3), filter.stride(4)},
                                          data_or_null(bias)};
  switch (choose_path(pass, Result::kFeatures, source.device())) {
    case Path::kChannels: {
      const Tensor weights = channel_weights(filter);
      return launch(kDepthconv, source.device(), [&](auto backend) {
        kernels::depth::convolve_channels(
            backend, {.pass = pass, .weights = weights.const_data_ptr(), .bias = args.bias});
      });
    }
    case Path::kTiles:
      return launch_cpu([&](auto cpu) { kernels::depth::convolve_tiles(cpu, args); });
    case Path::kFused:
      return convolve_fused(args, source);
    case Path::kTerms:
      return convolve_terms(pass, source, filter, bias);
    case Path::kColumns:
      return convolve_columns(pass, filter, bias, target);
  }
}

// The input positions with the same remainder by the stride lie under the same taps.
struct Phase {
  Range positions;
  int first_tap;
};

// Those that lie under any tap.
std::vector<Phase> phases_of(const Axis& axis) {
  std::vector<Phase> phases;
  for (int tap = 0; tap < std::min(axis.kernel, axis.tap_step); ++tap) {
    const int first = ((tap * axis.dilation - axis.padding) % axis.stride + axis.stride) % axis.stride;
    if (first < axis.size)
      phases.push_back({{first, ceil_div(axis.size - first, axis.stride), axis.stride}, tap});
  }
  return phases;
}

// How many copies of `elements` sums the targets are shared among. It never depends on the number of threads.
int64_t copies_for(const Pass& pass, int64_t elements, at::Device device) {
  const int64_t pixels = pass.sweep.targets.pixels();
  return affordable_copies(device.is_cuda() ? std::min<int64_t>(ceil_div<int64_t>(pixels, 128), 1024)
                                            : std::min<int64_t>(ceil_div<int64_t>(pixels, 1024), 64),
                           elements);
}

}  // namespace

Tensor channel_weights(const Tensor& filter) {
  return dense(filter.permute({1, 2, 3, 4, 0}));
}

void convolve(const Layer& layer, const Tensor& input, const Tensor& bias, const Tensor& out) {
  run_sweep(forward_sweep(layer.windows, input.size(0)), input, layer.filter, bias, out);
}

// One sweep for each phase, with only its own taps, so that a stride wastes no product.
void input_gradient(const Layer& layer, const Tensor& grad, const Tensor& grad_input) {
  const Axis& y = layer.windows.y;
  const Axis& x = layer.windows.x;
  const std::vector<Phase> row_phases = phases_of(y);
  const std::vector<Phase> column_phases = phases_of(x);
  if (std::ssize(row_phases) < std::min(y.stride, y.size) ||
      std::ssize(column_phases) < std::min(x.stride, x.size))
    grad_input.zero_();

  Sweep sweep = backward_sweep(layer.windows, grad.size(0));
  for (const Phase& rows : row_phases) {
    for (const Phase& columns : column_phases) {
      const Tensor filter = layer.filter.transpose(1, 2)
                                .slice(3, rows.first_tap, y.kernel, y.tap_step)
                                .slice(4, columns.first_tap, x.kernel, x.tap_step);
      sweep.targets.rows = rows.positions;
      sweep.targets.columns = columns.positions;
      sweep.slot_rows = static_cast<int>(filter.size(3));
      sweep.slot_columns = static_cast<int>(filter.size(4));
      run_sweep(sweep, grad, filter, Tensor(), grad_input);
    }
  }
}

void weight_gradient(const Layer& layer, const Tensor& input, const Tensor& grad, const Tensor& grad_weight) {
  const at::Device device = input.device();
  const Pass pass =
      make_pass(forward_sweep(layer.windows, input.size(0)), channels_of(layer.filter), input, grad);
  const int64_t elements = grad_weight.numel();
  const auto options = input.options().dtype(accumulator_type(input));
  const Path path = choose_path(pass, Result::kWeights, device);
  if (path == Path::kFused) return weight_gradient_fused(pass, input, grad_weight);

  Tensor copies;
  if (path == Path::kColumns) {
    copies = weight_gradient_of_columns(pass, grad).reshape({1, -1});
  } else {
    copies = new_output({copies_for(pass, elements, device), elements}, options).zero_();
    const kernels::depth::WeightGradientArgs args{pass, copies.mutable_data_ptr(), copies.size(0)};
    if (path == Path::kTiles) {
      launch_cpu([&](auto cpu) { kernels::depth::weight_gradient_of_tiles(cpu, args); });
    } else {
      launch(kDepthconv, device,
             [&](auto backend) { kernels::depth::weight_gradient_of_channels(backend, args); });
    }
  }

  Tensor sums = copies;
  if (copies.size(0) > 1) {
    sums = new_output({elements}, options);
    sum_copies(copies, sums);
  }
  const Tensor by_slot = grad_weight.permute({0, 2, 3, 1});
  by_slot.copy_(sums.reshape(by_slot.sizes()));
}

void bias_gradient(const Layer& layer, const Tensor& grad, Tensor grad_bias) {
  if (grad.is_cuda()) {
    at::sum_out(grad_bias, grad, {0, 2, 3});
    return;
  }
  // On the CPU, at::sum's order of additions follows the threads.
  const Pass pass =
      make_pass(forward_sweep(layer.windows, grad.size(0)), channels_of(layer.filter), grad, grad);
  const Tensor copies = new_copies(copies_for(pass, grad_bias.numel(), grad.device()), grad_bias);
  launch_cpu([&](auto cpu) {
    kernels::depth::sum_channels(cpu, {pass, copies.mutable_data_ptr(), copies.size(0)});
  });
  sum_copies(copies, grad_bias);
}

}  // namespace myop::depth
