// From tensors to a kernel: allocation, element types, and the choice of backend.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"

namespace myop {

// An uninitialised tensor for a kernel to fill.
at::Tensor new_output(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                      at::MemoryFormat format = at::MemoryFormat::Contiguous);

// An uninitialised gradient to `argument`. If that is absent or none is wanted, an empty tensor like `other`,
// since an operator cannot return an undefined one to a compiler.
at::Tensor new_gradient(const at::Tensor& argument, bool wanted, const at::Tensor& other,
                        at::MemoryFormat format = at::MemoryFormat::Contiguous);

// Scratch space for a kernel.
at::Tensor new_workspace(int64_t bytes, at::Device device);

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

// The type in which kernels accumulate the tensor's.
inline at::ScalarType accumulator_type(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// bool and the unsigned types beyond uint8, which Check::number refuses, map to a type of the same size.
kernels::DType kernel_dtype(const at::Tensor& tensor);

// The instruction set that torch's own kernels use, which ATEN_CPU_CAPABILITY can lower.
kernels::Isa cpu_isa();

// Raises if a launch of this thread has failed.
void check_cuda_launches(const char* op);

// Calls body(kernels::Cuda) with the device made current, and checks its launches.
template <class Body>
void launch_cuda(const char* op, at::Device device, [[maybe_unused]] const Body& body) {
#ifdef MYOP_WITH_CUDA
  const c10::DeviceGuard guard(device);
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  body(kernels::Cuda{static_cast<CUstream_st*>(stream.native_handle())});
  check_cuda_launches(op);
#else
  TORCH_CHECK(false, op, ": got a tensor on ", device,
              ", but myop was built without CUDA. Put nvcc on PATH and install it again.");
#endif
}

// Calls body(backend) with the backend for `device`.
template <class Body>
void launch(const char* op, at::Device device, const Body& body) {
  if (device.is_cuda()) return launch_cuda(op, device, body);
#ifdef MYOP_WITH_X86_VARIANTS
  if (cpu_isa() == kernels::Isa::kAvx512) return body(kernels::Cpu<kernels::Isa::kAvx512>{});
  if (cpu_isa() == kernels::Isa::kAvx2) return body(kernels::Cpu<kernels::Isa::kAvx2>{});
#endif
  body(kernels::Cpu<kernels::Isa::kBaseline>{});
}

}  // namespace myop
