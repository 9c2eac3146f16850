// The one source of a kernel's scratch memory. Every backend tag carries it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace myop::kernels {

class Workspace {
 public:
  virtual ~Workspace() = default;

  // Uninitialised, aligned for any load, on the kernel's device, and valid for all that is launched while the
  // workspace lives.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

  // Returns what is taken during its life, so that a loop over the parts of a job needs memory for only one.
  class Scope {
   public:
    explicit Scope(Workspace& workspace) : workspace_(workspace), blocks_(workspace.blocks()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { workspace_.keep_first(blocks_); }

   private:
    Workspace& workspace_;
    size_t blocks_;
  };

 private:
  virtual void* allocate(int64_t bytes) = 0;
  virtual size_t blocks() const = 0;
  virtual void keep_first(size_t blocks) = 0;
};

}  // namespace myop::kernels
