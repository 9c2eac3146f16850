#include "kernels/gemm/wgrad_plan.cuh"

namespace myop::kernels::gemm::wgrad {
namespace {

int64_t weight_count(const Problem& problem) {
  return problem.channels.groups * problem.channels.outputs * problem.taps * problem.channels.inputs;
}

template <class T>
__global__ void reduce_kernel(const Problem problem, const Partials partials, const Weights gradient,
                              int64_t elements) {
  const int64_t index = global_thread();
  if (index >= elements) return;
  const float* sums = partials.sums + index;
  float total = 0;
#pragma unroll 8
  for (int64_t split = 0; split < partials.splits; ++split) total += sums[split * elements];
  const int64_t line = index / problem.channels.inputs;
  const int channel = static_cast<int>(line / problem.taps);
  const int outputs = static_cast<int>(problem.channels.outputs);
  const int tap = static_cast<int>(line - int64_t{channel} * problem.taps);
  static_cast<T*>(gradient.data)[gradient.offset(
      channel / outputs, channel % outputs, index - line * problem.channels.inputs, tap)] = cast<T>(total);
}

}  // namespace

Plan::Plan(const Problem& problem) : row_bytes(problem.row_bytes()) {
  const int vector = vector_size(problem.dtype);
  const int64_t outputs = problem.channels.outputs;
  const bool half_empty = outputs < 256 && ceil_div<int64_t>(outputs, 64) % 2 != 0;
  while (problem.group_vectors() % block_vectors != 0) block_vectors /= 2;
  vectors = int64_t{problem.group_vectors()} * problem.taps;
  row_tiles = static_cast<int>(ceil_div<int64_t>(vectors * vector, kThreads / kWarpSize * kWarpRows));
  columns = half_empty ? 64 : 128;
  column_tiles = static_cast<int>(ceil_div<int64_t>(outputs, columns));
  steps = static_cast<int>(ceil_div<int64_t>(problem.rows, kStepChunks * vector));
}

int64_t Plan::tile_bytes_per_row(const Problem& problem) const {
  return problem.channels.groups * column_tiles * columns * (sizeof(Vector) / vector_size(problem.dtype));
}

bool can_read_in_place(Cuda cuda, const Problem& problem) {
  return problem.dtype != DType::kFloat32 && !problem.has_strided_target() &&
         tensor_cores(cuda) == TensorCores::kWgmma;
}

int64_t choose_splits(const Problem& problem) {
  constexpr int64_t kMaxSums = 16 << 20;
  // Starting a block and reducing its sums take about as long as this many steps.
  constexpr int64_t kOverhead = 24;
  const Plan plan(problem);
  const int64_t at_once = multiprocessors() * kBlocksPerSm;
  const auto cost = [&](int64_t splits) {
    return ceil_div(plan.tile_count(problem) * splits, at_once) *
           (ceil_div<int64_t>(plan.steps, splits) + kOverhead);
  };
  const int64_t max_splits = std::min(kMaxSums / weight_count(problem), at_once);
  int64_t best = 1;
  for (int64_t splits = 2; splits <= max_splits; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

Partials take_partials(Cuda cuda, const Problem& problem) {
  const int64_t splits = choose_splits(problem);
  return {cuda.workspace.take<float>(splits * weight_count(problem)), splits};
}

void reduce(Cuda cuda, const Problem& problem, const Partials& partials, const Weights& gradient) {
  const int64_t elements = weight_count(problem);
  dispatch_tensor_core_type(problem.dtype, [&]<class T>() {
    reduce_kernel<T><<<blocks_for(elements, kBlockSize), kBlockSize, 0, cuda.stream>>>(problem, partials,
                                                                                       gradient, elements);
  });
}

}  // namespace myop::kernels::gemm::wgrad
