// Scratch memory for kernels that alone know how much they need.
#pragma once

#include <cstdint>

namespace myop::kernels {

class Workspace {
 public:
  virtual ~Workspace() = default;

  // Uninitialised, on the kernel's device, and valid for all that is launched while the workspace lives.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  virtual void* allocate(int64_t bytes) = 0;
};

}  // namespace myop::kernels
