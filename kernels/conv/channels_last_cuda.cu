#include "kernels/conv/channels_last.h"
#include "kernels/gemm/gather.cuh"

namespace myop::kernels::conv {
namespace {

// `lanes` neighbouring threads, a power of two, take neighbouring vectors of a pixel.
template <class T, int kThreadVectors>
__global__ void __launch_bounds__(kBlockSize)
    to_channels_last_kernel(const Patch patch, int group_vectors, int lanes, gemm::Vector* staged) {
  const int vectors = group_vectors * static_cast<int>(patch.groups);
  const unsigned shares = ceil_div(vectors, lanes * kThreadVectors);
  const int64_t index = int64_t{blockIdx.x / shares} * (kBlockSize / lanes) + threadIdx.x / lanes;
  if (index >= patch.box.pixels()) return;
  const int64_t offset = patch.image.offset(patch.box.pixel(index));
  const int first = blockIdx.x % shares * lanes * kThreadVectors + threadIdx.x % lanes;
  gemm::Vector values[kThreadVectors];
  MYOP_UNROLL
  for (int i = 0; i < kThreadVectors; ++i) {
    const unsigned vector = first + i * lanes;
    const unsigned group = patch.groups == 1 ? 0 : vector / group_vectors;
    const int input = (vector - group * group_vectors) * gemm::kVectorSize<T>;
    const int wanted = vector < vectors ? static_cast<int>(patch.channels) - input : 0;
    values[i] = gemm::load_strided(patch.image.channel<T>(group * patch.channels + input) + offset, wanted,
                                   patch.image.channel_stride);
  }
  MYOP_UNROLL
  for (int i = 0; i < kThreadVectors; ++i) {
    if (first + i * lanes < vectors) staged[index * vectors + first + i * lanes] = values[i];
  }
}

constexpr int kThreadChannels = 16;

// A thread reads whole sectors of one pixel, and its neighbours take the next pixels.
template <class T, class From>
__global__ void __launch_bounds__(kBlockSize) from_channels_last_kernel(const Patch patch, const From* rows) {
  constexpr int kWidth = kMaxWidth<From>;
  const unsigned shares = ceil_div<int64_t>(patch.channels, kThreadChannels);
  const int64_t index = int64_t{blockIdx.x / shares} * kBlockSize + threadIdx.x;
  if (index >= patch.box.pixels()) return;
  const int64_t first = int64_t{blockIdx.x % shares} * kThreadChannels;
  Pack<From, kWidth> packs[kThreadChannels / kWidth];
  MYOP_UNROLL
  for (int i = 0; i < kThreadChannels; i += kWidth)
    packs[i / kWidth] =
        load_pack_if<kWidth>(first + i < patch.channels, rows, index * patch.channels + first + i);
  const int64_t offset = patch.image.offset(patch.box.pixel(index));
  MYOP_UNROLL
  for (int i = 0; i < kThreadChannels; ++i) {
    if (first + i < patch.channels)
      patch.image.channel<T>(first + i)[offset] = cast<T>(packs[i / kWidth][i % kWidth]);
  }
}

}  // namespace

void to_channels_last(Cuda cuda, const Patch& patch, int group_vectors, void* rows) {
  const int64_t vectors = group_vectors * patch.groups;
  if (patch.box.pixels() == 0) return;
  const int lanes = vectors > 2 ? 4 : 2;
  const int thread_vectors = vectors > 4 ? 4 : 1;
  const int64_t blocks = ceil_div<int64_t>(patch.box.pixels(), kBlockSize / lanes) *
                         ceil_div<int64_t>(vectors, lanes * thread_vectors);
  gemm::dispatch_tensor_core_type(patch.dtype, [&]<class T>() {
    const auto kernel = thread_vectors == 1 ? to_channels_last_kernel<T, 1> : to_channels_last_kernel<T, 4>;
    kernel<<<blocks_for(blocks, 1), kBlockSize, 0, cuda.stream>>>(patch, group_vectors, lanes,
                                                                  static_cast<gemm::Vector*>(rows));
  });
}

void from_channels_last(Cuda cuda, const Patch& patch, DType rows_dtype, const void* rows) {
  const unsigned blocks = blocks_for(
      ceil_div<int64_t>(patch.box.pixels(), kBlockSize) * ceil_div<int64_t>(patch.channels, kThreadChannels),
      1);
  gemm::dispatch_tensor_core_type(patch.dtype, [&]<class T>() {
    const auto launch = [&](const auto* typed) {
      from_channels_last_kernel<T><<<blocks, kBlockSize, 0, cuda.stream>>>(patch, typed);
    };
    rows_dtype == DType::kFloat32 ? launch(static_cast<const float*>(rows))
                                  : launch(static_cast<const T*>(rows));
  });
}

}  // namespace myop::kernels::conv
