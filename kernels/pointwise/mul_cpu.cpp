#include <algorithm>

#include "kernels/common/parallel.h"
#include "kernels/common/rows.h"
#include "kernels/pointwise/mul.h"
#include "kernels/pointwise/mul_math.h"

namespace myop::kernels {
namespace {

// A row of `a` times a row of `b`, or times its first element if kBroadcast.
template <bool kBroadcast, class T>
MYOP_INLINE void multiply_row(T* out, const T* a, const T* b, int64_t size) {
  const auto first = cast<Acc<T>>(*b);
  if constexpr (std::is_integral_v<T>) {
    // The compiler vectorises this, and at::vec's integer product may overflow.
    for (int64_t i = 0; i < size; ++i) out[i] = product(a[i], kBroadcast ? first : b[i]);
  } else {
    AnyRow<T>{size}.for_each_lanes([&](auto lanes, int64_t i) MYOP_INLINE_LAMBDA {
      using Value = typename decltype(lanes)::Value;
      lanes.store(out + i, product(lanes.load(a + i), kBroadcast ? Value(first) : lanes.load(b + i)));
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
  const auto row_of = [&](const MulOperand& operand) {
    int64_t offset = 0;
    for (int dim = 0; dim < args.dims; ++dim) offset += index[dim] * operand.strides[dim];
    return static_cast<const T*>(operand.data) + offset;
  };

  for (int64_t at = begin; at < end;) {
    const int64_t size = std::min(args.sizes[0] - index[0], end - at);
    T* out = static_cast<T*>(args.out) + at;
    if (args.b.strides[0] == 0) {
      multiply_row<true>(out, row_of(args.a), row_of(args.b), size);
    } else if (args.a.strides[0] == 0) {
      multiply_row<true>(out, row_of(args.b), row_of(args.a), size);
    } else {
      multiply_row<false>(out, row_of(args.a), row_of(args.b), size);
    }
    at += size;
    index[0] = 0;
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

}  // namespace myop::kernels
