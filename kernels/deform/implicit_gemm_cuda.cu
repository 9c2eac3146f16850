// The deformable convolution's forward pass as an implicit GEMM, in which a gather has four corners.
//
// With narrow offset groups a tile has too many samples for shared memory. So unlike gemm::implicit_gemm this
// lists no entries: each lane works out its samples as it goes, from offsets that it loaded a step before.
#include "kernels/common/cuda/warp.cuh"
#include "kernels/deform/windows.cuh"
#include "kernels/gemm/implicit_gemm.cuh"

namespace myop::kernels::deform {
namespace {

using gemm::kQuad;
using gemm::Vector;

// In vectors of the source, modulo 2^32.
struct SourceLayout {
  uint32_t pixel;
  uint32_t line;
  uint32_t image;
  int group;
  Divisor<int32_t> offset_group;
};

// The interpolation is in float32, and is rounded once.
template <class T>
__device__ __forceinline__ Vector interpolate(const Vector* source, const SourceLayout& layout,
                                              uint32_t first, const Sample<float>& sample) {
  const uint32_t cell = first + sample.y * layout.line + sample.x * layout.pixel;
  const std::array<float, kCorners> weights = sample.bilinear.weights();
  Pack<T, gemm::kVectorSize<T>> sum{};
  MYOP_UNROLL
  for (int corner = 0; corner < kCorners; ++corner) {
    const Vector* from = source + (cell + corner / 2 * layout.line + corner % 2 * layout.pixel);
    const Vector loaded = gemm::load_vector_if(sample.inside >> corner & 1, from);
    add_scaled(sum, weights[corner], unpack<T, gemm::kVectorSize<T>>(gemm::bit_cast<uint4>(loaded)));
  }
  Vector result;
  store_pack(reinterpret_cast<T*>(&result), sum);
  MYOP_UNROLL
  for (uint32_t& word : result.words) word = gemm::rounded_word<T>(word);
  return result;
}

template <class T, int kColumns>
using Shape = gemm::TileShape<T, 2, kColumns>;

// In a step, a lane takes two vectors of one tap for each of its two rows. They belong to kSamples samples.
template <class T, int kColumns, int kSamples>
__global__ void __launch_bounds__(Shape<T, kColumns>::kThreads, 2)
    deform_gemm_kernel(const gemm::Problem problem, const Pass pass, const WindowOrder windows,
                       const SourceLayout layout, const gemm::PackedWeights weights, const T* bias,
                       const Image target, bool strided_target) {
#if __CUDA_ARCH__ >= 800
  using Tile = Shape<T, kColumns>;
  constexpr int kRows = Tile::kRows;
  const typename Tile::Loop mainloop;
  __syncthreads();

  const gemm::KOrder& order = weights.order;
  const unsigned tiles_across = weights.column_tiles * static_cast<unsigned>(problem.channels.groups);
  const unsigned across = blockIdx.x % tiles_across;
  const int group = across / weights.column_tiles;
  const Vector* tiles = weights.tiles + across * order.steps() * kColumns * gemm::kStepChunks;
  const auto next_tile = [&] { return std::exchange(tiles, tiles + kColumns * gemm::kStepChunks); };

  const int first_row =
      blockIdx.x / tiles_across * gemm::kTileRows + warp_id() * 8 * kRows + lane_id() / kQuad;
  const Fields fields{pass.offset, pass.mask};
  Pixel pixels[kRows];
  uint32_t images[kRows];
  int64_t in_offset[kRows];
  int64_t in_mask[kRows];
  MYOP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    pixels[row] = windows.window(min(first_row + 8 * row, windows.count() - 1));
    images[row] = (pixels[row].image - pass.geometry.targets.first_image) * layout.image;
    in_offset[row] = pass.offset.offset(pixels[row]);
    in_mask[row] = pass.mask.offset(pixels[row]);
  }

  // Odd rows load their vectors in the other order, as in gemm::implicit_gemm.
  const int lane = threadIdx.x % kQuad;
  const int swapped = threadIdx.x / kQuad % 2;
  const int own_vectors[2] = {order.vector(lane, swapped), order.vector(lane, 1 - swapped)};
  int tap_step = 0;
  int block = group * layout.group;
  const int end = block + layout.group;

