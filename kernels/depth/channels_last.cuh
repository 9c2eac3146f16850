// Transposing NCHW first is faster than gathering from it for every tap.
#pragma once

#include "kernels/depth/depth.h"
#include "kernels/gemm/gather.cuh"

namespace myop::kernels::depth {

// Copies a box of any source into the workspace, in the layout of gemm::Problem::source.
const gemm::Vector* to_channels_last(Cuda cuda, const Pass& pass, const Box& box, int group_vectors);

}  // namespace myop::kernels::depth
