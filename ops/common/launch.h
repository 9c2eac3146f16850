// From tensors to a kernel: allocation, element types, and the choice of backend.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <vector>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"

namespace myop {

// An uninitialised tensor for a kernel to fill.
at::Tensor new_output(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                      at::MemoryFormat format = at::MemoryFormat::Contiguous);

// The sizes of a result that has a row for each of the tensor's.
inline std::vector<c10::SymInt> with_last_size(const at::Tensor& tensor, c10::SymInt size) {
  std::vector<c10::SymInt> sizes = tensor.sym_sizes().vec();
  sizes.back() = std::move(size);
  return sizes;
}

// An uninitialised gradient to `argument`. If that is absent or none is wanted, an empty tensor like `other`,
// since an operator cannot return an undefined one to a compiler.
at::Tensor new_gradient(const at::Tensor& argument, bool wanted, const at::Tensor& other,
                        at::MemoryFormat format = at::MemoryFormat::Contiguous);

// False for a Meta tensor and for an empty one: a host function is then done once it has allocated.
inline bool has_elements(const at::Tensor& tensor) {
  return !tensor.is_meta() && tensor.numel() > 0;
}

// The tensor, or else a copy, in that format and aligned for the widest loads. An undefined one stays so.
at::Tensor dense(const at::Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous);

// Null for an undefined tensor, and for an empty one.
inline void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0 ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

template <class T>
T* data_as(const at::Tensor& tensor) {
  return static_cast<T*>(data_or_null(tensor));
}

// The type in which kernels accumulate the tensor's.
inline at::ScalarType accumulator_type(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// bool and the unsigned types beyond uint8, which Check::number refuses, map to a type of the same size.
kernels::DType kernel_dtype(const at::Tensor& tensor);

// The best of this build that torch's own kernels may use, which ATEN_CPU_CAPABILITY can lower. It raises if
// there is none.
kernels::Isa cpu_isa();

// From torch's allocator, which keeps a block from others until the stream has passed its release.
class TensorWorkspace final : public kernels::Workspace {
 public:
  explicit TensorWorkspace(at::Device device) : device_(device) {}

 private:
  void* allocate(int64_t bytes) override;
  size_t blocks() const override { return held_.size(); }
  void keep_first(size_t blocks) override { held_.resize(blocks); }

  at::Device device_;
  c10::SmallVector<at::Tensor, 8> held_;
};

void run_on_cuda(const char* op, at::Device device, c10::function_ref<void(kernels::Cuda)> body);

// Calls body(kernels::Cuda) with the device made current, and checks its launches. `body` takes an `auto`, so
// that a build without CUDA never names its kernels.
template <class Body>
void launch_cuda(const char* op, at::Device device, [[maybe_unused]] const Body& body) {
#ifdef MYOP_WITH_CUDA
  run_on_cuda(op, device, body);
#else
  TORCH_CHECK(false, op, ": got a tensor on ", device,
              ", but myop was built without CUDA. Put nvcc on PATH and install it again.");
#endif
}

// Calls body(kernels::Cpu<Isa>) for the instruction set in use.
template <class Body>
void launch_cpu(const Body& body) {
  using kernels::Cpu;
  using enum kernels::Isa;
  TensorWorkspace workspace(at::kCPU);
  const kernels::Isa isa = cpu_isa();
#ifdef MYOP_WITH_AVX512
  if (isa == kAvx512) return body(Cpu<kAvx512>{{workspace}});
#endif
#ifdef MYOP_WITH_AVX2
  if (isa == kAvx2) return body(Cpu<kAvx2>{{workspace}});
#endif
#ifdef MYOP_WITH_DEFAULT
  if (isa == kBaseline) return body(Cpu<kBaseline>{{workspace}});
#endif
}

// Calls body(backend) with the backend for `device`.
template <class Body>
void launch(const char* op, at::Device device, const Body& body) {
  device.is_cuda() ? launch_cuda(op, device, body) : launch_cpu(body);
}

}  // namespace myop
