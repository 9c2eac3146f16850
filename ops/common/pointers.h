// From tensors to the pointers in a kernel's arguments.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/common/indices.h"
#include "ops/common/launch.h"
#include "ops/common/operator.h"

namespace myop {

// Keeps alive the copies that a kernel's form may take. An absent or empty tensor gives null.
class Pointers {
 public:
  // As it is.
  const void* hold(Tensor tensor) {
    if (!tensor.defined()) return nullptr;
    held_.push_back(std::move(tensor));
    return data_or_null(held_.back());
  }

  const void* contiguous(const Tensor& tensor) {
    return tensor.defined() ? hold(tensor.contiguous()) : nullptr;
  }

  // Also aligned.
  const void* dense(const Tensor& tensor) { return hold(myop::dense(tensor)); }

  const void* dense(const Tensor& tensor, at::ScalarType type) {
    return dense(tensor.defined() && tensor.scalar_type() != type ? tensor.to(type) : tensor);
  }

  template <class T>
  const T* as(const OptionalTensor& tensor) {
    return static_cast<const T*>(tensor.has_value() ? dense(*tensor, c10::CppTypeToScalarType<T>::value)
                                                    : nullptr);
  }

  kernels::Indices indices(const Tensor& tensor) {
    return {.data = contiguous(tensor), .wide = tensor.defined() && tensor.scalar_type() == at::kLong};
  }

 private:
  c10::SmallVector<Tensor, 12> held_;
};

// For kernels that take all their floating arrays in one type: float64 if any of the tensors is, and
// otherwise float32.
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

// Calls `body`, a lambda of the form []<class Real>() {...}, with that type.
template <class Body>
void dispatch_real(at::ScalarType type, const Body& body) {
  type == at::kDouble ? body.template operator()<double>() : body.template operator()<float>();
}

// A gradient in the type of its argument, or if none is wanted the placeholder of new_gradient.
inline Tensor finished_gradient(const Tensor& gradient, bool wanted, const Tensor& argument) {
  return wanted ? gradient.to(argument.scalar_type()) : new_gradient(argument, /*wanted=*/false, argument);
}

}  // namespace myop
