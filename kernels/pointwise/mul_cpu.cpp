#include <algorithm>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/rows.h"
#include "kernels/pointwise/mul.h"
#include "kernels/pointwise/mul_math.h"

namespace myop::kernels::pointwise {
namespace {

// Some rows of an operand, `step` apart.
template <class T>
struct Operand {
  const T* data;
  int64_t step;
};

// Rows of `a` times rows of `b`, or times their first elements if kBroadcast.
template <bool kBroadcast, class T>
void multiply_rows(T* out, Operand<T> a, Operand<T> b, int64_t rows, int64_t size) {
  const auto for_each_row = [=](const auto& body) MYOP_INLINE_LAMBDA {
    for (int64_t row = 0; row < rows; ++row)
      body(out + row * size, a.data + row * a.step, b.data + row * b.step);
  };
  if constexpr (std::is_integral_v<T>) {
    // The compiler vectorises this, and at::vec's integer product may overflow.
    for_each_row([=](T* to, const T* left, const T* right) MYOP_INLINE_LAMBDA {
      const T first = *right;
      for (int64_t i = 0; i < size; ++i) to[i] = product(left[i], kBroadcast ? first : right[i]);
    });
  } else {
    dispatch_row<T>(size, [&](const auto row) MYOP_INLINE_LAMBDA {
      for_each_row([=](T* to, const T* left, const T* right) MYOP_INLINE_LAMBDA {
        const auto first = cast<Acc<T>>(*right);
        row.for_each_lanes([=](auto lanes, int64_t i) MYOP_INLINE_LAMBDA {
          using Value = typename decltype(lanes)::Value;
          lanes.store(to + i,
                      product(lanes.load(left + i), kBroadcast ? Value(first) : lanes.load(right + i)));
        });
      });
    });
  }
}

template <class T>
void multiply_range(const MulArgs& args, int64_t begin, int64_t end) {
  std::array<int64_t, kMaxMulDims> index{};
  int64_t rest = begin;
  for (int dim = 0; dim < args.dims; ++dim) {
    index[dim] = rest % args.sizes[dim];
    rest /= args.sizes[dim];
  }
  const auto rows_of = [&](const MulOperand& operand) {
    int64_t offset = 0;
    for (int dim = 0; dim < args.dims; ++dim) offset += index[dim] * operand.strides[dim];
    return Operand<T>{static_cast<const T*>(operand.data) + offset, operand.strides[1]};
  };

  for (int64_t at = begin; at < end;) {
    const int64_t size = std::min(args.sizes[0] - index[0], end - at);
    // Rows may be short, so the whole ones along the second dimension are taken together.
    const bool whole = args.dims > 1 && size == args.sizes[0];
    const int64_t rows = whole ? std::min(args.sizes[1] - index[1], (end - at) / size) : 1;
    T* out = static_cast<T*>(args.out) + at;
    if (args.b.strides[0] == 0) {
      multiply_rows<true>(out, rows_of(args.a), rows_of(args.b), rows, size);
    } else if (args.a.strides[0] == 0) {
      multiply_rows<true>(out, rows_of(args.b), rows_of(args.a), rows, size);
    } else {
      multiply_rows<false>(out, rows_of(args.a), rows_of(args.b), rows, size);
    }
    at += rows * size;
    index[0] = 0;
    index[1] += rows - 1;
    for (int dim = 1; dim < args.dims && ++index[dim] == args.sizes[dim]; ++dim) index[dim] = 0;
  }
}

}  // namespace

template <>
void mul(ThisCpu, const MulArgs& args) {
  dispatch_number(args.dtype, [&]<class T>() {
    parallel_for(args.count, 1, [&](int64_t begin, int64_t end) { multiply_range<T>(args, begin, end); });
  });
}

}  // namespace myop::kernels::pointwise
