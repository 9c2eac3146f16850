// A kernel's scratch memory, from torch's allocator.
#pragma once

#include <vector>

#include "kernels/common/workspace.h"
#include "ops/common/launch.h"

namespace myop {

class TensorWorkspace final : public kernels::Workspace {
 public:
  explicit TensorWorkspace(at::Device device) : device_(device) {}

 private:
  void* allocate(int64_t bytes) override {
    return held_.emplace_back(new_workspace(bytes, device_)).mutable_data_ptr();
  }

  at::Device device_;
  std::vector<at::Tensor> held_;
};

}  // namespace myop
