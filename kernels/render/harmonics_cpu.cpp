// A direction in each vector lane. A tile's harmonics are transposed on their way to or from memory.
#include "kernels/common/cpu/matrix.h"
#include "kernels/common/cpu/parallel.h"
#include "kernels/render/harmonics_math.h"

namespace myop::kernels::render {
namespace {

constexpr int64_t kTileRows = 64;

template <class A>
void harmonics_in(const HarmonicsArgs& args, int64_t begin, int64_t end) {
  using V = Vec<A>;
  const LegendreSteps<A>& steps = kLegendreSteps<A>;
  const auto constant = [](A value) { return V(value); };
  const int64_t terms = int64_t{args.degree} * args.degree;
  Matrix<A> rows;
  Matrix<A> axes;
  Matrix<A> values;
  for (int64_t first = begin; first < end; first += kTileRows) {
    const int64_t count = std::min(kTileRows, end - first);
    const auto direction_at = [&](int64_t i) {
      return Direction<V>{V::loadu(axes[0] + i), V::loadu(axes[1] + i), V::loadu(axes[2] + i)};
    };
    rows.load_rows(args.dtype, args.directions, first, count, 3);
    axes.transpose(rows, count, 3);
    if (args.grad == nullptr) {
      values.resize(terms, count);
      for (int64_t i = 0; i < count; i += V::size()) {
        evaluate_harmonics(steps, args.degree, direction_at(i), constant,
                           [&](int index, const V& value) { value.store(values[index] + i); });
      }
      rows.transpose(values, terms, count);
      rows.store_rows(args.dtype, args.out, first, count, terms);
    } else {
      rows.load_rows(args.dtype, args.grad, first, count, terms);
      values.transpose(rows, count, terms);
      for (int64_t i = 0; i < count; i += V::size()) {
        const Direction<V> sum = harmonics_gradient(steps, args.degree, direction_at(i), constant,
                                                    [&](int index) { return V::loadu(values[index] + i); });
        for (int a = 0; a < 3; ++a) sum[a].store(axes[a] + i);
      }
      rows.transpose(axes, 3, count);
      rows.store_rows(args.dtype, args.out, first, count, 3);
    }
  }
}

}  // namespace

template <>
void harmonics(ThisCpu, const HarmonicsArgs& args) {
  parallel_for(args.count, 3 + args.degree * args.degree, [&](int64_t begin, int64_t end) {
    args.dtype == DType::kFloat64 ? harmonics_in<double>(args, begin, end)
                                  : harmonics_in<float>(args, begin, end);
  });
}

}  // namespace myop::kernels::render
