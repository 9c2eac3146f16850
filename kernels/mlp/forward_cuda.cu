// Each warp takes its own rows through all the layers, and waits for no other.
#include "kernels/mlp/tile.cuh"

namespace myop::kernels::mlp {
namespace {

constexpr int kWarps = 4;

// Two fragments down halve the loads of the weights. float32 has no registers for that, and no need.
template <class T, int kWidth>
using ForwardTile = Tile<T, sizeof(T) == 2 ? 2 : 1, kWidth>;

template <class T, int kWidth>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    forward_kernel(const __grid_constant__ Network network, const StoredFragment<T>* __restrict__ weights,
                   void* out) {
  ForwardTile<T, kWidth> tile;
  const int64_t first_row = global_thread() / kWarpSize * tile.kRows;
  if (first_row >= network.rows) return;
  tile.load(network.input, first_row, network.rows, network.widths[0]);
  MYOP_KEEP_LOOP
  for (int layer = 0; layer < network.layers; ++layer) {
    tile.multiply(weights, fragments_across(network, layer + 1));
    tile.activate(network.activation(layer));
    weights += fragments_of(network, layer) * kWarpSize;
  }
  tile.store(out, first_row, network.rows, network.widths[network.layers]);
}

}  // namespace

template <>
void forward(Cuda cuda, const Network& network, void* out) {
  dispatch_tile(network, [&]<class T, int kWidth>() {
    const auto* weights = pack_weights<T>(cuda, network, /*with_transposes=*/false);
    const unsigned blocks = blocks_for(network.rows, kWarps * ForwardTile<T, kWidth>::kRows);
    forward_kernel<T, kWidth><<<blocks, kWarps * kWarpSize, 0, cuda.stream>>>(network, weights, out);
  });
}

}  // namespace myop::kernels::mlp
