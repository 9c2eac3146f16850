// Which kernel of the masked implicit GEMM takes a layer.
#pragma once

#include "kernels/gemm/masked_block.cuh"
#include "kernels/gemm/masked_simt.cuh"
#include "kernels/gemm/masked_warp.cuh"

namespace myop::kernels::gemm::masked {

template <class T, class Gather>
void launch_on_tensor_cores(Cuda cuda, const Problem& problem, const Gather& gather, const Weights& weights) {
  const auto blocks = [&]<class Shape>(Shape) { launch_blocks<T, Shape>(cuda, problem, gather, weights); };
  const int64_t outputs = problem.channels.outputs;
  if (outputs <= 16) return launch_warps<T, 16>(cuda, problem, gather, weights);
  if (outputs <= 32) return launch_warps<T, 32>(cuda, problem, gather, weights);
  if (problem.taps > kWarpSize || problem.vectors <= kQuad)
    return launch_warps<T, 64>(cuda, problem, gather, weights);

  // Wide tiles gather each row less often, but may leave columns or multiprocessors empty.
  const int64_t row_tiles = ceil_div<int64_t>(problem.rows, 128) * problem.channels.groups;
  const auto fills = [&](int64_t columns) {
    return row_tiles * ceil_div(outputs, columns) >= multiprocessors();
  };
  const bool narrow = outputs <= 64 || !fills(128);
  if (problem.cores == TensorCores::kMmaSync)
    return narrow ? blocks(BlockShape<1, 4, 64, 3, 3, false>())
                  : blocks(BlockShape<1, 4, 128, 3, 2, false>());
  if (narrow) return blocks(BlockShape<1, 2, 64, 3, 5>());
  if (ceil_div<int64_t>(outputs, 96) == ceil_div<int64_t>(outputs, 128))
    return blocks(BlockShape<2, 2, 96, 3, 2>());
  if (ceil_div<int64_t>(outputs, 128) % 2 == 0 && fills(256)) return blocks(BlockShape<2, 2, 256, 4, 1>());
  blocks(BlockShape<2, 2, 128, 4, 2>());
}

template <class Gather>
void implicit_gemm(Cuda cuda, const Problem& problem, const Gather& gather, const Weights& weights) {
  if (problem.cores != TensorCores::kNone)
    return dispatch_tensor_core_type(
        problem.dtype, [&]<class T>() { launch_on_tensor_cores<T>(cuda, problem, gather, weights); });
  const bool wide =
      ceil_div<int64_t>(problem.channels.outputs, 32) % 2 == 0 || problem.channels.outputs > 256;
  if (problem.dtype == DType::kFloat32 && wide) return launch_simt<float, 64>(cuda, problem, gather, weights);
  dispatch_floating(problem.dtype, [&]<class T>() { launch_simt<T, 32>(cuda, problem, gather, weights); });
}

}  // namespace myop::kernels::gemm::masked
