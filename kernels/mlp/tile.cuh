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
      MYOP_UNROLL
      for (int down = 0; down < kHeight; ++down) body(fragments[across][down], down, across);
      if (ends_at(across + 1, width)) break;
    }
  }

  // From an array [rows, columns], with zeros beyond its ends. kRepeat gives the last row for the rows
  // beyond.
  template <bool kRepeat = false>
  __device__ __forceinline__ void load(const void* array, int64_t first_row, int64_t rows, int columns) {
    if (kRepeat) first_row = std::min(first_row, rows - 1);
    fragments = {};
    width = fragments_for(columns);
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

  // Starts to bring rows of an array into the L2 cache. A warp would otherwise wait for memory once in a
  // tile, with too few others to fill the time.
  __device__ __forceinline__ static void prefetch(const void* array, int64_t first_row, int64_t rows,
                                                  int columns) {
    constexpr int kLine = 128 / sizeof(T);
    if (first_row + kRows > rows) return;
    const T* first = static_cast<const T*>(array) + first_row * columns;
    MYOP_KEEP_LOOP
    for (int i = lane_id() * kLine; i < kRows * columns; i += kWarpSize * kLine) ptx::prefetch_l2(first + i);
  }

  // Becomes the activation of its product with the transpose of `weights`, which are [outputs, width]
  // fragments.
  __device__ __forceinline__ void apply(const StoredFragment<T>* weights, int outputs,
                                        Activation activation) {
    const float minimum = activation == Activation::kRelu ? 0 : -INFINITY;
    // No load moves ahead of a branch, so the largest layers get a copy that has none.
    if (sizeof(T) == 2 && kWidth == kMaxAcross && width == kWidth && outputs == kWidth) {
      multiply<kWidth>(weights + lane_id(), kWidth, minimum);
    } else {
      multiply<kWidth>(weights + lane_id(), outputs, minimum);
    }
    width = outputs;
    if (activation == Activation::kRelu || activation == Activation::kNone) return;
    for_each([&](Fragment<T>& x, int, int) {
      x = {smooth_activation(activation, x[0]), smooth_activation(activation, x[1])};
    });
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
  template <int kInputs>
  __device__ __forceinline__ void multiply(const StoredFragment<T>* __restrict__ weights, int outputs,
                                           float minimum) {
    if constexpr (kInputs > 1) {
      if (width < kInputs) return multiply<kInputs / 2>(weights, outputs, minimum);
    }
    const auto inputs = fragments;
    MYOP_UNROLL
    for (int output = 0; output < kWidth; ++output) {
      std::array<Fragment<float>, kHeight> sums{};
      MYOP_UNROLL
      for (int input = 0; input < kInputs; ++input) {
        const StoredFragment<T> weight = weights[(output * kInputs + input) * kWarpSize];
        MYOP_UNROLL
        for (int down = 0; down < kHeight; ++down)
          gemm::multiply_add(sums[down], inputs[input][down], weight.fragment);
      }
      MYOP_UNROLL
      for (int down = 0; down < kHeight; ++down) {
        fragments[output][down] = {narrow_at_least<T>(sums[down][0], minimum),
                                   narrow_at_least<T>(sums[down][1], minimum)};
      }
      if (ends_at(output + 1, outputs)) break;
    }
  }

  // Only a power of two needs the comparison.
  __device__ __forceinline__ static bool ends_at(int count, int end) {
    return (count & (count - 1)) == 0 && count == end;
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
  const int widest = *std::max_element(network.widths.begin(), network.widths.begin() + network.layers + 1);
  dispatch_floating(network.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<T, double>) {
      throw std::logic_error("myop: the fused MLP has no CUDA kernel for float64");
    } else if (widest > kMaxLayerWidth / 2) {
      body.template operator()<T, kMaxAcross>();
    } else {
      body.template operator()<T, kMaxAcross / 2>();
    }
  });
}

}  // namespace myop::kernels::mlp
