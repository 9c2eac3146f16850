// Split-K for the weights' gradient over lists of pairs. Only the device knows the lists' lengths, so it
// deals out the splits itself: one to each tap, and the rest in proportion.
//
// A policy for the pairs is a plain struct that is passed to the kernels by value, with these members:
//
//   int64_t pairs_before(int tap);     for 0 to the number of taps
//   List list(int tap);                with these:
//     int64_t count;
//     const int2* pairs;               as stored
//     int2 rows(int2 stored);          of the result's gradient and of the source, or -1 for both
//     const Vector* grad;              [rows, groups, output vectors], padded with zeros
#pragma once

#include "kernels/gemm/gather.cuh"

namespace myop::kernels::gemm::paired {

struct Problem {
  DType dtype;
  Channels channels;
  int taps;
  int input_vectors;     // of a group, in the source
  int output_vectors;    // and in the result's gradient
  const Vector* source;  // [source rows, groups, input vectors]
  TensorCores cores;     // kNone for exact float32 and for float64
  int splits;            // at least one for each tap
  void* partials;        // [splits, groups, outputs, padded inputs], in the accumulator type

  MYOP_INLINE int64_t partial_size(int vector_size) const {
    return channels.groups * channels.outputs * input_vectors * vector_size;
  }
};

// A split takes every `count`th step of its tap's list, so that all move through the rows together and share
// L2.
struct Share {
  int tap;
  int index;
  int count;  // or 0 for a split that is not needed
};

template <class Pairs>
class Splits {
 public:
  __device__ __forceinline__ Splits(const Problem& problem, const Pairs& pairs)
      : pairs_(pairs),
        taps_(problem.taps),
        spare_(static_cast<float>(problem.splits - taps_)),
        scale_(spare_ / fmaxf(static_cast<float>(pairs.pairs_before(taps_)), 1)) {}

  __device__ __forceinline__ int first_of(int tap) const {
    return tap +
           static_cast<int>(fminf(fmaxf(static_cast<float>(pairs_.pairs_before(tap)) * scale_, 0), spare_));
  }

  // The whole warp must call it.
  __device__ __forceinline__ Share share_of(int split) const {
    int tap = -1;
    for (int first = 0; first < taps_ && tap == first - 1; first += kWarpSize) {
      const int own = first + static_cast<int>(threadIdx.x % kWarpSize);
      tap += __popc(__ballot_sync(kFullMask, own < taps_ && first_of(min(own, taps_)) <= split));
    }
    tap = max(tap, 0);
    const int first = first_of(tap);
    const int end = first_of(tap + 1);
    return {tap, split - first, split >= first && split < end ? end - first : 0};
  }

 private:
  const Pairs& pairs_;
  int taps_;
  float spare_;
  float scale_;
};

// A few lanes share 16 bytes of one tap's partials.
template <class T, class Pairs>
__global__ void reduce_splits_kernel(const Problem problem, const Pairs pairs, const Weights gradient,
                                     int lanes_log2, unsigned blocks_per_tap) {
  using A = Acc<T>;
  constexpr int kWidth = kMaxWidth<A>;
  const int tap = static_cast<int>(blockIdx.x / blocks_per_tap);
  const int64_t thread = int64_t{blockIdx.x % blocks_per_tap} * kBlockSize + threadIdx.x;
  const int64_t element = (thread >> lanes_log2) * kWidth;
  const int lane = static_cast<int>(threadIdx.x % (1U << lanes_log2));
  const int64_t size = problem.partial_size(kVectorSize<T>);
  const Splits splits(problem, pairs);
  const int end = element < size ? splits.first_of(tap + 1) : 0;
  Pack<A, kWidth> total{};
  ptx::wait_for_prerequisite();
#pragma unroll 4
  for (int split = splits.first_of(tap) + lane; split < end; split += 1 << lanes_log2)
    add_scaled(total, A{1},
               load_pack<kWidth>(static_cast<const A*>(problem.partials) + split * size + element));
  sum_over_lanes(total, 1 << lanes_log2);
  if (element >= size || lane != 0) return;

  const auto channel = static_cast<int>(element / (problem.input_vectors * kVectorSize<T>));
  const int64_t input = element - int64_t{channel} * problem.input_vectors * kVectorSize<T>;
  const auto outputs = static_cast<int>(problem.channels.outputs);
  T* to = static_cast<T*>(gradient.data) + gradient.offset(channel / outputs, channel % outputs, input, tap);
  if (gradient.input_stride == 1 && problem.channels.inputs % kWidth == 0 && input < problem.channels.inputs)
    return store_pack(to, total);
  MYOP_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if (input + i < problem.channels.inputs) to[i * gradient.input_stride] = cast<T>(total[i]);
  }
}

// Takes the partials from the workspace, lets launch(problem) fill them, and sets `gradient` to their sums.
template <class T, class Pairs, class Launch>
void with_splits(Cuda cuda, Problem problem, const Pairs& pairs, const Weights& gradient,
                 const Launch& launch) {
  const int64_t size = problem.partial_size(kVectorSize<T>);
  problem.partials = cuda.workspace.take<Acc<T>>(problem.splits * size);
  launch(problem);
  const int64_t packs = size / kMaxWidth<Acc<T>>;
  const int lanes_log2 = group_size_log2(std::clamp<int64_t>(4096 / packs, 1, 8));
  const unsigned blocks_per_tap = blocks_for(packs << lanes_log2, kBlockSize);
  launch_dependent(cuda, problem.cores == TensorCores::kWgmma, reduce_splits_kernel<T, Pairs>,
                   blocks_for(int64_t{blocks_per_tap} * problem.taps, 1), kBlockSize, 0, problem, pairs,
                   gradient, lanes_log2, blocks_per_tap);
}

}  // namespace myop::kernels::gemm::paired
