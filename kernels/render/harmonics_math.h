// A harmonic of band l and order m is a polynomial in z, times the real or the imaginary part of
// (x + i y)^|m|. Both follow from recurrences. Number is a scalar, a vector of them, or a tensor.
#pragma once

#include <array>
#include <numbers>

#include "kernels/common/inline.h"
#include "kernels/render/harmonics.h"

namespace myop::kernels::render {

// Newton's method, since std::sqrt is not constexpr.
constexpr double square_root(double value) {
  double root = value;
  for (int step = 0; step < 16; ++step) root = (root + value / root) / 2;
  return root;
}

// The polynomials in z, normalised: P[l] = rise z P[l - 1] - fall P[l - 2], where P[m] is its rise.
template <class A>
struct LegendreSteps {
  using Table = std::array<std::array<A, kMaxDegree>, kMaxDegree>;  // [m, l]
  Table rise{};
  Table fall{};

  constexpr LegendreSteps() {
    double first = std::numbers::inv_sqrtpi / 2;
    for (int m = 0; m < kMaxDegree; ++m) {
      // The sign is Condon and Shortley's, and a real harmonic of an order above 0 has a factor of sqrt(2).
      if (m > 0) first *= -square_root((m == 1 ? 2 : 1) * (2 * m + 1.) / (2 * m));
      rise[m][m] = static_cast<A>(first);
      const auto factor = [m](int l) { return square_root((4. * l * l - 1) / (l * l - m * m)); };
      for (int l = m + 1; l < kMaxDegree; ++l) {
        rise[m][l] = static_cast<A>(factor(l));
        if (l > m + 1) fall[m][l] = static_cast<A>(factor(l) / factor(l - 1));
      }
    }
  }
};

template <class A>
constexpr LegendreSteps<A> kLegendreSteps;

template <class Number>
using Direction = std::array<Number, 3>;

// Calls visit(index, polynomial, its derivative by z, part, its derivatives by x and y) for each harmonic.
// constant(A) makes a Number.
template <class Number, class A, class Constant, class Visit>
MYOP_INLINE void for_each_harmonic(const LegendreSteps<A>& steps, int degree,
                                   const Direction<Number>& direction, const Constant& constant,
                                   const Visit& visit) {
  const auto& [x, y, z] = direction;
  const Number zero = constant(A{0});
  Number real = constant(A{1});
  Number imaginary = zero;
  // Their derivatives by x. Those by y follow, since the power is holomorphic.
  Number real_by_x = zero;
  Number imaginary_by_x = zero;
  MYOP_UNROLL
  for (int m = 0; m < kMaxDegree; ++m) {
    if (m >= degree) break;
    if (m > 0) {
      real_by_x = constant(static_cast<A>(m)) * real;
      imaginary_by_x = constant(static_cast<A>(m)) * imaginary;
      const Number next = m == 1 ? x : real * x - imaginary * y;
      imaginary = m == 1 ? y : real * y + imaginary * x;
      real = next;
    }
    std::array<Number, 2> values{constant(steps.rise[m][m]), zero};  // of bands l and l - 1
    std::array<Number, 2> slopes{zero, zero};
    MYOP_UNROLL
    for (int l = m; l < kMaxDegree; ++l) {
      if (l >= degree) break;
      if (l > m) {
        const Number rise = constant(steps.rise[m][l]);
        const Number fall = constant(steps.fall[m][l]);
        slopes = {rise * (values[0] + z * slopes[0]) - fall * slopes[1], slopes[0]};
        values = {rise * z * values[0] - fall * values[1], values[0]};
      }
      visit(l * l + l + m, values[0], slopes[0], real, real_by_x, zero - imaginary_by_x);
      if (m > 0) visit(l * l + l - m, values[0], slopes[0], imaginary, imaginary_by_x, real_by_x);
    }
  }
}

// Calls store(index, harmonic).
template <class Number, class A, class Constant, class Store>
MYOP_INLINE void evaluate_harmonics(const LegendreSteps<A>& steps, int degree,
                                    const Direction<Number>& direction, const Constant& constant,
                                    const Store& store) {
  for_each_harmonic(steps, degree, direction, constant,
                    [&](int index, const Number& polynomial, const Number&, const Number& part, const Number&,
                        const Number&) MYOP_INLINE_LAMBDA { store(index, polynomial * part); });
}

// grad_at(index) is the gradient to a harmonic.
template <class Number, class A, class Constant, class GradAt>
MYOP_INLINE Direction<Number> harmonics_gradient(const LegendreSteps<A>& steps, int degree,
                                                 const Direction<Number>& direction, const Constant& constant,
                                                 const GradAt& grad_at) {
  Direction<Number> sum{constant(A{0}), constant(A{0}), constant(A{0})};
  for_each_harmonic(steps, degree, direction, constant,
                    [&](int index, const Number& polynomial, const Number& by_z, const Number& part,
                        const Number& by_x, const Number& by_y) MYOP_INLINE_LAMBDA {
                      const Number grad = grad_at(index);
                      const Number scaled = grad * polynomial;
                      sum = {sum[0] + scaled * by_x, sum[1] + scaled * by_y, sum[2] + grad * by_z * part};
                    });
  return sum;
}

}  // namespace myop::kernels::render
