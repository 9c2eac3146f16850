// A warp's rows of activations, in its registers.
#pragma once

#include "kernels/common/cuda/pack.cuh"
#include "kernels/mlp/activation.cuh"
#include "kernels/mlp/weights.cuh"

namespace myop::kernels::mlp {

// kHeight by at most kWidth fragments. Loops are unrolled to that width and leave early, so that one kernel
// serves any layers.
template <class T, int kHeight, int kWidth>
struct Tile {
  static constexpr int kRows = kHeight * kFragmentSize;

  std::array<std::array<Fragment<T>, kHeight>, kWidth> fragments;
  int width;

  // Calls body(fragment, its place down, its place across).
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) {
    MYOP_UNROLL
    for (int across = 0; across < kWidth; ++across) {
      if (across >= width) break;
      MYOP_UNROLL
      for (int down = 0; down < kHeight; ++down) body(fragments[across][down], down, across);
    }
  }

  // From an array [rows, columns], with zeros beyond its ends. kRepeat gives the last row for the rows
  // beyond.
  template <bool kRepeat = false>
  __device__ __forceinline__ void load(const void* array, int64_t first_row, int64_t rows, int columns) {
    if (kRepeat) first_row = std::min(first_row, rows - 1);
    fragments = {};
    width = ceil_div(columns, int{kFragmentSize});
    const T* first = static_cast<const T*>(array) + first_row * columns;
    if (columns % 4 == 0) {
      for_each_quad<kRepeat>(rows - first_row, columns, [&](Quad<T>& quad, int offset, int) {
        const auto bits = __ldcs(reinterpret_cast<const Bits<sizeof(quad)>*>(first + offset));
        memcpy(&quad, &bits, sizeof(quad));
      });
    } else {
      for_each_quad<kRepeat>(rows - first_row, columns, [&](Quad<T>& quad, int offset, int count) {
        Bits<sizeof(T)> elements[4]{};
        MYOP_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i < count) elements[i] = __ldg(reinterpret_cast<const Bits<sizeof(T)>*>(first + offset + i));
        }
        memcpy(&quad, elements, sizeof(quad));
      });
    }
  }

  __device__ __forceinline__ void store(void* array, int64_t first_row, int64_t rows, int columns) {
    T* first = static_cast<T*>(array) + first_row * columns;
    if (columns % 4 == 0) {
      for_each_quad<false>(rows - first_row, columns, [&](const Quad<T>& quad, int offset, int) {
        *reinterpret_cast<Quad<T>*>(first + offset) = quad;
      });
    } else {
      for_each_quad<false>(rows - first_row, columns, [&](const Quad<T>& quad, int offset, int count) {
        T elements[4];
        memcpy(elements, &quad, sizeof(quad));
        MYOP_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i < count) first[offset + i] = elements[i];
        }
      });
    }
  }

  // Becomes its product with the transpose of `weights`, which are [outputs, width] fragments.
  __device__ __forceinline__ void multiply(const StoredFragment<T>* __restrict__ weights, int outputs) {
    const auto inputs = fragments;
    weights += lane_id();
    MYOP_UNROLL
    for (int output = 0; output < kWidth; ++output) {
      if (output >= outputs) break;
      std::array<Fragment<float>, kHeight> sums{};
      // Two at a time, so that their loads overlap.
      MYOP_UNROLL
      for (int input = 0; input < kWidth; input += 2) {
        if (input >= width) break;
        const bool both = input + 1 < width;
        const StoredFragment<T> first = weights[input * kWarpSize];
        const StoredFragment<T> second = weights[(both ? input + 1 : input) * kWarpSize];
        add_products(sums, inputs[input], first.fragment);
        if (both) add_products(sums, inputs[input + 1], second.fragment);
      }
      weights += width * kWarpSize;
      MYOP_UNROLL
      for (int down = 0; down < kHeight; ++down)
        fragments[output][down] = {gemm::narrow<T>(sums[down][0]), gemm::narrow<T>(sums[down][1])};
    }
    width = outputs;
  }

  __device__ __forceinline__ void activate(Activation activation) {
    if (activation == Activation::kRelu) {
      for_each([](Fragment<T>& x, int, int) { x = {gated(x[0], x[0]), gated(x[1], x[1])}; });
    } else if (activation != Activation::kNone) {
      for_each([&](Fragment<T>& x, int, int) {
        x = {smooth_activation(activation, x[0]), smooth_activation(activation, x[1])};
      });
    }
  }

  // From the gradient to an activation's results, which result_at(down, across) gives, to that to its inputs.
  template <class ResultAt>
  __device__ __forceinline__ void activation_backward(Activation activation, const ResultAt& result_at) {
    if (activation == Activation::kRelu) {
      for_each([&](Fragment<T>& grad, int down, int across) {
        const Fragment<T> y = result_at(down, across);
        grad = {gated(grad[0], y[0]), gated(grad[1], y[1])};
      });
    } else if (activation != Activation::kNone) {
      for_each([&](Fragment<T>& grad, int down, int across) {
        const Fragment<T> y = result_at(down, across);
        grad = {smooth_backward(activation, grad[0], y[0]), smooth_backward(activation, grad[1], y[1])};
      });
    }
  }

 private:
  __device__ __forceinline__ static void add_products(std::array<Fragment<float>, kHeight>& sums,
                                                      const std::array<Fragment<T>, kHeight>& inputs,
                                                      const Fragment<T>& weights) {
    MYOP_UNROLL
    for (int down = 0; down < kHeight; ++down) gemm::multiply_add(sums[down], inputs[down], weights);
  }

  // Calls body(quad, its offset, how many columns are left) for those within an array's last rows.
  template <bool kRepeat, class Body>
  __device__ __forceinline__ void for_each_quad(int64_t rows_left, int columns, const Body& body) {
    const int rows = static_cast<int>(std::clamp<int64_t>(rows_left, 0, int{kRows}));
    for_each([&](Fragment<T>& fragment, int down, int across) {
      const int column = across * kFragmentSize + gemm::fragment_column();
      MYOP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int wanted = down * kFragmentSize + gemm::fragment_row(half);
        const int row = kRepeat ? min(wanted, rows - 1) : wanted;
        if ((kRepeat || row < rows) && column < columns)
          body(fragment[half], row * columns + column, columns - column);
      }
    });
  }
};

// Calls `body`, a lambda of the form []<class T, int kWidth>() {...}, with a width that holds every layer.
template <class Body>
void dispatch_tile(const Network& network, const Body& body) {
  constexpr int kWide = kMaxLayerWidth / kFragmentSize;
  const int widest = *std::max_element(network.widths.begin(), network.widths.begin() + network.layers + 1);
  dispatch_floating(network.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<T, double>) {
      throw std::logic_error("myop: the fused MLP has no CUDA kernel for float64");
    } else if (widest > kMaxLayerWidth / 2) {
      body.template operator()<T, kWide>();
    } else {
      body.template operator()<T, kWide / 2>();
    }
  });
}

}  // namespace myop::kernels::mlp
