#include "kernels/common/sort.h"

#include <stdexcept>
#include <string>

#include "kernels/common/cub.cuh"

namespace myop::kernels {

const int32_t* sort_by_key(Cuda cuda, Workspace& workspace, uint64_t* keys, int32_t* values, int64_t count,
                           int key_bits) {
  cub::DoubleBuffer key_buffers(keys, workspace.take<uint64_t>(count));
  cub::DoubleBuffer value_buffers(values, workspace.take<int32_t>(count));
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    const cudaError_t error = cub::DeviceRadixSort::SortPairs(scratch, bytes, key_buffers, value_buffers,
                                                              count, 0, key_bits, cuda.stream);
    if (error != cudaSuccess)
      throw std::runtime_error(std::string("myop: CUDA error: ") + cudaGetErrorString(error));
  };
  sort(nullptr);  // only sets `bytes`
  sort(workspace.take<char>(static_cast<int64_t>(bytes)));
  return value_buffers.Current();
}

}  // namespace myop::kernels
