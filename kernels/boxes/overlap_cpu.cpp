#include "kernels/boxes/overlap.h"
#include "kernels/boxes/overlap_gradient_math.h"
#include "kernels/boxes/shape_list.h"
#include "kernels/common/cpu/parallel.h"

namespace myop::kernels::boxes {
namespace {

constexpr int64_t kWorkPerPair = 128;

// Calls body(row, its box, the boxes of the columns), on several threads.
template <class Shape, class Real, class Body>
void for_each_row(const BoxPairs<Real>& pairs, const Body& body) {
  ShapeList<Shape> columns;
  for (int64_t i = 0; i < pairs.columns; ++i) columns.add(Shape::read(pairs.b + i * kBoxValues, pairs.bev));
  parallel_for(pairs.rows, pairs.columns + kWorkPerPair, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      body(row, Shape::read(pairs.a + row * kBoxValues, pairs.bev), columns);
    }
  });
}

}  // namespace

template <class Backend, class Real>
void box_iou(Backend, const BoxPairs<Real>& pairs, Real* out) {
  if (pairs.aligned) {
    return parallel_for(pairs.rows, kWorkPerPair, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        out[i] = iou_of_values(pairs.a + i * kBoxValues, pairs.b + i * kBoxValues, pairs.bev);
      }
    });
  }
  for_each_row<Cuboid<Real>>(pairs, [&](int64_t row, const auto& box, const auto& columns) {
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
void box_iou_backward(Backend, const BoxPairs<Real>& pairs, const Real* grad, bool transposed, Real* out) {
  if (pairs.aligned) {
    return parallel_for(pairs.rows, kWorkPerPair, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i * kBoxValues;
        gradient_of_values(out + first, grad[i], pairs.a + first, pairs.b + first, pairs.bev);
      }
    });
  }
  for_each_row<Cuboid<double>>(pairs, [&](int64_t row, const auto& box, const auto& columns) {
    const auto scale = [&](int64_t column) {
      return grad[transposed ? column * pairs.rows + row : row * pairs.columns + column];
    };
    BoxGradient sum{};
    columns.any_overlap(
        box, 0, [&](int64_t column) { return scale(column) != 0; },
        [&](int64_t column, double overlap) {
          add_iou_gradient(sum, scale(column), box, columns[column], overlap, pairs.bev);
          return false;
        });
    store_gradient(out + row * kBoxValues, sum);
  });
}

template void box_iou(ThisCpu, const BoxPairs<float>&, float*);
template void box_iou(ThisCpu, const BoxPairs<double>&, double*);
template void box_iou_backward(ThisCpu, const BoxPairs<float>&, const float*, bool, float*);
template void box_iou_backward(ThisCpu, const BoxPairs<double>&, const double*, bool, double*);

}  // namespace myop::kernels::boxes
