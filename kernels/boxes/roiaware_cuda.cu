// Forward, a thread takes one pack of channels of one cell. Backward, a warp takes a point and visits its
// boxes in order, which needs no atomics.
#include "kernels/boxes/cell_lists.cuh"
#include "kernels/primitives/partial.cuh"

namespace myop::kernels::boxes {
namespace {

// Writes either `out`, or for the cells that hold any the points that are their maxima.
template <class T, int kWidth, bool kSelects>
struct Pooling {
  using State = primitives::Partial<T, kWidth, kSelects>;

  CellLists lists;
  const T* features;
  AnyDivisor packs;
  T* out;
  int32_t* marks;

  __device__ __forceinline__ State reduce(const int32_t* points, int32_t begin, int32_t end,
                                          int64_t pack) const {
    State state;
#pragma unroll 4
    for (int32_t i = begin; i < end; ++i) {
      State next{load_pack_if<kWidth>(true, features, (points[i] * packs.value + pack) * kWidth), {}, 1};
      MYOP_UNROLL
      for (int32_t& mark : next.marks) mark = points[i];
      state.append(next);
    }
    return state;
  }

  __device__ __forceinline__ void store(int64_t item, State state) const {
    MYOP_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      if constexpr (kSelects) {
        if (out == nullptr && state.rows > 0) marks[item * kWidth + c] = state.marks[c];
      } else {
        if (state.rows > 1) state.values[c] /= state.rows;
      }
    }
    if (out != nullptr) store_whole_pack(out + item * kWidth, state.values);
  }
};

constexpr int kItemsPerThread = 4;

// Most cells are empty, so a thread asks about several at once.
template <class Job>
__global__ void __launch_bounds__(kBlockSize) pool_short_cells_kernel(const Job job, int64_t items) {
  const int64_t first = int64_t{blockIdx.x} * kItemsPerThread * kBlockSize + threadIdx.x;
  uint32_t filled = 0;
  MYOP_UNROLL
  for (int i = 0; i < kItemsPerThread; ++i) {
    filled |= (job.lists.ranges[job.packs.divide(min(first + i * kBlockSize, items - 1))].count != 0) << i;
  }
  MYOP_KEEP_LOOP
  for (int64_t item = first; item < min(items, first + kItemsPerThread * kBlockSize);
       item += kBlockSize, filled >>= 1) {
    typename Job::State state;
    if (filled & 1) {
      const auto cell = static_cast<int32_t>(job.packs.divide(item));
      const CellRange range = job.lists.ranges[cell];
      if (range.count > kMaxShortCell) continue;
      state = job.reduce(job.lists.points_of(cell, range), 0, range.count, item - cell * job.packs.value);
    }
    job.store(item, state);
  }
}

// The lanes of a warp share the points.
template <class Job>
__global__ void __launch_bounds__(kBlockSize) pool_long_cells_kernel(const Job job) {
  const int64_t items = *job.lists.long_count * job.packs.value;
  for (int64_t item = global_thread() / kWarpSize; item < items; item += gridDim.x * kBlockSize / kWarpSize) {
    const int32_t cell = job.lists.long_cells[job.packs.divide(item)];
    const int64_t pack = item - job.packs.divide(item) * job.packs.value;
    const CellRange range = job.lists.ranges[cell];
    const int32_t share = ceil_div(range.count, kWarpSize);
    auto state = job.reduce(job.lists.points_of(cell, range), lane_id() * share,
                            min((lane_id() + 1) * share, range.count), pack);
    MYOP_KEEP_LOOP
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      state.append(shuffle(state, lane_id() ^ distance));
    if (lane_id() == 0) job.store(cell * job.packs.value + pack, state);
  }
}

template <class T, int kWidth, bool kSelects, class Real>
void pool_cells(Cuda cuda, const RoiAwareArgs<Real>& args, const CellLists& lists, T* out, int32_t* marks) {
  constexpr int64_t kBlocksPerMultiprocessor = 8;
  const Pooling<T, kWidth, kSelects> job{lists, static_cast<const T*>(args.features),
                                         AnyDivisor(args.channels / kWidth), out, marks};
  const int64_t items = args.cloud.boxes * args.cells * job.packs.value;
  pool_short_cells_kernel<<<blocks_for(items, kItemsPerThread * kBlockSize), kBlockSize, 0, cuda.stream>>>(
      job, items);
  if (std::min(args.max_points, lists.size) <= kMaxShortCell) return;
  pool_long_cells_kernel<<<blocks_for(multiprocessors() * kBlocksPerMultiprocessor, 1), kBlockSize, 0,
                           cuda.stream>>>(job);
}

// `marks` is null for a mean.
template <class T, int kWidth, class Real>
__global__ void __launch_bounds__(kBlockSize)
    gather_gradient_kernel(const RoiAwareArgs<Real> args, const CellLists lists, const Enclosure<Real>* boxes,
                           const T* grad, const int32_t* marks, Acc<T>* sums) {
  const int64_t point = global_thread() / kWarpSize;
  if (point >= lists.size) return;
  const Real* at = args.cloud.xyz + 3 * point;
  for (int32_t first = 0; first < args.cloud.boxes; first += kWarpSize) {
    const int32_t number = min(first + lane_id(), static_cast<int32_t>(args.cloud.boxes) - 1);
    const Enclosure<Real> box = boxes[number];
    int32_t cell = 0;
    int32_t count = 0;  // of the cell, if it has kept this point
    if (number == first + lane_id() && box.holds(at[0], at[1], at[2])) {
      cell = number * args.cells + args.cell_of(box, point);
      const CellRange range = lists.ranges[cell];
      if (range.count < args.max_points || point <= lists.points_of(cell, range)[range.count - 1])
        count = range.count;
    }
    for (uint32_t left = ballot(count > 0); left != 0; left &= left - 1) {
      const int64_t start = shuffle(cell, lowest_bit(left)) * args.channels;
      const auto rows = static_cast<Acc<T>>(shuffle(count, lowest_bit(left)));
      for (int64_t column = lane_id() * kWidth; column < args.channels; column += kWarpSize * kWidth) {
        const Pack<T, kWidth> term = load_pack<kWidth>(grad + start + column);
        Pack<T, kWidth> sum = load_pack<kWidth>(sums + point * args.channels + column);
        MYOP_UNROLL
        for (int c = 0; c < kWidth; ++c) {
          sum[c] += marks == nullptr ? term[c] / rows : marks[start + column + c] == point ? term[c] : 0;
        }
        store_pack(sums + point * args.channels + column, sum);
      }
    }
  }
}

// Calls body<T, kWidth>(some boxes, their lists, their Enclosures, where they start in the result), in parts
// that bound the workspace.
template <class Real, class Body>
void for_each_part(Cuda cuda, const RoiAwareArgs<Real>& args, const Body& body) {
  constexpr int64_t kMaxWords = 1 << 26;
  const int64_t part_size =
      std::max<int64_t>(kMaxWords / (3 * args.cloud.points + args.cells * (args.channels + 2)), 1);
  for (int64_t first = 0; first < args.cloud.boxes; first += part_size) {
    const Workspace::Scope scope(cuda.workspace);
    RoiAwareArgs<Real> part = args;
    part.cloud.boxes = std::min(part_size, args.cloud.boxes - first);
    part.cloud.values += first * kBoxValues;
    auto* boxes = cuda.workspace.take<Enclosure<Real>>(part.cloud.boxes);
    const CellLists lists = list_cells(cuda, part, boxes);
    dispatch_floating(args.dtype, [&]<class T>() {
      dispatch_four_or_single<T>(args.channels, [&]<int kWidth>() {
        body.template operator()<T, kWidth>(part, lists, boxes, first * args.cells * args.channels);
      });
    });
  }
}

}  // namespace

