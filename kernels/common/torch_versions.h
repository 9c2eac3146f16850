// What differs between the versions of torch that myop supports. No other C++ file asks for the version.
#pragma once

#include <ATen/Context.h>
#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>
#include <torch/version.h>

#include <cstdint>

#define MYOP_TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major)*100 + (minor))

#if MYOP_TORCH_SINCE(2, 10)
#include <torch/csrc/stable/c/shim.h>
#else
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>
#endif

#if defined(MYOP_WITH_CUDA) && !MYOP_TORCH_SINCE(2, 11)
#include <c10/cuda/CUDAStream.h>
#endif

namespace myop::kernels {

// Runs the loop that is compiled into torch. at::parallel_for would be compiled here instead, and be serial
// unless this library brought an OpenMP runtime of its own. `body` must not throw.
inline void torch_parallel_loop(int64_t count, int64_t grain,
                                c10::function_ref<void(int64_t, int64_t)> body) {
#if MYOP_TORCH_SINCE(2, 10)
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(body)*>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, &body) == AOTI_TORCH_SUCCESS,
              "myop: torch could not run a loop on its threads");
#else
  // Only TensorIterator's loop is exported. It gets bytes that nobody reads, whose addresses give the range.
  char first = 0;
  const at::Tensor bytes = at::from_blob(&first, {count}, at::kByte);
  const auto call = [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*rows*/) {
    const int64_t begin = reinterpret_cast<intptr_t>(*data) - reinterpret_cast<intptr_t>(&first);
    body(begin, begin + size);
  };
  at::TensorIteratorConfig().add_const_input(bytes).build().for_each(call, grain);
#endif
}

// Earlier ones differ in the shape of its logsumexp.
constexpr bool kHasCudnnAttention = MYOP_TORCH_SINCE(2, 11);

inline bool cudnn_convolutions_allow_tf32() {
#if MYOP_TORCH_SINCE(2, 10)
  return at::globalContext().allowTF32CuDNN(at::Float32Op::CONV);
#elif MYOP_TORCH_SINCE(2, 9)
  return at::globalContext().allowTF32CuDNN("conv");
#else
  return at::globalContext().allowTF32CuDNN();
#endif
}

#ifdef MYOP_WITH_CUDA
// The cudaStream_t. Before torch 2.11 this takes c10_cuda, which cmake/ImportTorch.cmake then links.
inline void* native_handle(c10::Stream stream) {
#if MYOP_TORCH_SINCE(2, 11)
  return stream.native_handle();
#else
  return c10::cuda::CUDAStream(stream).stream();
#endif
}
#endif

}  // namespace myop::kernels
