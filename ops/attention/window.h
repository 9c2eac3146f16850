// The host functions of window attention: they check, allocate and launch.
#pragma once

#include <array>
#include <optional>
#include <tuple>

#include "ops/common/operator.h"

namespace myop::attention {

constexpr const char* kWindowAttention = "myop::window_attention";

// The tensor arguments in the schema's order, undefined where absent.
enum WindowArgument {
  kQ,
  kK,
  kV,
  kOffsets,
  kOrder,
  kBins,
  kTableQ,
  kTableK,
  kTableV,
  kRadius,
  kWindowTensors
};

struct WindowInputs {
  std::array<Tensor, kWindowTensors> tensors;
  double radial_step;
  std::optional<double> scale;
};

// The result, and the softmaxes' logsumexp, which the backward needs.
std::tuple<Tensor, Tensor> attend(const WindowInputs& inputs);

// To q, k, v and the three tables. Those that are not `wanted`, by WindowArgument, have no elements.
using WindowGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
WindowGradients attend_backward(const Tensor& grad, const Tensor& out, const Tensor& lse,
                                const WindowInputs& inputs, int64_t wanted);

}  // namespace myop::attention
