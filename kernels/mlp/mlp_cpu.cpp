// A thread takes a tile of rows through all the layers while it is in the cache, in the accumulator type.
#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/gemm/microkernel_cpu.h"
#include "kernels/mlp/activation_cpu.h"

namespace myop::kernels::mlp {
namespace {

constexpr int64_t kTileRows = 64;
// The weights' gradient is summed in parts that follow from the rows alone, and not from the threads.
constexpr int64_t kMaxParts = 64;
constexpr int64_t kMinPartRows = 8 * kTileRows;

template <class A>
struct Layers {
  const Network& network;
  PerLayer<Matrix<A>> weights;
  PerLayer<Matrix<A>> transposes;
  int64_t work_per_row = 0;

  explicit Layers(const Network& network) : network(network) {
    for (int layer = 0; layer < network.layers; ++layer) {
      const int64_t inputs = network.widths[layer];
      const int64_t outputs = network.widths[layer + 1];
      weights[layer].load_rows(network.dtype, network.weights[layer], 0, outputs, inputs);
      transposes[layer].transpose(weights[layer], outputs, inputs);
      work_per_row += ceil_div<int64_t>(inputs * outputs, Vec<A>::size());
    }
  }

  void apply(int layer, const Matrix<A>& input, Matrix<A>& result, int64_t rows) const {
    result.resize(rows, network.widths[layer + 1]);
    gemm::small_gemm<false>(result.rows(), gemm::StridedView<A>::of(input), transposes[layer].rows(), rows,
                            network.widths[layer]);
    activate(network.activation(layer), result[0], rows * result.stride());
  }
};

template <class A>
void forward_in(const Network& network, void* out) {
  const Layers<A> layers(network);
  const int64_t tiles = ceil_div(network.rows, kTileRows);
  parallel_for(tiles, kTileRows * layers.work_per_row, [&](int64_t begin, int64_t end) {
    Matrix<A> tile;
    Matrix<A> next;
    for (int64_t first = begin * kTileRows; first < end * kTileRows; first += kTileRows) {
      const int64_t rows = std::min(kTileRows, network.rows - first);
      tile.load_rows(network.dtype, network.input, first, rows, network.widths[0]);
      for (int layer = 0; layer < network.layers; ++layer) {
        layers.apply(layer, tile, next, rows);
        std::swap(tile, next);
      }
      tile.store_rows(network.dtype, out, first, rows, network.widths[network.layers]);
    }
  });
}

// Adds what some rows give to the weights' gradients in `sums`, if any is wanted.
template <class A>
void backward_of_part(const Layers<A>& layers, const void* grads, const Gradients& out, int64_t begin,
                      int64_t end, PerLayer<Matrix<A>>& sums) {
  const Network& network = layers.network;
  const auto& widths = network.widths;
  const bool to_weights = out.weights[0] != nullptr;
  for (int layer = 0; to_weights && layer < network.layers; ++layer)
    sums[layer].resize_to_zeros(widths[layer + 1], widths[layer]);

  std::array<Matrix<A>, kMaxLayers + 1> activations;
  Matrix<A> grad;
  Matrix<A> next;
  const int recomputed = network.layers - (network.output_activation == Activation::kNone ? 1 : 0);
  for (int64_t first = begin; first < end; first += kTileRows) {
    const int64_t rows = std::min(kTileRows, end - first);
    activations[0].load_rows(network.dtype, network.input, first, rows, widths[0]);
    for (int layer = 0; layer < recomputed; ++layer)
      layers.apply(layer, activations[layer], activations[layer + 1], rows);

    grad.load_rows(network.dtype, grads, first, rows, widths[network.layers]);
    for (int layer = network.layers - 1; layer >= 0; --layer) {
      activation_backward(network.activation(layer), grad[0], activations[layer + 1][0],
                          rows * grad.stride());
      if (to_weights) {
        gemm::small_gemm<true>(sums[layer].rows(), gemm::StridedView<A>::transposed(grad),
                               activations[layer].rows(), widths[layer + 1], rows);
      }
      if (layer == 0 && out.input == nullptr) break;
      next.resize(rows, widths[layer]);
      gemm::small_gemm<false>(next.rows(), gemm::StridedView<A>::of(grad), layers.weights[layer].rows(), rows,
                              widths[layer + 1]);
      std::swap(grad, next);
    }
    if (out.input != nullptr) grad.store_rows(network.dtype, out.input, first, rows, widths[0]);
  }
}

template <class A>
void backward_in(const Network& network, const void* grad, const Gradients& out) {
  const Layers<A> layers(network);
  const int64_t part_rows = std::max(ceil_div(network.rows, kMaxParts * kTileRows) * kTileRows, kMinPartRows);
  std::vector<PerLayer<Matrix<A>>> parts(ceil_div(network.rows, part_rows));
  parallel_queue(std::ssize(parts), 3 * network.rows * layers.work_per_row, [&](int64_t part) {
    const int64_t begin = part * part_rows;
    backward_of_part(layers, grad, out, begin, std::min(begin + part_rows, network.rows), parts[part]);
  });

  for (int layer = 0; out.weights[0] != nullptr && layer < network.layers; ++layer) {
    const Matrix<A>& total = parts[0][layer];
    const int64_t outputs = network.widths[layer + 1];
    for (size_t part = 1; part < parts.size(); ++part)
      std::transform(total[0], total[outputs], parts[part][layer][0], total[0], std::plus());
    total.store_rows(network.dtype, out.weights[layer], 0, outputs, network.widths[layer]);
  }
}

}  // namespace

template <>
void forward(ThisCpu, const Network& network, void* out) {
  network.dtype == DType::kFloat64 ? forward_in<double>(network, out) : forward_in<float>(network, out);
}

template <>
void backward(ThisCpu, const Network& network, const void* grad, const Gradients& out) {
  network.dtype == DType::kFloat64 ? backward_in<double>(network, grad, out)
                                   : backward_in<float>(network, grad, out);
}

}  // namespace myop::kernels::mlp
