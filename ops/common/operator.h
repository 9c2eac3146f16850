// A typed handle on one operator: calls it, and registers it under every dispatcher key.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ops/common/autocast.h"

namespace myop {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The base of an operator's autograd function. Its forward and backward may only call operators, which lets
// compiled autograd trace them.
template <class Derived>
struct Gradient : torch::autograd::Function<Derived> {
  static constexpr bool is_traceable = true;
};

// An absent argument is an undefined tensor inside the library, and an empty optional in a call.
inline Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(Tensor());
}

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// Stands in for values of which only the shape is needed, so that they can be freed, or changed in place.
inline Tensor shape_of(const Tensor& values) {
  return values.new_empty({}).expand_symint(values.sym_sizes());
}

// Which of an operator's leading tensor arguments need a gradient: bit i stands for inputs[i].
inline int64_t wanted_gradients(const AutogradContext* context, at::TensorList inputs) {
  int64_t wanted = 0;
  size_t edge = 0;  // autograd counts only the tensors that are present
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined() && context->needs_input_grad(edge++)) wanted |= int64_t{1} << i;
  }
  return wanted;
}

inline bool is_wanted(int64_t wanted, int argument) {
  return (wanted >> argument & 1) != 0;
}

// Drops the placeholders that a backward operator returns for the others.
inline variable_list only_wanted(variable_list grads, int64_t wanted) {
  for (int i = 0; i < std::ssize(grads); ++i) {
    if (!is_wanted(wanted, i)) grads[i] = Tensor();
  }
  return grads;
}

// Whether `test` holds for any tensor among an operator's arguments.
template <class Test, class... Args>
bool any_tensor(const Test& test, const Args&... args) {
  const auto holds = [&]<class Arg>(const Arg& arg) {
    if constexpr (std::is_same_v<Arg, Tensor>) {
      return arg.defined() && test(arg);
    } else if constexpr (std::is_same_v<Arg, OptionalTensor>) {
      return arg.has_value() && arg->defined() && test(*arg);
    } else if constexpr (std::is_same_v<Arg, at::TensorList>) {
      return std::any_of(arg.begin(), arg.end(),
                         [&](const Tensor& one) { return one.defined() && test(one); });
    } else {
      return false;
    }
  };
  return (holds(args) || ...);
}

// Raises inside a transform of torch.func, as a C++ autograd function would, but with the operator's name.
inline void refuse_torch_func(const char* op) {
  const auto& transforms = at::functorch::functorchTLSAccessor();
  try {
    if (transforms) transforms->checkSupportsCppAutogradFunction();
  } catch (const c10::Error&) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, op,
                                " has no derivative under torch.func. Use torch.autograd instead.");
  }
}

// What the sizes of the results follow from. Only Python can register a Meta kernel for the second kind.
enum class Sizes { kFromArguments, kFromData };

template <size_t kSize>
struct OperatorName {
  std::array<char, kSize> text{};

  // NOLINTNEXTLINE(*-explicit-*, *-avoid-c-arrays): this is how a string literal becomes a template argument
  constexpr OperatorName(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text.data()); }
};

template <OperatorName kQualifiedName, class Signature>
struct Operator;

template <OperatorName kQualifiedName, class Result, class... Args>
struct Operator<kQualifiedName, Result(Args...)> {
  static constexpr const char* kName = kQualifiedName.text.data();

  static Result call(Args... args) {
    static const auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(kName, "").template typed<Result(Args...)>();
    return handle.call(args...);
  }

