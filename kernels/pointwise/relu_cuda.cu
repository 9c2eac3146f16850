#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/pointwise/relu.h"

namespace myop::kernels::pointwise {
namespace {

template <class T, int kWidth>
__device__ __forceinline__ void rectify(const ReluArgs& args, int64_t at) {
  const auto gate = load_pack<kWidth>(static_cast<const T*>(args.gate) + at);
  auto values = load_pack<kWidth>(static_cast<const T*>(args.values) + at);
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) values[i] = gate[i] <= 0 ? 0 : values[i];
  store_pack(static_cast<T*>(args.out) + at, values);
}

template <class T, int kWidth>
__global__ void relu_kernel(ReluArgs args) {
  const int64_t first = global_thread() * kWidth;
  if (first + kWidth <= args.count) return rectify<T, kWidth>(args, first);
  for (int64_t at = first; at < args.count; ++at) rectify<T, 1>(args, at);
}

}  // namespace

template <>
void relu(Cuda cuda, const ReluArgs& args) {
  dispatch_number(args.dtype, [&]<class T>() {
    const int width = widest_pack<T>(kMaxWidth<T>, {args.gate, args.values, args.out});
    dispatch_full_or_single<T>(width, [&]<int kWidth>() {
      relu_kernel<T, kWidth>
          <<<blocks_for(args.count, kBlockSize * kWidth), kBlockSize, 0, cuda.stream>>>(args);
    });
  });
}

}  // namespace myop::kernels::pointwise
