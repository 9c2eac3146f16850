// For kernels that compute in float or double, and take all their floating arrays in that type.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "ops/common/launch.h"
#include "ops/common/operator.h"

namespace myop {

// float64 if any of the tensors is, and otherwise float32.
template <class... Tensors>
at::ScalarType working_type(const Tensors&... tensors) {
  const auto is_double = [](const Tensor& tensor) { return tensor.scalar_type() == at::kDouble; };
  return any_tensor(is_double, tensors...) ? at::kDouble : at::kFloat;
}

// The nearest finite number of the type.
template <class Real>
Real saturated(double value) {
  return static_cast<Real>(
      std::clamp<double>(value, -std::numeric_limits<Real>::max(), std::numeric_limits<Real>::max()));
}

// Hands a kernel its arrays, and keeps alive the copies that this may take.
template <class A>
class Reals {
 public:
  // Null for a tensor that is absent or empty.
  const A* read(const OptionalTensor& tensor) {
    if (!tensor.has_value() || !tensor->defined()) return nullptr;
    return write(held_.emplace_back(dense(tensor->to(c10::CppTypeToScalarType<A>::value))));
  }
  static A* write(const Tensor& tensor) { return static_cast<A*>(data_or_null(tensor)); }

 private:
  std::vector<Tensor> held_;
};

// Calls body(Reals<A>&).
template <class Body>
void with_reals(at::ScalarType type, const Body& body) {
  if (type == at::kDouble) {
    Reals<double> reals;
    body(reals);
  } else {
    Reals<float> reals;
    body(reals);
  }
}

// A gradient in the type of its argument, or if none is wanted the placeholder of new_gradient.
inline Tensor finished_gradient(const Tensor& gradient, bool wanted, const Tensor& argument) {
  return wanted ? gradient.to(argument.scalar_type()) : new_gradient(argument, /*wanted=*/false, argument);
}

}  // namespace myop
