#include "kernels/points/curve.cuh"
#include "kernels/primitives/sort.h"

namespace myop::kernels::points {
namespace {

constexpr int kWarps = kBlockSize / kWarpSize;
constexpr int kPointsPerThread = 2;

// The cube that the curve fills. A point outside counts as on its surface, which only slows a search.
template <class Real>
struct Frame {
  Position<Real> centre;
  Real side;
};

// Each warp bounds a sample of the cloud, and the median of their sizes sets the frame. The cloud's own
// bounds would take another pass, and one stray point would squeeze all others into a cell.
template <class Real>
__device__ Frame<Real> frame_of(const Real* xyz, int32_t length) {
  constexpr int kRoom = 8;
  __shared__ Frame<Real> frames[kWarps];
  BoundingBox<Real> box = BoundingBox<Real>::empty();
  // Steps of the golden ratio avoid the period of an image's rows. Zeros are likely to be padding.
  const uint32_t fraction = (threadIdx.x + 1) * 0x9e3779b9U;
  const auto sample = CloudPoint<Real>::read(xyz, static_cast<int32_t>(__umulhi(fraction, length)), length);
  if (sample.at[0] != 0 || sample.at[1] != 0 || sample.at[2] != 0) box.add(sample);
  box = warp_bounding_box(box);
  if (lane_id() == 0) {
    Frame<Real> frame{};
    for (int axis = 0; axis < 3; ++axis) {
      frame.centre[axis] = box.low[axis] / 2 + box.high[axis] / 2;
      frame.side = max_of(kRoom * box.side(axis), frame.side);
    }
    frames[warp_id()] = frame;
  }
  __syncthreads();

  // Samples without extent, as of padding with one point, have no say.
  const Real side = frames[lane_id() % kWarps].side;
  int wider = 0;
  int with_extent = 0;
  for (int other = 0; other < kWarps; ++other) {
    wider += frames[other].side > side || (frames[other].side == side && other < lane_id() % kWarps);
    with_extent += frames[other].side > 0;
  }
  return frames[lowest_bit(ballot(wider == with_extent / 2))];
}

// After Skilling (2004): each level reflects and swaps the axes below it, and its bits are a Gray code.
__device__ uint64_t hilbert_key(std::array<uint32_t, 3> cell, int bits) {
  uint64_t key = 0;
  for (int level = bits - 1; level >= 0; --level) {
    const uint32_t below = (1U << level) - 1;
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t bit = cell[axis] >> level & 1;
      key = key << 1 | ((key & 1) ^ bit);
      const uint32_t swapped = bit ? 0 : (cell[0] ^ cell[axis]) & below;
      cell[axis] ^= swapped;
      cell[0] ^= bit ? below : swapped;
    }
  }
  return key;
}

// A key is the cloud, a bit that is set for a point that is not usable, and 3 * bits bits of the curve.
template <class Real>
__global__ void curve_keys_kernel(Clouds<Real> clouds, unsigned blocks_per_cloud, int bits, uint64_t* keys,
                                  int32_t* order) {
  const int64_t cloud = blockIdx.x / blocks_per_cloud;
  const int32_t length = clouds.length(cloud);
  const Frame<Real> frame = frame_of(clouds.points(cloud), length);
  const Real cells = static_cast<Real>(1 << bits);
  const Real scale = cells / frame.side;
  for (int step = 0; step < kPointsPerThread; ++step) {
    const int32_t i = (blockIdx.x % blocks_per_cloud * kPointsPerThread + step) * kBlockSize + threadIdx.x;
    if (i >= clouds.size) return;
    const auto point = CloudPoint<Real>::read(clouds.points(cloud), i, length);
    std::array<uint32_t, 3> cell;
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const Real place = (point.at[axis] - frame.centre[axis]) * scale + cells / 2;
      cell[axis] = static_cast<uint32_t>(min_of(cells - 1, max_of(place, Real{0})));
    }
    const uint64_t head = 2 * cloud + (point.index == kNoPoint);
    keys[cloud * clouds.size + i] = head << 3 * bits | hilbert_key(cell, bits);
    order[cloud * clouds.size + i] = i;
  }
}

template <class Real>
__global__ void reorder_kernel(Clouds<Real> clouds, const int32_t* order, AnyDivisor padded_size,
                               CloudPoint<Real>* sorted) {
  const int64_t cloud = padded_size.divide(global_thread());
  if (cloud >= clouds.batch) return;
  const int64_t place = global_thread() - cloud * padded_size.value;
  const int32_t index = place < clouds.size ? order[cloud * clouds.size + place] : kNoPoint;
  sorted[global_thread()] = CloudPoint<Real>::read(clouds.points(cloud), index, clouds.length(cloud));
}

}  // namespace

template <class Real>
const CloudPoint<Real>* sort_along_curve(Cuda cuda, const Clouds<Real>& clouds, int32_t padded_size) {
  // Each 8 bits cost a pass of the sort, so small clouds get a coarser curve.
  const int head_bits = static_cast<int>(std::bit_width<uint64_t>(clouds.batch - 1)) + 1;
  const int wanted_bits = std::max(static_cast<int>(std::bit_width<uint32_t>(clouds.size)) - 3, 8);
  const int bits = std::min(wanted_bits, (64 - head_bits) / 3);

  const int64_t total = clouds.batch * clouds.size;
  auto* keys = cuda.workspace.take<uint64_t>(total);
  auto* unsorted = cuda.workspace.take<int32_t>(total);
  const unsigned blocks_per_cloud = blocks_for(clouds.size, kBlockSize * kPointsPerThread);
  curve_keys_kernel<<<blocks_for(clouds.batch * blocks_per_cloud, 1), kBlockSize, 0, cuda.stream>>>(
      clouds, blocks_per_cloud, bits, keys, unsorted);
  const int32_t* order = primitives::sort_by_key(cuda, {keys, unsorted}, total, head_bits + 3 * bits).values;

  auto* sorted = cuda.workspace.take<CloudPoint<Real>>(clouds.batch * padded_size);
  reorder_kernel<<<blocks_for(clouds.batch * padded_size, kBlockSize), kBlockSize, 0, cuda.stream>>>(
      clouds, order, AnyDivisor(padded_size), sorted);
  return sorted;
}

template const CloudPoint<float>* sort_along_curve(Cuda, const Clouds<float>&, int32_t);
template const CloudPoint<double>* sort_along_curve(Cuda, const Clouds<double>&, int32_t);

}  // namespace myop::kernels::points
