// Which kernel of the masked implicit GEMM takes a layer.
#pragma once

#include <cstdlib>

#include "kernels/gemm/masked_block.cuh"
#include "kernels/gemm/masked_simt.cuh"
#include "kernels/gemm/masked_warp.cuh"

namespace myop::kernels::gemm::masked {

template <class T, class Gather>
void launch_on_tensor_cores(Cuda cuda, const Problem& problem, const Gather& gather, const Weights& weights) {
  const auto blocks = [&]<class Shape>(Shape) { launch_blocks<T, Shape>(cuda, problem, gather, weights); };
  const int64_t outputs = problem.channels.outputs;
  // TUNE
  if constexpr (!std::is_same_v<T, BFloat16>) {
    switch (getenv("TUNE_F") ? atoi(getenv("TUNE_F")) : 0) {
      case 1:
        return launch_warps<T, 4, 32, 1>(cuda, problem, gather, weights);
      case 2:
        return launch_warps<T, 4, 32, 2>(cuda, problem, gather, weights);
      case 3:
        return launch_warps<T, 4, 32, 3>(cuda, problem, gather, weights);
      case 4:
        return launch_warps<T, 4, 64, 1>(cuda, problem, gather, weights);
      case 5:
        return launch_warps<T, 2, 32, 2>(cuda, problem, gather, weights);
      case 17:
        return launch_warps<T, 2, 32, 4>(cuda, problem, gather, weights);
      case 18:
        return launch_warps<T, 4, 16, 1>(cuda, problem, gather, weights);
      case 19:
        return launch_warps<T, 4, 16, 2>(cuda, problem, gather, weights);
      case 20:
        return launch_warps<T, 4, 16, 3>(cuda, problem, gather, weights);
      case 6:
        return blocks(BlockShape<1, 2, 32, 4, 6>());
      case 7:
        return blocks(BlockShape<1, 2, 64, 3, 5>());
      case 8:
        return blocks(BlockShape<1, 2, 64, 2, 6>());
      case 10:
        return blocks(BlockShape<2, 2, 96, 3, 2>());
      case 9:
        return blocks(BlockShape<1, 2, 96, 2, 4>());
      case 11:
        return blocks(BlockShape<1, 2, 128, 2, 4>());
      case 12:
        return blocks(BlockShape<2, 2, 128, 4, 2>());
      case 15:
        return blocks(BlockShape<2, 2, 256, 4, 1>());
    }
  }
  // END
  if (outputs <= 16) return launch_warps<T, 4, 16, 2>(cuda, problem, gather, weights);
  if (outputs <= 32) return launch_warps<T, 4, 32, 2>(cuda, problem, gather, weights);
  if (problem.taps > kWarpSize || problem.vectors <= kQuad)
    return launch_warps<T, 4, 64, 1>(cuda, problem, gather, weights);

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
