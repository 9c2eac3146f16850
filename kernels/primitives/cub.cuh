// The only door to CUB. Each call gets its scratch memory from the workspace and has its status checked, and
// after this header the library's own names do not compile.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <utility>

// torch holds other builds of CUB, whose symbols must not meet these.
#define CUB_WRAPPED_NAMESPACE myop_cub

// From sm_90 on, CUB starts a kernel before the last has ended, and leaves it to wait. Code from older PTX
// does not wait, so that the result can be wrong. CUB has a switch only from 3.1 on; this turns it off in
// every version.
#define cudaLaunchAttributeProgrammaticStreamSerialization cudaLaunchAttributeIgnore

#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

#include "kernels/common/cuda/error.cuh"

namespace myop::kernels::primitives {

// algorithm(scratch, bytes) returns CUB's status. Without scratch memory it only sets `bytes`.
template <class Algorithm>
void run_cub(Cuda cuda, const Algorithm& algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  check(algorithm(cuda.workspace.take<std::byte>(static_cast<int64_t>(bytes)), bytes));
}

// Stable. It overwrites both arrays, and returns the one that holds the sorted keys and values.
template <class Key, class Value>
std::pair<Key*, Value*> cub_radix_sort(Cuda cuda, Key* keys, Value* values, int64_t count, int key_bits) {
  myop_cub::cub::DoubleBuffer key_buffers(keys, cuda.workspace.take<Key>(count));
  myop_cub::cub::DoubleBuffer value_buffers(values, cuda.workspace.take<Value>(count));
  run_cub(cuda, [&](void* scratch, size_t& bytes) {
    return myop_cub::cub::DeviceRadixSort::SortPairs(scratch, bytes, key_buffers, value_buffers, count, 0,
                                                     key_bits, cuda.stream);
  });
  return {key_buffers.Current(), value_buffers.Current()};
}

// Writes each i below `count` for which wanted(i) holds, and then their number.
template <class Predicate>
void cub_select(Cuda cuda, int64_t count, Predicate wanted, int64_t* selected, int64_t* number) {
  run_cub(cuda, [&](void* scratch, size_t& bytes) {
    return myop_cub::cub::DeviceSelect::If(scratch, bytes, thrust::counting_iterator<int64_t>(0), selected,
                                           number, count, wanted, cuda.stream);
  });
}

template <class Value>
void cub_inclusive_sum(Cuda cuda, Value* values, int64_t count) {
  run_cub(cuda, [&](void* scratch, size_t& bytes) {
    return myop_cub::cub::DeviceScan::InclusiveSum(scratch, bytes, values, count, cuda.stream);
  });
}

}  // namespace myop::kernels::primitives

// nvcc's own launch code names the kernels later, so the name is taken away by a macro and not poisoned.
#undef CUB_WRAPPED_NAMESPACE
#define myop_cub use_the_functions_of_cub_cuh
