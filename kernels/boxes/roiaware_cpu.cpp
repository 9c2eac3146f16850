// The CPU knows how many points the boxes hold, so each cell becomes a segment of one list.
#include "kernels/boxes/roiaware.h"

#include <vector>

#include "kernels/boxes/tiles_cpu.h"
#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/primitives/scan.h"
#include "kernels/primitives/segments.h"

namespace myop::kernels::boxes {
namespace {

template <class Real>
primitives::Segments list_cells(ThisCpu cpu, const RoiAwareArgs<Real>& args) {
  struct Entry {
    int64_t segment;
    int32_t rank;
    int32_t point;
  };
  const BoxedClouds<Real>& cloud = args.cloud;
  const int64_t segments = cloud.boxes * args.cells;
  auto* offsets = cpu.workspace.take<int64_t>(segments + 1);
  std::fill_n(offsets, segments + 1, 0);
  std::vector<std::vector<Entry>> bands(BoxBand<Real>::per_cloud(cloud));
  const int64_t work = cloud.boxes * cloud.points / 4;
  parallel_queue(std::ssize(bands), work, [&](int64_t task) {
    const BoxBand<Real> band(cloud, task);
    for (int64_t first = 0; first < cloud.points; first += kTile) {
      const PointTile<Real> tile(cloud, 0, first);
      for (int64_t i = 0; i < band.size; ++i) {
        tile.for_each_inside(band.boxes[i], [&](int64_t point) {
          const int64_t segment = (band.first + i) * args.cells + args.cell_of(band.boxes[i], first + point);
          int64_t& count = offsets[segment + 1];
          if (count < args.max_points)
            bands[task].push_back(
                {segment, static_cast<int32_t>(count++), static_cast<int32_t>(first + point)});
          return true;
        });
      }
    }
  });
  primitives::inclusive_sum(cpu, offsets, segments + 1);
  auto* order = cpu.workspace.take<int32_t>(offsets[segments] + 1);
  parallel_queue(std::ssize(bands), offsets[segments], [&](int64_t task) {
    for (const Entry& entry : bands[task]) order[offsets[entry.segment] + entry.rank] = entry.point;
  });
  return {.op = args.selects ? primitives::SegmentOp::kMax : primitives::SegmentOp::kMean,
          .dtype = args.dtype,
          .rows = cloud.points,
          .channels = args.channels,
          .count = segments,
          .positions = offsets[segments],
          .offsets = {offsets},
          .order = {order, /*wide=*/false}};
}

}  // namespace

template <class Backend, class Real>
void roiaware_pool(Backend backend, const RoiAwareArgs<Real>& args, void* out) {
  primitives::segment_reduce(backend, list_cells(backend, args), args.features, out, nullptr);
}

template <class Backend, class Real>
void roiaware_gradient(Backend backend, const RoiAwareArgs<Real>& args, const void* grad, void* sums) {
  primitives::segment_backward(backend, list_cells(backend, args), args.features, grad, sums,
                               /*deterministic=*/true);
}

template void roiaware_pool(ThisCpu, const RoiAwareArgs<float>&, void*);
template void roiaware_pool(ThisCpu, const RoiAwareArgs<double>&, void*);
template void roiaware_gradient(ThisCpu, const RoiAwareArgs<float>&, const void*, void*);
template void roiaware_gradient(ThisCpu, const RoiAwareArgs<double>&, const void*, void*);

}  // namespace myop::kernels::boxes
