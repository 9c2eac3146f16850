// Device assertions that release builds keep.
#pragma once

#pragma push_macro("NDEBUG")
#undef NDEBUG
#include <cassert>
#include <cstdio>
#pragma pop_macro("NDEBUG")

#include <array>
#include <cstring>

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

// Text from the host, which the device cannot read in place. Kernels take it as a __grid_constant__.
struct Message {
  std::array<char, 160> text{};

  explicit Message(const char* from) { std::strncpy(text.data(), from, text.size() - 1); }
};

__device__ __noinline__ inline void fail(const Message& message) {
  static decltype(Message::text) in_global_memory;  // where the host prints it from
#pragma unroll 1                                    // or the caller would pay for the registers
  for (size_t i = 0; i < message.text.size(); ++i) in_global_memory[i] = message.text[i];
  __threadfence_system();
  fail(in_global_memory.data());
}

}  // namespace myop::kernels
