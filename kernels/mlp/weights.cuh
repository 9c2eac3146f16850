// The weights as fragments, padded with zeros and in the order of their use. A warp then reads each with one
// coalesced load, and they stay in the L1 cache.
#pragma once

#include <numeric>

#include "kernels/common/cuda/warp.cuh"
#include "kernels/gemm/fragment.cuh"
#include "kernels/mlp/mlp.h"

namespace myop::kernels::mlp {

using gemm::Fragment;
using gemm::kFragmentSize;

// A lane's part of a fragment.
template <class T>
struct alignas(16) StoredFragment {
  Fragment<T> fragment;
};

// How many fragments span a row: a power of two, so that a few unrolled loops serve every width.
MYOP_INLINE int fragments_for(int columns) {
  return columns <= 16 ? 1 : columns <= 32 ? 2 : columns <= 64 ? 4 : 8;
}

constexpr int kMaxAcross = kMaxLayerWidth / kFragmentSize;
static_assert(kMaxAcross == 8);

// A network with that count for each of its widths.
struct PaddedNetwork : Network {
  std::array<int, kMaxLayers + 1> across{};

  explicit PaddedNetwork(const Network& network) : Network(network) {
    std::transform(widths.begin(), widths.begin() + layers + 1, across.begin(), fragments_for);
  }
  MYOP_INLINE int fragments_of(int layer) const { return across[layer] * across[layer + 1]; }
  int weight_fragments() const {
    return std::inner_product(across.begin(), across.begin() + layers, across.begin() + 1, 0);
  }
};

// Where one of a lane's two quads lies, given the number of its fragment among all the layers'.
struct WeightPlace {
  int layer = 0;
  int row;
  int column;

  __device__ WeightPlace(const PaddedNetwork& network, int fragment, int half, bool transposed) {
    for (; fragment >= network.fragments_of(layer); ++layer) fragment -= network.fragments_of(layer);
    const int across = network.across[transposed ? layer + 1 : layer];
    row = fragment / across * kFragmentSize + gemm::fragment_row(half);
    column = fragment % across * kFragmentSize + gemm::fragment_column();
  }
};

template <class T>
__global__ void pack_weights_kernel(const __grid_constant__ PaddedNetwork network,
                                    StoredFragment<T>* packed) {
  const bool transposed = blockIdx.y != 0;
  const int half = warp_id();
  const WeightPlace place(network, blockIdx.x, half, transposed);
  const int inputs = network.widths[place.layer];
  const T* weights = static_cast<const T*>(network.weights[place.layer]);
  gemm::Quad<float> values{};
  MYOP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int output = transposed ? place.column + i : place.row;
    const int input = transposed ? place.row : place.column + i;
    if (output < network.widths[place.layer + 1] && input < inputs)
      values[i] = cast<float>(weights[output * inputs + input]);
  }
  packed[(blockIdx.y * gridDim.x + blockIdx.x) * kWarpSize + lane_id()].fragment[half] =
      gemm::narrow<T>(values);
}

// [layers, outputs, inputs, lanes], and then if wanted the same of the transposes.
template <class T>
const StoredFragment<T>* pack_weights(Cuda cuda, const PaddedNetwork& network, bool with_transposes) {
  const dim3 grid(network.weight_fragments(), with_transposes ? 2 : 1);
  auto* packed = cuda.workspace.take<StoredFragment<T>>(grid.x * grid.y * kWarpSize);
  pack_weights_kernel<<<grid, 2 * kWarpSize, 0, cuda.stream>>>(network, packed);
  return packed;
}

}  // namespace myop::kernels::mlp
