// What autocast does to an operator's arguments. Operator::define_autocast registers it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/functional.h>

#include <optional>
#include <vector>

namespace myop {

// As in torch, float64 and tensors on other devices are never cast.
enum class Cast {
  kKeep,
  kLower,           // to autocast's type, like the features of conv2d
  kFloat32,         // to at least that
  kLowerOrFloat32,  // autocast's type stays, and any other is widened so as to lose nothing
};

at::Tensor autocast_tensor(Cast policy, const at::Tensor& tensor, c10::DeviceType device);

inline std::optional<at::Tensor> autocast_tensor(Cast policy, const std::optional<at::Tensor>& tensor,
                                                 c10::DeviceType device) {
  return tensor.has_value() ? std::optional(autocast_tensor(policy, *tensor, device)) : std::nullopt;
}

inline std::vector<at::Tensor> autocast_tensor(Cast policy, at::TensorList tensors, c10::DeviceType device) {
  return c10::fmap(tensors,
                   [&](const at::Tensor& tensor) { return autocast_tensor(policy, tensor, device); });
}

template <Cast kPolicy, class Argument>
decltype(auto) autocast_argument(const Argument& argument, [[maybe_unused]] c10::DeviceType device) {
  if constexpr (kPolicy == Cast::kKeep) {
    return argument;
  } else {
    return autocast_tensor(kPolicy, argument, device);
  }
}

}  // namespace myop
