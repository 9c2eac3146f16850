// The weighted sum of one ray's colours, and its gradients.
#pragma once

#include "kernels/common/cpu/rows.h"

namespace myop::kernels::render {
inline namespace CPU_CAPABILITY {

// Calls body(channels), where a few are a constant, so that loops over the samples can be vectorised.
template <class Body>
void dispatch_channels(int64_t channels, const Body& body) {
  if (channels == 1) return body(std::integral_constant<int64_t, 1>{});
  if (channels == 3) return body(std::integral_constant<int64_t, 3>{});
  body(channels);
}

// The sum of term(i) over [from, to), as four that do not wait for each other.
template <class Value, class Term>
MYOP_INLINE Value sum_of(int64_t from, int64_t to, const Term& term) {
  std::array<Value, 4> sums{Value(0), Value(0), Value(0), Value(0)};
  for (; from + 4 <= to; from += 4) {
    MYOP_UNROLL
    for (int k = 0; k < 4; ++k) sums[k] += term(from + k);
  }
  for (; from < to; ++from) sums[0] += term(from);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <class A>
void blend_colors(const A* weights, const A* colors, int64_t count, int64_t channels, A* color) {
  AnyRow<A>{channels}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
    using Value = typename decltype(lanes)::Value;
    lanes.store(color + c, sum_of<Value>(0, count, [&](int64_t i) MYOP_INLINE_LAMBDA {
                  return Value(weights[i]) * lanes.load(colors + i * channels + c);
                }));
  });
}

// Adds what the colours give to the grad_weights of one ray's samples, and writes their gradient if that is
// wanted.
template <class A>
void colors_backward(const A* grad, const A* colors, const A* weights, int64_t count, int64_t any_channels,
                     A* __restrict grad_weights, A* __restrict grad_colors) {
  dispatch_channels(any_channels, [&](const auto channels) {
    if constexpr (std::is_integral_v<decltype(channels)>) {
      dispatch_row<A>(channels, [&](const auto row) {
        for (int64_t i = 0; i < count; ++i) {
          grad_weights[i] += dot_rows(row, std::array{colors + i * channels}, grad)[0];
          if (grad_colors == nullptr) continue;
          row.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
            lanes.store(grad_colors + i * channels + c,
                        lanes.load(grad + c) * typename decltype(lanes)::Value(weights[i]));
          });
        }
      });
    } else {
      std::array<A, decltype(channels)::value> factors{};
      std::copy_n(grad, factors.size(), factors.begin());
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t c = 0; c < channels; ++c) grad_weights[i] += factors[c] * colors[i * channels + c];
      }
      for (int64_t i = 0; i < (grad_colors == nullptr ? 0 : count); ++i) {
        for (int64_t c = 0; c < channels; ++c) grad_colors[i * channels + c] = factors[c] * weights[i];
      }
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::render
