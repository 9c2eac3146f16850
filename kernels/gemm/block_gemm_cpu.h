// A GEMM of cache-sized blocks in the accumulator type. For features in bfloat16 the operands are rounded to
// that, in VNNI pairs, where the processor multiplies those faster.
#pragma once

#include "kernels/common/cpu/matrix.h"
#include "kernels/gemm/blas.h"

namespace myop::kernels::gemm {
inline namespace CPU_CAPABILITY {

template <class T>
class BlockGemm {
  using A = Acc<T>;
  static constexpr bool kMayPair = std::is_same_v<T, BFloat16> && std::is_same_v<ThisCpu, Cpu<Isa::kAvx512>>;

 public:
  // How many steps of K an element of a prepared operand holds.
  int64_t k_per_element() const { return paired_ ? 2 : 1; }

  // These ready an operand in place. Its rows must be padded with zeros.
  void prepare_left([[maybe_unused]] const Matrix<A>& left, [[maybe_unused]] int64_t rows) const {
    if constexpr (kMayPair) {
      const int64_t stride = left.stride();
      for (int64_t row = 0; paired_ && row < rows; ++row) {
        A* values = left[row];
        for (int64_t c = 0; c < stride; c += 2 * kLanes) {
          const Vec<A> second = c + kLanes < stride ? Vec<A>::loadu(values + c + kLanes) : Vec<A>(0);
          const auto [even, odd] = at::vec::deinterleave2(Vec<A>::loadu(values + c), second);
          pair(even, odd).store(values + c / 2);
        }
      }
    }
  }

  void prepare_right([[maybe_unused]] const Matrix<A>& right, [[maybe_unused]] int64_t rows) const {
    if constexpr (kMayPair) {
      const int64_t stride = right.stride();
      for (int64_t row = 0; paired_ && row < rows; row += 2) {
        const A* even = right[row];
        A* to = right[row / 2];
        for (int64_t c = 0; c < stride; c += kLanes)
          pair(Vec<A>::loadu(even + c), row + 1 < rows ? Vec<A>::loadu(even + stride + c) : Vec<A>(0))
              .store(to + c);
      }
    }
  }

  void multiply(bool add, MatrixView<A> out, MatrixView<A> left, MatrixView<A> right, GemmSize size) const {
    if constexpr (kMayPair) {
      if (paired_)
        return block_gemm_vnni(add, out, left, right,
                               {size.rows, size.columns, ceil_div(size.inner, k_per_element())});
    }
    block_gemm(add, out, left, right, size);
  }

 private:
  static constexpr int64_t kLanes = Vec<A>::size();

  // A NaN that came from bfloat16 has no low bits, so rounding cannot carry it over into a number.
  MYOP_INLINE static Vec<float> pair(const Vec<float>& low, const Vec<float>& high) {
    using Words = Vec<int32_t>;
    const auto rounded = [](const Vec<float>& values) {
      return at::vec::cast<int32_t>(values) + Words(0x8000);
    };
    return at::vec::cast<float>(((rounded(low) >> Words(16)) & Words(0xffff)) |
                                (rounded(high) & Words(~0xffff)));
  }

  bool paired_ = kMayPair && has_vnni_gemm();
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::gemm
