// Each warp takes its own rows through all the layers, and waits for no other.
#include "kernels/mlp/tile.cuh"

namespace myop::kernels::mlp {
namespace {

constexpr int kWarps = 4;

// Two fragments down halve the loads of the weights. float32 has no registers for that, and no need.
template <class T, int kWidth>
using ForwardTile = Tile<T, sizeof(T) == 2 ? 2 : 1, kWidth>;

// As many as leave a tile its registers.
template <class T, int kWidth>
constexpr int kBlocksPerSm = kWidth == kMaxAcross ? 2
                             : sizeof(T) == 2     ? 4
                                                  : 3;

template <class T, int kWidth>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm<T, kWidth>)
    forward_kernel(const __grid_constant__ PaddedNetwork network,
                   const StoredFragment<T>* __restrict__ weights, void* out) {
  ForwardTile<T, kWidth> tile;
  const int64_t stride = int64_t{gridDim.x} * kWarps * tile.kRows;
  for (int64_t row = global_thread() / kWarpSize * tile.kRows; row < network.rows; row += stride) {
    tile.load(network.input, row, network.rows, network.widths[0]);
    tile.prefetch(network.input, row + stride, network.rows, network.widths[0]);
    const StoredFragment<T>* own = weights;
    MYOP_KEEP_LOOP
    for (int layer = 0; layer < network.layers; ++layer) {
      tile.apply(own, network.across[layer + 1], network.activation(layer));
      own += network.fragments_of(layer) * kWarpSize;
    }
    tile.store(out, row, network.rows, network.widths[network.layers]);
  }
}

}  // namespace

template <>
void forward(Cuda cuda, const Network& given, void* out) {
  const PaddedNetwork network(given);
  dispatch_tile(network, [&]<class T, int kWidth>() {
    const auto* weights = pack_weights<T>(cuda, network, /*with_transposes=*/false);
    const auto kernel = forward_kernel<T, kWidth>;
    const int blocks =
        persistent_blocks(kernel, ceil_div<int64_t>(network.rows, kWarps * ForwardTile<T, kWidth>::kRows),
                          kWarps * kWarpSize, 0);
    kernel<<<blocks, kWarps * kWarpSize, 0, cuda.stream>>>(network, weights, out);
  });
}

}  // namespace myop::kernels::mlp
