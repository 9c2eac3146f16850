#include "kernels/boxes/tiles_cpu.h"
#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/rows.h"

namespace myop::kernels::boxes {
namespace {

template <class T>
void pool_box(const PoolArgs& args, int64_t box) {
  constexpr int64_t kRowsAhead = 8;
  constexpr int64_t kMaxBytesAhead = 512;
  const int64_t width = 3 + args.channels;
  const int64_t size = args.samples * width;
  const int64_t count = args.counts[box];
  const int32_t* index = args.index + box * args.samples;
  const T* xyz = static_cast<const T*>(args.xyz) + box / args.boxes * args.points * 3;
  const T* features = static_cast<const T*>(args.features) + box / args.boxes * args.points * args.channels;
  T* out = static_cast<T*>(args.out) + box * size;
  if (count == 0) {
    std::fill_n(out, size, T(0));
    return;
  }
  for (int64_t row = 0; row < count; ++row) {
    prefetch(features + index[std::min(row + kRowsAhead, count - 1)] * args.channels,
             std::min<int64_t>(args.channels * sizeof(T), kMaxBytesAhead));
    std::memcpy(out + row * width, xyz + int64_t{index[row]} * 3, 3 * sizeof(T));
    std::copy_n(features + index[row] * args.channels, args.channels, out + row * width + 3);
  }
  // The repeats are made in long copies, which need not read the lines that they overwrite.
  for (int64_t done = count * width; done < size; done *= 2)
    std::copy_n(out, std::min(done, size - done), out + done);
}

}  // namespace

template <class Backend, class Real>
void mark_inside(Backend, const BoxedClouds<Real>& clouds, bool* inside) {
  constexpr int64_t kPointsPerTask = 16 * kTile;
  const int64_t parts = ceil_div(clouds.points, kPointsPerTask);
  const int64_t tasks = clouds.batch * BoxBand<Real>::per_cloud(clouds) * parts;
  parallel_queue(tasks, clouds.batch * clouds.boxes * clouds.points / 4, [&](int64_t task) {
    const BoxBand<Real> band(clouds, task / parts);
    const int64_t start = task % parts * kPointsPerTask;
    for (int64_t first = start; first < std::min(start + kPointsPerTask, clouds.points); first += kTile) {
      const PointTile<Real> tile(clouds, band.cloud, first);
      for (int64_t i = 0; i < band.size; ++i) {
        tile.mark(band.boxes[i],
                  reinterpret_cast<uint8_t*>(inside + (band.first + i) * clouds.points + first));
      }
    }
  });
}

template <class Backend, class Real>
void find_first_box(Backend backend, const BoxedClouds<Real>& clouds, int64_t* first) {
  const int64_t all_boxes = clouds.batch * clouds.boxes;
  auto* boxes = backend.workspace.template take<Enclosure<Real>>(all_boxes);
  parallel_for(all_boxes, 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      boxes[i] = Enclosure<Real>::read(clouds.values + i * kBoxValues, clouds.margin);
  });
  const int64_t tiles = ceil_div(clouds.points, kTile);
  parallel_queue(clouds.batch * tiles, all_boxes * clouds.points / 4, [&](int64_t task) {
    const int64_t cloud = task / tiles;
    const PointTile<Real> tile(clouds, cloud, task % tiles * kTile);
    int64_t* found = first + cloud * clouds.points + task % tiles * kTile;
    std::fill_n(found, tile.size(), -1);
    for (int64_t box = clouds.boxes - 1; box >= 0; --box) {
      tile.for_each_inside(boxes[cloud * clouds.boxes + box], [&](int64_t point) {
        found[point] = box;
        return true;
      });
    }
  });
}

template <class Backend, class Real>
void list_inside(Backend, const BoxedClouds<Real>& clouds, int32_t samples, int32_t* index,
                 int64_t* counts) {  // NOLINT(*-non-const-parameter): the lambda writes to it
  const int64_t tasks = clouds.batch * BoxBand<Real>::per_cloud(clouds);
  parallel_queue(tasks, clouds.batch * clouds.boxes * (clouds.points / 4 + samples), [&](int64_t task) {
    const BoxBand<Real> band(clouds, task);
    std::array<int32_t, kBand> found{};
    for (int64_t first = 0; first < clouds.points; first += kTile) {
      const PointTile<Real> tile(clouds, band.cloud, first);
      for (int64_t i = 0; i < band.size; ++i) {
        if (found[i] == samples) continue;
        tile.for_each_inside(band.boxes[i], [&](int64_t point) {
          index[(band.first + i) * samples + found[i]++] = static_cast<int32_t>(first + point);
          return found[i] < samples;
        });
      }
    }
    for (int64_t i = 0; i < band.size; ++i) {
      int32_t* list = index + (band.first + i) * samples;
      for (int32_t place = found[i]; place < samples; ++place)
        list[place] = found[i] == 0 ? -1 : list[place - found[i]];
      counts[band.first + i] = found[i];
    }
  });
}

template <>
void pool_points(ThisCpu, const PoolArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    const int64_t boxes = args.batch * args.boxes;
    parallel_for(boxes, args.samples * (3 + args.channels), [&](int64_t begin, int64_t end) {
      for (int64_t box = begin; box < end; ++box) pool_box<T>(args, box);
    });
  });
}

template void mark_inside(ThisCpu, const BoxedClouds<float>&, bool*);
template void mark_inside(ThisCpu, const BoxedClouds<double>&, bool*);
template void find_first_box(ThisCpu, const BoxedClouds<float>&, int64_t*);
template void find_first_box(ThisCpu, const BoxedClouds<double>&, int64_t*);
template void list_inside(ThisCpu, const BoxedClouds<float>&, int32_t, int32_t*, int64_t*);
template void list_inside(ThisCpu, const BoxedClouds<double>&, int32_t, int32_t*, int64_t*);

}  // namespace myop::kernels::boxes
