#include "kernels/boxes/list_points.cuh"
#include "kernels/boxes/pool.h"
#include "kernels/boxes/shapes_math.h"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace myop::kernels::boxes {
namespace {

constexpr int kBoxesPerBlock = 32;

// A thread holds kWidth consecutive points against its block's boxes, and stores their answers as one word.
template <class Real, int kWidth>
__global__ void mark_inside_kernel(BoxedClouds<Real> clouds, unsigned tiles, unsigned bands, bool* inside) {
  __shared__ Enclosure<Real> boxes[kBoxesPerBlock];
  const int64_t cloud = blockIdx.x / tiles / bands;
  const int64_t band_start = int64_t{blockIdx.x / tiles % bands} * kBoxesPerBlock;
  const int64_t first_box = cloud * clouds.boxes + band_start;
  const int count = static_cast<int>(min(clouds.boxes - band_start, int64_t{kBoxesPerBlock}));
  if (threadIdx.x < count) {
    boxes[threadIdx.x] =
        Enclosure<Real>::read(clouds.values + (first_box + threadIdx.x) * kBoxValues, clouds.margin);
  }
  __syncthreads();
  const int64_t point = (int64_t{blockIdx.x % tiles} * kBlockSize + threadIdx.x) * kWidth;
  if (point >= clouds.points) return;
  std::array<Real, 3 * kWidth> xyz;
  MYOP_UNROLL
  for (int i = 0; i < 3 * kWidth; ++i) xyz[i] = clouds.xyz[(cloud * clouds.points + point) * 3 + i];
  for (int b = 0; b < count; ++b) {
    const Enclosure<Real> box = boxes[b];
    Bits<kWidth> word = 0;
    MYOP_UNROLL
    for (int i = 0; i < kWidth; ++i) word |= box.holds(xyz[3 * i], xyz[3 * i + 1], xyz[3 * i + 2]) << 8 * i;
    *reinterpret_cast<Bits<kWidth>*>(inside + (first_box + b) * clouds.points + point) = word;
  }
}

template <class Real>
__global__ void __launch_bounds__(kBlockSize)
    first_box_kernel(BoxedClouds<Real> clouds, unsigned tiles, int64_t* first) {
  __shared__ Enclosure<Real> boxes[kBlockSize];
  const int64_t cloud = blockIdx.x / tiles;
  const int64_t point = int64_t{blockIdx.x % tiles} * kBlockSize + threadIdx.x;
  const int64_t row = cloud * clouds.points + min(point, clouds.points - 1);
  const Real x = clouds.xyz[3 * row], y = clouds.xyz[3 * row + 1], z = clouds.xyz[3 * row + 2];
  int64_t found = -1;
  for (int64_t start = 0; start < clouds.boxes && __syncthreads_or(found < 0); start += kBlockSize) {
    const int count = static_cast<int>(min(clouds.boxes - start, int64_t{kBlockSize}));
    if (threadIdx.x < count) {
      boxes[threadIdx.x] = Enclosure<Real>::read(
          clouds.values + (cloud * clouds.boxes + start + threadIdx.x) * kBoxValues, clouds.margin);
    }
    __syncthreads();
    int lowest = -1;
    for (int b = count - 1; b >= 0; --b) lowest = Enclosure<Real>(boxes[b]).holds(x, y, z) ? b : lowest;
    if (found < 0 && lowest >= 0) found = start + lowest;
  }
  if (point < clouds.points) first[row] = found;
}

// A block for each box.
template <class Real>
__global__ void __launch_bounds__(kBlockSize)
    list_inside_kernel(BoxedClouds<Real> clouds, int32_t samples, int32_t* all_index, int64_t* counts) {
  const int64_t box_number = blockIdx.x;
  const auto box = Enclosure<Real>::read(clouds.values + box_number * kBoxValues, clouds.margin);
  const Real* xyz = clouds.xyz + box_number / clouds.boxes * clouds.points * 3;
  int32_t* index = all_index + box_number * samples;
  const int32_t found =
      list_points<kBlockSize>(box, xyz, static_cast<int32_t>(clouds.points), samples, index);
  __syncthreads();
  for (int32_t place = found + threadIdx.x; place < samples; place += kBlockSize) {
    index[place] = found == 0 ? -1 : index[place % found];
  }
  if (threadIdx.x == 0) counts[box_number] = found;
}

constexpr int kElementsPerThread = 8;

// Rows of 3 + C elements are seldom aligned, so threads run along the result as it lies in memory. A launch
// has some rows of each cloud, few enough for 32-bit offsets.
template <class Word>
__global__ void __launch_bounds__(kBlockSize)
    pool_points_kernel(PoolArgs args, int64_t first_row, int32_t elements, Divisor<int32_t> width,
                       unsigned blocks_per_cloud) {
  const int64_t cloud = blockIdx.x / blocks_per_cloud;
  const int32_t first = blockIdx.x % blocks_per_cloud * kElementsPerThread * kBlockSize + threadIdx.x;
  const int64_t start = cloud * args.boxes * args.samples + first_row;
  const int32_t* index = args.index + start;
  const Word* xyz = static_cast<const Word*>(args.xyz) + cloud * args.points * 3;
  const Word* features = static_cast<const Word*>(args.features) + cloud * args.points * args.channels - 3;
  Word* out = static_cast<Word*>(args.out) + start * width.value;

  std::array<int32_t, kElementsPerThread> points;
  std::array<int32_t, kElementsPerThread> columns;
  MYOP_UNROLL
  for (int i = 0; i < kElementsPerThread; ++i) {
    const int32_t element = min(first + i * kBlockSize, elements - 1);
    const int32_t row = width.divide(element);
    points[i] = __ldg(index + row);
    columns[i] = element - row * width.value;
  }
  std::array<Word, kElementsPerThread> words{};
  MYOP_UNROLL
  for (int i = 0; i < kElementsPerThread; ++i) {
    const bool position = columns[i] < 3;
    const Word* source =
        (position ? xyz : features) + (int64_t{points[i]} * (position ? 3 : width.value - 3) + columns[i]);
    if (points[i] >= 0) words[i] = __ldg(source);
  }
  MYOP_UNROLL
  for (int i = 0; i < kElementsPerThread; ++i) {
    // Streaming stores leave the cache to the features, which are read many times.
    if (first + i * kBlockSize < elements) __stcs(out + first + i * kBlockSize, words[i]);
  }
}

}  // namespace