template <class Backend, class Real>
void roiaware_pool(Backend cuda, const RoiAwareArgs<Real>& args, void* out) {
  for_each_part(cuda, args,
                [&]<class T, int kWidth>(const RoiAwareArgs<Real>& part, const CellLists& lists,
                                         const Enclosure<Real>*, int64_t start) {
                  const auto pool =
                      args.selects ? pool_cells<T, kWidth, true, Real> : pool_cells<T, kWidth, false, Real>;
                  pool(cuda, part, lists, static_cast<T*>(out) + start, nullptr);
                });
}

template <class Backend, class Real>
void roiaware_gradient(Backend cuda, const RoiAwareArgs<Real>& args, const void* grad, void* sums) {
  for_each_part(
      cuda, args,
      [&]<class T, int kWidth>(const RoiAwareArgs<Real>& part, const CellLists& lists,
                               const Enclosure<Real>* boxes, int64_t start) {
        int32_t* marks = nullptr;
        if (args.selects) {
          marks = cuda.workspace.template take<int32_t>(part.cloud.boxes * args.cells * args.channels);
          pool_cells<T, kWidth, true>(cuda, part, lists, nullptr, marks);
        }
        gather_gradient_kernel<T, kWidth>
            <<<blocks_for(args.cloud.points * kWarpSize, kBlockSize), kBlockSize, 0, cuda.stream>>>(
                part, lists, boxes, static_cast<const T*>(grad) + start, marks, static_cast<Acc<T>*>(sums));
      });
}

template void roiaware_pool(Cuda, const RoiAwareArgs<float>&, void*);
template void roiaware_pool(Cuda, const RoiAwareArgs<double>&, void*);
template void roiaware_gradient(Cuda, const RoiAwareArgs<float>&, const void*, void*);
template void roiaware_gradient(Cuda, const RoiAwareArgs<double>&, const void*, void*);

}  // namespace myop::kernels::boxes