  uint3 bits[kRows][kSamples];
  const auto load_offsets = [&] {
    const int tap = min(order.tap(tap_step, lane), problem.taps - 1);
    MYOP_UNROLL
    for (int which = 0; which < kSamples; ++which) {
      const int channel = layout.offset_group.divide(block + own_vectors[which]) * problem.taps + tap;
      MYOP_UNROLL
      for (int row = 0; row < kRows; ++row)
        bits[row][which] = fields.arrays().load_bits(fields.index(in_offset[row], in_mask[row], channel));
    }
  };
  const auto take = [&](gemm::FragmentA<kRows>& words) {
    const KernelTap tap = windows.tap(order.tap(tap_step, lane));
    const int own_block = block;
    Sample<float> samples[kRows][kSamples];
    MYOP_UNROLL
    for (int i = 0; i < kRows * kSamples; ++i) {
      const auto [y, x, scale] = fields.arrays().convert(bits[i / kSamples][i % kSamples]);
      Sample<float>& sample = samples[i / kSamples][i % kSamples];
      sample = sample_beside(pass.geometry.windows, pixels[i / kSamples], tap, y, x, scale);
      if (tap.index >= problem.taps) sample.inside = 0;
    }
    if (++tap_step == order.tap_steps) tap_step = 0, block += order.block_vectors();
    if (block < end) load_offsets();
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Vector vectors[2];
      MYOP_UNROLL
      for (int which = 0; which < 2; ++which) {
        vectors[which] = interpolate<T>(problem.source, layout, images[row] + own_block + own_vectors[which],
                                        samples[row][which % kSamples]);
      }
      MYOP_UNROLL
      for (int i = 0; i < gemm::kStepChunks; ++i)
        words[row][i] = swapped ? vectors[1 - i / 4].words[i % 4] : vectors[i / 4].words[i % 4];
    }
  };

  gemm::Accumulators<kRows, kColumns> acc;
  load_offsets();
  mainloop.run(
      acc, static_cast<int>(order.steps()), next_tile, [] {}, take);

  int64_t targets[8 * kRows];
  MYOP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const int index = first_row + 8 * row;
    targets[8 * row] = index < windows.count() ? target.offset(windows.window(index)) : -1;
  }
  const int first_output = across % weights.column_tiles * kColumns;
  if (strided_target) {
    gemm::epilogue<T, Tile, true>(problem, bias, acc, targets, group, first_output);
  } else {
    gemm::epilogue<T, Tile, false>(problem, bias, acc, targets, group, first_output);
  }
#endif
}

}  // namespace

void convolve_implicit_gemm(Cuda cuda, const ImplicitGemmArgs& args) {
  const Pass& pass = args.pass;
  const WindowOrder windows(pass.geometry);
  const gemm::Problem problem{pass.dtype,
                              args.channels,
                              windows.count(),
                              static_cast<int>(pass.geometry.taps()),
                              static_cast<const Vector*>(pass.source.data),
                              args.target.data,
                              args.target.channel_stride};
  const int vector = gemm::vector_size(pass.dtype);
  const auto in_vectors = [&](int64_t elements) { return static_cast<uint32_t>(elements / vector); };
  const SourceLayout layout{in_vectors(pass.source.column_stride), in_vectors(pass.source.row_stride),
                            in_vectors(pass.source.image_stride), problem.group_vectors(),
                            Divisor<int32_t>(pass.group_channels() / vector)};
  const gemm::PackedWeights weights =
      gemm::pack_weights(cuda, problem, args.filter, args.channels.outputs <= 64 ? 64 : 128, /*splits=*/1);
  const bool shares_samples = layout.offset_group.value % (2 << weights.order.lanes_log2) == 0;
  const int64_t tiles =
      ceil_div<int64_t>(problem.rows, gemm::kTileRows) * weights.column_tiles * args.channels.groups;
  gemm::dispatch_tensor_core_type(pass.dtype, [&]<class T>() {
    const auto launch = [&]<int kColumns>() {
      constexpr int kSharedBytes = Shape<T, kColumns>::Loop::kSharedBytes;
      const auto kernel =
          shares_samples ? deform_gemm_kernel<T, kColumns, 1> : deform_gemm_kernel<T, kColumns, 2>;
      allow_shared_memory(kernel, kSharedBytes);
      kernel<<<blocks_for(tiles, 1), Shape<T, kColumns>::kThreads, kSharedBytes, cuda.stream>>>(
          problem, pass, windows, layout, weights, static_cast<const T*>(args.bias), args.target,
          problem.has_strided_target());
    };
    weights.columns == 64 ? launch.template operator()<64>() : launch.template operator()<128>();
  });
}

}  // namespace myop::kernels::deform