template <class Backend, class Real>
void mark_inside(Backend cuda, const BoxedClouds<Real>& clouds, bool* inside) {
  dispatch_four_or_single<uint8_t>(clouds.points, [&]<int kWidth>() {
    const unsigned tiles = blocks_for(clouds.points, kBlockSize * kWidth);
    const unsigned bands = blocks_for(clouds.boxes, kBoxesPerBlock);
    mark_inside_kernel<Real, kWidth>
        <<<blocks_for(clouds.batch * bands * tiles, 1), kBlockSize, 0, cuda.stream>>>(clouds, tiles, bands,
                                                                                      inside);
  });
}

template <class Backend, class Real>
void find_first_box(Backend cuda, const BoxedClouds<Real>& clouds, int64_t* first) {
  const unsigned tiles = blocks_for(clouds.points, kBlockSize);
  first_box_kernel<<<blocks_for(clouds.batch * tiles, 1), kBlockSize, 0, cuda.stream>>>(clouds, tiles, first);
}

template <class Backend, class Real>
void list_inside(Backend cuda, const BoxedClouds<Real>& clouds, int32_t samples, int32_t* index,
                 int64_t* counts) {
  list_inside_kernel<<<blocks_for(clouds.batch * clouds.boxes, 1), kBlockSize, 0, cuda.stream>>>(
      clouds, samples, index, counts);
}

template <>
void pool_points(Cuda cuda, const PoolArgs& args) {
  const int64_t width = 3 + args.channels;
  const int64_t rows = args.boxes * args.samples;
  const int64_t rows_per_launch = ceil_div(int64_t{1} << 29, width);
  dispatch_floating(args.dtype, [&]<class T>() {
    for (int64_t first_row = 0; first_row < rows; first_row += rows_per_launch) {
      const auto elements = static_cast<int32_t>(std::min(rows_per_launch, rows - first_row) * width);
      const unsigned blocks_per_cloud = blocks_for(elements, kElementsPerThread * kBlockSize);
      pool_points_kernel<Bits<sizeof(T)>>
          <<<blocks_for(args.batch * blocks_per_cloud, 1), kBlockSize, 0, cuda.stream>>>(
              args, first_row, elements, Divisor<int32_t>(width), blocks_per_cloud);
    }
  });
}

template void mark_inside(Cuda, const BoxedClouds<float>&, bool*);
template void mark_inside(Cuda, const BoxedClouds<double>&, bool*);
template void find_first_box(Cuda, const BoxedClouds<float>&, int64_t*);
template void find_first_box(Cuda, const BoxedClouds<double>&, int64_t*);
template void list_inside(Cuda, const BoxedClouds<float>&, int32_t, int32_t*, int64_t*);
template void list_inside(Cuda, const BoxedClouds<double>&, int32_t, int32_t*, int64_t*);

}  // namespace myop::kernels::boxes
