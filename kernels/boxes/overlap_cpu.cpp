#include "kernels/boxes/overlap.h"
#include "kernels/boxes/overlap_gradient_math.h"
#include "kernels/boxes/shape_list.h"
#include "kernels/common/parallel.h"

namespace myop::kernels {
namespace {

constexpr int64_t kWorkPerPair = 128;

// Calls body(row, its box, the boxes of the columns), on several threads.
template <class Real, class Body>
void for_each_row(const BoxPairs<Real>& pairs, const Body& body) {
  ShapeList<Cuboid<Real>> columns;
  for (int64_t i = 0; i < pairs.columns; ++i)
    columns.add(Cuboid<Real>::read(pairs.b + i * kBoxValues, pairs.flat));
  parallel_for(pairs.rows, pairs.columns + kWorkPerPair, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      body(row, Cuboid<Real>::read(pairs.a + row * kBoxValues, pairs.flat), columns);
    }
  });
}

}  // namespace

template <class Backend, class Real>
void box_iou(Backend, const BoxPairs<Real>& pairs, Real* out, Workspace&) {
  if (pairs.aligned) {
    return parallel_for(pairs.rows, kWorkPerPair, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        out[i] = iou_of_values(pairs.a + i * kBoxValues, pairs.b + i * kBoxValues, pairs.flat);
      }
    });
  }
  for_each_row(pairs, [&](int64_t row, const Cuboid<Real>& box, const auto& columns) {
    Real* line = out + row * pairs.columns;
    std::fill_n(line, pairs.columns, 0);
    columns.any_overlap(
        box, 0, [](int64_t) { return true; },
        [&](int64_t column, Real overlap) {
          line[column] = overlap;
          return false;
        });
  });
}

template <class Backend, class Real>
void box_iou_backward(Backend, const BoxPairs<Real>& pairs, const Real* grad, bool transposed, Real* out,
                      Workspace&) {
  if (pairs.aligned) {
    return parallel_for(pairs.rows, kWorkPerPair, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i * kBoxValues;
        gradient_of_values(out + first, grad[i], pairs.a + first, pairs.b + first, pairs.flat);
      }
    });
  }
  for_each_row(pairs, [&](int64_t row, const Cuboid<Real>& box, const auto& columns) {
    BoxGradient sum{};
    columns.any_near(box, 0, [&](int64_t column) {
      const Real scale = grad[transposed ? column * pairs.rows + row : row * pairs.columns + column];
      if (scale != 0) add_iou_gradient(sum, scale, box.widened(), columns[column].widened(), pairs.flat);
      return false;
    });
    store_gradient(out + row * kBoxValues, sum);
  });
}

template void box_iou(ThisCpu, const BoxPairs<float>&, float*, Workspace&);
template void box_iou(ThisCpu, const BoxPairs<double>&, double*, Workspace&);
template void box_iou_backward(ThisCpu, const BoxPairs<float>&, const float*, bool, float*, Workspace&);
template void box_iou_backward(ThisCpu, const BoxPairs<double>&, const double*, bool, double*, Workspace&);

}  // namespace myop::kernels
