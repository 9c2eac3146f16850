#include "kernels/depth/channels_last.cuh"

namespace myop::kernels::depth {
namespace {

// `lanes` neighbouring threads, a power of two, take neighbouring vectors of a pixel.
template <class T, int kThreadVectors>
__global__ void __launch_bounds__(kBlockSize)
    to_channels_last_kernel(const Pass pass, const Box box, int group_vectors, int lanes,
                            gemm::Vector* staged) {
  const int vectors = group_vectors * static_cast<int>(pass.channels.groups);
  const unsigned shares = ceil_div(vectors, lanes * kThreadVectors);
  const int64_t index = int64_t{blockIdx.x / shares} * (kBlockSize / lanes) + threadIdx.x / lanes;
  if (index >= box.pixels()) return;
  const int64_t offset = pass.source.offset(box.pixel(index));
  const int first = blockIdx.x % shares * lanes * kThreadVectors + threadIdx.x % lanes;
  gemm::Vector values[kThreadVectors];
  MYOP_UNROLL
  for (int i = 0; i < kThreadVectors; ++i) {
    const unsigned vector = first + i * lanes;
    const unsigned group = pass.channels.groups == 1 ? 0 : vector / group_vectors;
    const int input = (vector - group * group_vectors) * gemm::kVectorSize<T>;
    const int wanted = vector < vectors ? static_cast<int>(pass.channels.inputs) - input : 0;
    values[i] = gemm::load_strided(pass.source.channel<T>(group * pass.channels.inputs + input) + offset,
                                   wanted, pass.source.channel_stride);
  }
  MYOP_UNROLL
  for (int i = 0; i < kThreadVectors; ++i) {
    if (first + i * lanes < vectors) staged[index * vectors + first + i * lanes] = values[i];
  }
}

}  // namespace

const gemm::Vector* to_channels_last(Cuda cuda, const Pass& pass, const Box& box, int group_vectors) {
  const int64_t vectors = group_vectors * pass.channels.groups;
  auto* staged = cuda.workspace.take<gemm::Vector>(box.pixels() * vectors);
  if (box.pixels() == 0) return staged;
  const int lanes = vectors > 2 ? 4 : 2;
  const int thread_vectors = vectors > 4 ? 4 : 1;
  const int64_t blocks = ceil_div<int64_t>(box.pixels(), kBlockSize / lanes) *
                         ceil_div<int64_t>(vectors, lanes * thread_vectors);
  gemm::dispatch_tensor_core_type(pass.dtype, [&]<class T>() {
    const auto kernel = thread_vectors == 1 ? to_channels_last_kernel<T, 1> : to_channels_last_kernel<T, 4>;
    kernel<<<blocks_for(blocks, 1), kBlockSize, 0, cuda.stream>>>(pass, box, group_vectors, lanes, staged);
  });
  return staged;
}

}  // namespace myop::kernels::depth
