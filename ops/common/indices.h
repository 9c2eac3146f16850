// Index tensors on their way to a kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/common/indices.h"
#include "ops/common/check.h"

namespace myop {

// Keeps a contiguous int32 or int64 tensor alive, and checks its values. A bad one raises on the CPU, and
// trips a device assertion on CUDA. An undefined tensor stands for none, and passes every check.
class IndexArray {
 public:
  IndexArray(const char* op, Argument argument);

  const IndexArray& check_range(int64_t limit, int64_t least = 0) const;  // within [least, limit)
  const IndexArray& check_offsets(int64_t total) const;  // rising from 0 to the total, and never falling

  const at::Tensor& tensor() const { return tensor_; }
  kernels::Indices view() const;

 private:
  void check_on_cuda(const std::string& message, int64_t least, int64_t limit, bool offsets) const;

  const char* op_;
  const char* name_;
  at::Tensor tensor_;
};

// Checks that `offsets` is a list of at least one index.
void check_offsets_shape(const Check& check, Argument offsets);

}  // namespace myop
