// Device assertions that release builds keep.
#pragma once

#pragma push_macro("NDEBUG")
#undef NDEBUG
#include <cassert>
#include <cstdio>
#pragma pop_macro("NDEBUG")

namespace myop::kernels {

// Prints the message, which must name the operator, and stops the device as ATen's indexing does.
__device__ __forceinline__ void fail(const char* message) {
#ifdef _WIN32
  printf("%s\n", message);
  assert(false);
#else
  __assert_fail(message, "myop", 0, "");
#endif
}

}  // namespace myop::kernels
