// A box is compared only with those that have been kept, and only until one removes it.
#include <utility>

#include "kernels/boxes/shape_list.h"
#include "kernels/boxes/suppress.h"
#include "kernels/common/cpu/parallel.h"
#include "kernels/primitives/sort.h"

namespace myop::kernels::boxes {
namespace {

template <class Shape, class Real>
void suppress_shapes(ThisCpu cpu, const SuppressArgs<Real>& args) {
  std::vector<uint64_t> keys(args.count);
  std::vector<int32_t> unsorted(args.count);
  for (int32_t i = 0; i < args.count; ++i) keys[i] = args.scores.key(i), unsorted[i] = i;
  const int32_t* order =
      primitives::sort_by_key(cpu, {keys.data(), unsorted.data()}, args.count, args.scores.key_bits()).values;

  ShapeList<Shape> kept;
  const auto is_removed = [&](int32_t box, const Shape& shape, int64_t first) {
    return kept.any_overlap(
        shape, first,
        [&](int64_t place) { return !args.labels || args.labels[args.kept[place]] == args.labels[box]; },
        [&](int64_t, Real overlap) { return overlap > args.threshold; });
  };

  // All threads hold a round's boxes against those kept before it. One then settles the rest among
  // themselves.
  constexpr int32_t kRound = 512;
  constexpr int64_t kWorkPerBox = 128;
  std::vector<std::pair<Shape, bool>> round(std::min(kRound, args.count));
  for (int32_t first = 0; first < args.count; first += kRound) {
    const int32_t count = std::min(kRound, args.count - first);
    const int64_t kept_before = kept.size();
    parallel_for(count, kept_before == 0 ? 1 : kWorkPerBox + kept_before / 4,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) {
                     const int32_t box = order[first + i];
                     const Shape shape =
                         Shape::read(args.boxes + int64_t{box} * Shape::kValues, args.kind == BoxKind::kBev);
                     round[i] = {shape, is_removed(box, shape, 0)};
                   }
                 });
    for (int32_t i = 0; i < count; ++i) {
      const int32_t box = order[first + i];
      const auto& [shape, removed] = round[i];
      if (removed || is_removed(box, shape, kept_before)) continue;
      args.kept[kept.size()] = box;
      kept.add(shape);
    }
  }
  args.kept[args.count] = kept.size();
}

}  // namespace

template <class Backend, class Real>
void suppress(Backend backend, const SuppressArgs<Real>& args) {
  if (args.kind == BoxKind::kRectangle) return suppress_shapes<Rectangle<Real>>(backend, args);
  suppress_shapes<Cuboid<Real>>(backend, args);
}

template void suppress(ThisCpu, const SuppressArgs<float>&);
template void suppress(ThisCpu, const SuppressArgs<double>&);

}  // namespace myop::kernels::boxes
