// Device assertions that release builds keep.
#pragma once

#pragma push_macro("NDEBUG")
#undef NDEBUG
#include <cassert>
#pragma pop_macro("NDEBUG")

namespace myop::kernels {

// Prints the message, which must name the operator, and stops the device as ATen's indexing does.
__device__ __forceinline__ void fail(const char* message) {
  __assert_fail(message, "myop", 0, "");
}

}  // namespace myop::kernels
