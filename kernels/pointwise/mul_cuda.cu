#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/pointwise/mul.h"
#include "kernels/pointwise/mul_math.h"

namespace myop::kernels::pointwise {
namespace {

template <class Index>
using Sizes = std::array<Divisor<Index>, kMaxMulDims>;

template <class T, int kWidth>
__device__ __forceinline__ Pack<T, kWidth> load_operand(const MulOperand& operand, int64_t offset) {
  const T* from = static_cast<const T*>(operand.data) + offset;
  if (operand.strides[0] != 0) return load_pack<kWidth>(from);
  Pack<T, kWidth> pack;
  const auto value = cast<Acc<T>>(*from);
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) pack[i] = value;
  return pack;
}

template <class T, int kWidth, class Index>
__device__ __forceinline__ void multiply(const MulArgs& args, const Sizes<Index>& sizes, Index at) {
  Index a_offset = 0;
  Index b_offset = 0;
  Index rest = at;
  MYOP_UNROLL
  for (int dim = 0; dim < kMaxMulDims; ++dim) {
    const bool outermost = dim + 1 == args.dims;
    const Index outer = outermost ? 0 : sizes[dim].divide(rest);
    const Index index = rest - outer * sizes[dim].value;
    a_offset += index * static_cast<Index>(args.a.strides[dim]);
    b_offset += index * static_cast<Index>(args.b.strides[dim]);
    if (outermost) break;
    rest = outer;
  }
  auto a = load_operand<T, kWidth>(args.a, a_offset);
  const auto b = load_operand<T, kWidth>(args.b, b_offset);
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) a[i] = product(a[i], b[i]);
  store_pack(static_cast<T*>(args.out) + at, a);
}

template <class T, int kWidth, class Index>
__global__ void mul_kernel(MulArgs args, Sizes<Index> sizes) {
  const int64_t first = global_thread() * kWidth;
  if (first + kWidth <= args.count) return multiply<T, kWidth, Index>(args, sizes, first);
#pragma unroll 1
  for (int64_t at = first; at < args.count; ++at) multiply<T, 1, Index>(args, sizes, at);
}

template <class T, class Index>
void launch_mul(Cuda cuda, const MulArgs& args) {
  Sizes<Index> sizes;
  for (int dim = 0; dim < args.dims; ++dim) sizes[dim] = Divisor<Index>(args.sizes[dim]);
  // A pack must not straddle two rows; a single row may end in part of one.
  const int64_t row_size = args.dims == 1 ? kMaxWidth<T> : args.sizes[0];
  dispatch_full_or_single<T>(
      widest_pack<T>(row_size, {args.a.data, args.b.data, args.out}), [&]<int kWidth>() {
        const unsigned blocks = blocks_for(args.count, kBlockSize * kWidth);
        mul_kernel<T, kWidth, Index><<<blocks, kBlockSize, 0, cuda.stream>>>(args, sizes);
      });
}

}  // namespace

template <>
void mul(Cuda cuda, const MulArgs& args) {
  dispatch_number(args.dtype, [&]<class T>() {
    if (args.count <= INT32_MAX) return launch_mul<T, int32_t>(cuda, args);
    launch_mul<T, int64_t>(cuda, args);
  });
}

}  // namespace myop::kernels::pointwise
