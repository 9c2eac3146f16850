#pragma once

#include <cstdint>

#include "kernels/common/dtype.h"

namespace myop::kernels::pointwise {

// out = gate <= 0 ? 0 : values. With the input as both it is the rectifier; with the rectifier's result as
// the gate it is its derivative.
struct ReluArgs {
  DType dtype;
  int64_t count;
  const void* gate;    // [count]
  const void* values;  // [count]
  void* out;           // [count]
};

template <class Backend>
void relu(Backend backend, const ReluArgs& args);

}  // namespace myop::kernels::pointwise