  // For an autograd function's forward. Tracers sit below autograd, so they see this operator.
  static Result call_below_autograd(Args... args) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return call(args...);
  }

  // kHost checks, allocates and launches, for CPU, CUDA and Meta alike. Function is its Gradient.
  // kDecomposition, if any, computes the same from ATen operators, for torch.func and forward-mode
  // differentiation, which cannot see through a C++ autograd function.
  template <auto kHost, class Function, auto kDecomposition = nullptr>
  static void define(torch::Library& library, const char* arguments_and_results) {
    define_host<kHost>(library, arguments_and_results, Sizes::kFromArguments);
    constexpr auto kAutograd = &differentiate<Function, kDecomposition>;
    library.impl(kName, torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(kAutograd)));
    if constexpr (!std::is_null_pointer_v<decltype(kDecomposition)>) {
      library.impl(
          kName, torch::dispatch(c10::DispatchKey::FuncTorchDynamicLayerFrontMode, TORCH_FN(kDecomposition)));
    }
  }

  // kBody only calls other operators. It is traced through where a gradient is needed, and otherwise stays
  // whole.
  template <auto kBody>
  static void define_composite(torch::Library& library, const char* arguments_and_results) {
    define_host<kBody>(library, arguments_and_results, Sizes::kFromArguments);
    constexpr auto kAutograd = &differentiate<Composite<kBody>, nullptr>;
    library.impl(kName, torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(kAutograd)));
  }

  // For integer results, and for a backward that has no derivative of its own: asking for one raises.
  template <auto kHost>
  static void define_without_gradient(torch::Library& library, const char* arguments_and_results,
                                      Sizes sizes = Sizes::kFromArguments) {
    define_host<kHost>(library, arguments_and_results, sizes);
    library.impl(kName, torch::dispatch(c10::DispatchKey::Autograd,
                                        torch::autograd::autogradNotImplementedFallback()));
  }

  // For floating results through which no gradient flows: they never require one.
  template <auto kHost>
  static void define_detached(torch::Library& library, const char* arguments_and_results,
                              Sizes sizes = Sizes::kFromArguments) {
    define_host<kHost>(library, arguments_and_results, sizes);
    library.impl(kName, torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(call_below_autograd)));
  }

  // One policy for each of the leading arguments. The others keep their type.
  template <Cast... kCasts>
  static void define_autocast(torch::Library& library) {
    constexpr auto kOnCpu = &autocast<at::kCPU, kCasts...>;
    constexpr auto kOnCuda = &autocast<at::kCUDA, kCasts...>;
    library.impl(kName, torch::dispatch(c10::DispatchKey::AutocastCPU, TORCH_FN(kOnCpu)));
    library.impl(kName, torch::dispatch(c10::DispatchKey::AutocastCUDA, TORCH_FN(kOnCuda)));
  }

 private:
  template <auto kBody>
  struct Composite {
    static Result apply(Args... args) { return kBody(args...); }
  };

  template <c10::DeviceType kDevice, Cast... kCasts>
  static Result autocast(Args... args) {
    static constexpr std::array<Cast, sizeof...(Args)> kPolicies{kCasts...};
    const c10::impl::ExcludeDispatchKeyGuard guard(kDevice == at::kCPU ? c10::DispatchKey::AutocastCPU
                                                                       : c10::DispatchKey::AutocastCUDA);
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return call(autocast_argument<kPolicies[kIndex]>(args, kDevice)...);
    }
    (std::index_sequence_for<Args...>());
  }

  template <auto kHost>
  static void define_host(torch::Library& library, const char* arguments_and_results, Sizes sizes) {
    std::vector tags{at::Tag::pt2_compliant_tag};
    if (sizes == Sizes::kFromData)
      tags.insert(tags.end(), {at::Tag::dynamic_output_shape, at::Tag::cudagraph_unsafe});
    library.def(c10::str(kName, arguments_and_results).c_str(), std::as_const(tags));
    library.impl(kName, torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(kHost)));
    library.impl(kName, torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(kHost)));
    if (sizes == Sizes::kFromArguments)
      library.impl(kName, torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(kHost)));
  }

  static Tensor as_result(Tensor result) { return result; }

  // An autograd function returns a list, where the operator returns a tuple.
  static Result as_result(const variable_list& list) {
    Result results;
    auto next = list.begin();
    std::apply([&](auto&... result) { ((result = *next++), ...); }, results);
    return results;
  }

  template <class Function, auto kDecomposition>
  static Result differentiate(Args... args) {
    if (any_tensor([](const Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }, args...)) {
      if constexpr (std::is_null_pointer_v<decltype(kDecomposition)>) {
        TORCH_CHECK_NOT_IMPLEMENTED(false, kName, " has no forward-mode derivative");
      } else {
        return kDecomposition(args...);
      }
    }
    // Function::apply builds a graph node even if nothing needs one, which would double a small call's time.
    if (at::GradMode::is_enabled() &&
        any_tensor([](const Tensor& tensor) { return tensor.requires_grad(); }, args...)) {
      if constexpr (std::is_base_of_v<Gradient<Function>, Function>) refuse_torch_func(kName);
      return as_result(Function::apply(args...));
    }
    return call_below_autograd(args...);
  }
};

}  // namespace myop
