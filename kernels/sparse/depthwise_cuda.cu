// Layers with one channel to a group, which leave a GEMM nothing to do. Their channels count as the inputs of
// one group.
#include "kernels/sparse/policies.cuh"

namespace myop::kernels::sparse {
namespace {

// To [taps, padded channels].
template <class T>
__global__ void transpose_weights_kernel(const gemm::masked::Problem problem, const gemm::Weights weights,
                                         T* to) {
  const int64_t padded = int64_t{problem.vectors} * gemm::kVectorSize<T>;
  const int64_t tap = global_thread() / padded;
  const int64_t channel = global_thread() % padded;
  if (tap >= problem.taps) return;
  to[global_thread()] = channel < problem.channels.groups
                            ? static_cast<const T*>(weights.data)[weights.offset(channel, 0, 0, tap)]
                            : cast<T>(0.F);
}

// A thread takes one vector of one row.
template <class T>
__global__ void depthwise_kernel(const gemm::masked::Problem problem, const TableGather any_gather,
                                 AnyDivisor vectors, const T* weights) {
  constexpr int kWidth = gemm::kVectorSize<T>;
  if (global_thread() >= problem.rows * problem.vectors) return;
  const auto row = static_cast<int32_t>(vectors.divide(global_thread()));
  const auto channel = static_cast<int>(global_thread() - row * vectors.value) * kWidth;
  const int64_t padded = vectors.value * kWidth;
  const TableGather gather = any_gather.ready();
  const bool skipped = gather.is_skipped(row);
  Pack<T, kWidth> sum{};
#pragma unroll 3
  for (int tap = 0; tap < problem.taps; ++tap) {
    const int32_t entry = __ldg(gather.table + int64_t{row} * problem.taps + tap);
    const bool wanted = entry >= 0 && (!skipped || tap == gather.centre);
    const auto values = load_pack_if<kWidth>(wanted, reinterpret_cast<const T*>(gather.source(tap)),
                                             entry * padded + channel);
    const auto factors = load_pack_if<kWidth>(wanted, weights, tap * padded + channel);
    MYOP_UNROLL
    for (int c = 0; c < kWidth; ++c) sum[c] += values[c] * factors[c];
  }
  const auto channels = static_cast<int>(problem.channels.groups);
  const int32_t encoded = gemm::masked::encode_row(gather, row);
  channels % kWidth == 0 ? gemm::masked::finish<T, true>(problem, sum, encoded, channel, kWidth)
                         : gemm::masked::finish<T, false>(problem, sum, encoded, channel, channels - channel);
}

constexpr int kLanes = 4;  // a block takes this many vectors of a split
constexpr int kStepPairs = kBlockSize / kLanes;

template <class T>
__global__ void depthwise_wgrad_kernel(const gemm::paired::Problem problem, const PairLists pairs,
                                       unsigned tiles) {
  constexpr int kWidth = gemm::kVectorSize<T>;
  const int split = static_cast<int>(blockIdx.x / tiles);
  const gemm::paired::Share share = gemm::paired::Splits(problem, pairs).share_of(split);
  if (share.count == 0) return;
  const PairLists::List list = pairs.list(share.tap);
  const int64_t padded = int64_t{problem.input_vectors} * kWidth;
  const int64_t channel = int64_t{blockIdx.x % tiles * kLanes + threadIdx.x % kLanes} * kWidth;
  Pack<T, kWidth> sum{};
#pragma unroll 4
  for (int64_t i = int64_t{share.index} * kStepPairs + threadIdx.x / kLanes; i < list.count;
       i += int64_t{share.count} * kStepPairs) {
    const int2 rows = list.rows(__ldg(list.pairs + i));
    const bool wanted = rows.x >= 0 && channel < padded;
    const auto grads =
        load_pack_if<kWidth>(wanted, reinterpret_cast<const T*>(list.grad), rows.x * padded + channel);
    const auto values =
        load_pack_if<kWidth>(wanted, reinterpret_cast<const T*>(problem.source), rows.y * padded + channel);
    MYOP_UNROLL
    for (int c = 0; c < kWidth; ++c) sum[c] += grads[c] * values[c];
  }
  __shared__ Pack<T, kWidth> sums[kBlockSize];
  sums[threadIdx.x] = sum;
  __syncthreads();
  const int64_t own = int64_t{blockIdx.x % tiles} * kLanes * kWidth + threadIdx.x;
  if (threadIdx.x >= kLanes * kWidth || own >= padded) return;
  Acc<T> total = 0;
  for (int i = threadIdx.x / kWidth; i < kBlockSize; i += kLanes) total += sums[i][threadIdx.x % kWidth];
  static_cast<Acc<T>*>(problem.partials)[split * padded + own] = total;
}

}  // namespace

void depthwise(Cuda cuda, const gemm::masked::Problem& problem, const TableGather& gather,
               const gemm::Weights& weights) {
  check_indices(cuda, problem.table);
  dispatch_floating(problem.dtype, [&]<class T>() {
    const int64_t count = int64_t{problem.taps} * problem.vectors * gemm::kVectorSize<T>;
    T* transposed = cuda.workspace.take<T>(count);
    transpose_weights_kernel<<<blocks_for(count, kBlockSize), kBlockSize, 0, cuda.stream>>>(problem, weights,
                                                                                            transposed);
    depthwise_kernel<T>
        <<<blocks_for(problem.rows * problem.vectors, kBlockSize), kBlockSize, 0, cuda.stream>>>(
            problem, gather, AnyDivisor(problem.vectors), transposed);
  });
}

void depthwise_weight_gradient(Cuda cuda, const gemm::paired::Problem& layer, const PairLists& pairs,
                               const gemm::Weights& gradient) {
  constexpr int64_t kBlocksPerSm = 6;
  const unsigned tiles = blocks_for(layer.input_vectors, kLanes);
  gemm::paired::Problem problem = layer;
  problem.channels = {1, layer.channels.groups, 1};
  problem.splits = static_cast<int>(
      problem.taps + std::min(multiprocessors() * kBlocksPerSm / tiles, pairs.map.outputs / kStepPairs));
  gemm::Weights as_one_group = gradient;
  as_one_group.input_stride = gradient.group_stride;
  dispatch_floating(problem.dtype, [&]<class T>() {
    gemm::paired::with_splits<T>(cuda, problem, pairs, as_one_group, [&](const gemm::paired::Problem& whole) {
      depthwise_wgrad_kernel<T>
          <<<blocks_for(int64_t{tiles} * whole.splits, 1), kBlockSize, 0, cuda.stream>>>(whole, pairs, tiles);
    });
  });
}

}  // namespace myop::kernels::sparse
