#include "ops/attention/flash.h"

#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>

#include "ops/common/precision.h"

namespace myop::attention {
namespace {

constexpr int64_t kFlashAlignment = 8;  // elements

// From [N, H, D] to [windows, H, window, D]. A view of a packed qkv stays one.
Tensor by_window(const Tensor& rows, int64_t window) {
  const auto suits = [](int64_t stride) { return stride > 0 && stride % kFlashAlignment == 0; };
  const bool aligned =
      rows.stride(2) == 1 && suits(rows.stride(0)) && suits(rows.stride(1)) &&
      reinterpret_cast<uintptr_t>(rows.const_data_ptr()) % (kFlashAlignment * rows.itemsize()) == 0;
  return (aligned ? rows : dense(rows)).unflatten(0, {-1, window}).transpose(1, 2);
}

Tensor by_point(const Tensor& windows) {
  return windows.transpose(1, 2).contiguous().flatten(0, 1);
}

std::array<Tensor, 3> qkv_by_window(const WindowInputs& inputs, int64_t window) {
  const auto rows = [&](int index) { return by_window(inputs.tensors[index], window); };
  return {rows(kQ), rows(kK), rows(kV)};
}

// Where SDPA would. cuDNN builds a plan for each new shape, which a length that is not round would seldom
// use again.
bool takes_cudnn(const Tensor& q, const Tensor& k, const Tensor& v) {
  constexpr int64_t kRoundLength = 128;
  return kernels::kHasCudnnAttention && q.size(2) % kRoundLength == 0 &&
         at::_fused_sdp_choice(q, k, v) == static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

}  // namespace

int64_t flash_window(const WindowInputs& inputs) {
  constexpr int64_t kMinWindow = 256;
  constexpr int64_t kMaxChannels = 128;
  constexpr int64_t kMaxGridSide = 65535;
  const auto& tensors = inputs.tensors;
  const Tensor& q = tensors[kQ];
  if (!q.is_cuda() || q.itemsize() != 2 || inputs.scale.value_or(1) < 1e-30) return 0;
  for (const int absent : {kOrder, kTableQ, kTableK, kTableV}) {
    if (tensors[absent].defined()) return 0;
  }
  const int64_t windows = tensors[kOffsets].size(0) - 1;
  const bool suits = windows > 0 && q.size(0) % windows == 0 && q.size(0) / windows >= kMinWindow &&
                     q.size(2) % kFlashAlignment == 0 && q.size(2) <= kMaxChannels && q.numel() > 0 &&
                     q.numel() < INT32_MAX && std::max(windows, q.size(1)) <= kMaxGridSide &&
                     at::globalContext().userEnabledFlashSDP() &&
                     tensor_cores(kWindowAttention, q.device()) != kernels::gemm::TensorCores::kNone;
  return suits ? q.size(0) / windows : 0;
}

std::tuple<Tensor, Tensor> flash_attend(const WindowInputs& inputs, int64_t window) {
  const auto [q, k, v] = qkv_by_window(inputs, window);
  const auto out_and_lse = [](const auto& results) {
    return std::tuple(by_point(std::get<0>(results)),
                      std::get<1>(results).transpose(0, 1).contiguous().flatten(1));
  };
  if (takes_cudnn(q, k, v)) {
    return out_and_lse(at::_scaled_dot_product_cudnn_attention(
        q, k, v, /*attn_bias=*/{}, /*compute_log_sumexp=*/true,
        /*dropout_p=*/0., /*is_causal=*/false, /*return_debug_mask=*/false, inputs.scale));
  }
  return out_and_lse(at::_scaled_dot_product_flash_attention(q, k, v, /*dropout_p=*/0., /*is_causal=*/false,
                                                             /*return_debug_mask=*/false, inputs.scale));
}

std::array<Tensor, 3> flash_backward(const Tensor& grad, const Tensor& out, const Tensor& lse,
                                     const WindowInputs& inputs, int64_t window) {
  const auto [q, k, v] = qkv_by_window(inputs, window);
  // cuDNN wants these two laid out alike.
  const Tensor grads = by_window(dense(grad), window);
  const Tensor outs = by_window(dense(out), window);
  const Tensor lses = lse.unflatten(1, {-1, window}).transpose(0, 1).contiguous();
  const Tensor no_dropout = lse.new_empty({2}, at::kLong);
  // No dropout. torch keys cuDNN's plans on these bits, but not on the gradient's strides, which in a plan of
  // the user's own SDPA may be others.
  constexpr double kOwnPlan = -0.;
  const auto [to_q, to_k, to_v] =
      takes_cudnn(q, k, v)
          ? at::_scaled_dot_product_cudnn_attention_backward(
                grads, q, k, v, outs, lses.view({-1, q.size(1), window, 1}), no_dropout[0], no_dropout[1],
                /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, window, window, kOwnPlan,
                /*is_causal=*/false, inputs.scale)
          : at::_scaled_dot_product_flash_attention_backward(
                grads, q, k, v, outs, lses, /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, window, window,
                /*dropout_p=*/0., /*is_causal=*/false, no_dropout, no_dropout[0], inputs.scale);
  return {by_point(to_q), by_point(to_k), by_point(to_v)};
}

}  // namespace myop::attention
