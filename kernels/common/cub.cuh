// The parts of CUB that the kernels use. They are included only here, after their settings.
#pragma once

#include <cuda_runtime.h>

// torch holds other builds of CUB, whose symbols must not meet these.
#define CUB_WRAPPED_NAMESPACE myop_cub

// From sm_90 on, CUB starts a kernel before the last has ended, and leaves it to wait. The merge sort of CUDA
// 13.0 waits too late (NVIDIA/cccl#5456), and code from older PTX not at all, so that the order can be wrong.
// CUB has a switch only from 3.1 on; this turns it off in every version.
#define cudaLaunchAttributeProgrammaticStreamSerialization cudaLaunchAttributeIgnore

#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

namespace myop::kernels {
namespace cub = myop_cub::cub;
}
