#include "kernels/attention/pairs.h"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/scalar.h"

namespace myop::kernels::attention {
namespace {

// A group of lanes takes a segment, and reads it as it lies: a few heads of a few pairs at a time.
template <class T>
__global__ void segment_softmax_kernel(SegmentSoftmaxArgs args, int lanes_log2, int head_lanes_log2) {
  using A = Acc<T>;
  const int lanes = 1 << lanes_log2;
  const int head_lanes = 1 << head_lanes_log2;
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t segment = global_thread() >> lanes_log2;
  const int64_t begin = segment < args.segments ? args.offsets[segment] : 0;
  const int64_t end = segment < args.segments ? args.offsets[segment + 1] : 0;
  const auto in = [&](int64_t i) { return cast<A>(static_cast<const T*>(args.in)[i]); };
  const auto grad = [&](int64_t i) { return cast<A>(static_cast<const T*>(args.grad)[i]); };
  T* out = static_cast<T*>(args.out);

  for (int64_t first_head = 0; first_head < args.heads; first_head += head_lanes) {
    const int64_t head = first_head + (lane & (head_lanes - 1));
    const auto for_each = [&](const auto& body) {
      const int64_t step = (lanes >> head_lanes_log2) * args.heads;
      const int64_t last = head < args.heads ? end * args.heads : 0;
      for (int64_t i = (begin + (lane >> head_lanes_log2)) * args.heads + head; i < last; i += step) body(i);
    };
    const auto reduce = [&](A value, const auto& combine, const auto& term) {
      for_each([&](int64_t i) { value = combine(value, term(i)); });
      for (int distance = lanes / 2; distance >= head_lanes; distance /= 2) {
        value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
      }
      return value;
    };
    const auto plus = [](A a, A b) { return a + b; };
    if (args.grad == nullptr) {
      const A max_score = reduce(
          -INFINITY, [](A a, A b) { return fmax(a, b); }, in);
      const A factor = 1 / reduce(0, plus, [&](int64_t i) { return exp(in(i)-max_score); });
      for_each([&](int64_t i) { out[i] = cast<T>(exp(in(i)-max_score) * factor); });
    } else {
      const A mean = reduce(0, plus, [&](int64_t i) { return in(i)*grad(i); });
      for_each([&](int64_t i) { out[i] = cast<T>(in(i) * (grad(i) - mean)); });
    }
  }
}

}  // namespace

template <>
void segment_softmax(Cuda cuda, const SegmentSoftmaxArgs& args) {
  constexpr int64_t kPairsPerLane = 2;
  const int head_lanes_log2 = group_size_log2(args.heads);
  const int lanes_log2 =
      group_size_log2(ceil_div(args.pairs, kPairsPerLane * args.segments) << head_lanes_log2);
  const unsigned blocks = blocks_for(args.segments, kBlockSize >> lanes_log2);
  dispatch_floating(args.dtype, [&]<class T>() {
    segment_softmax_kernel<T><<<blocks, kBlockSize, 0, cuda.stream>>>(args, lanes_log2, head_lanes_log2);
  });
}

}  // namespace myop::kernels::attention
