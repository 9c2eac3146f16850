// The deformable convolution's forward pass as an implicit GEMM, in which a gather has four corners.
#include "kernels/common/cuda/warp.cuh"
#include "kernels/deform/gather.cuh"
#include "kernels/deform/windows.cuh"
#include "kernels/gemm/implicit_gemm.cuh"

namespace myop::kernels::deform {
namespace {

using gemm::kQuad;
using gemm::kStepChunks;
using gemm::Vector;

constexpr int kThreads = 2 * gemm::kWarpgroupSize;
constexpr int kWarpRows = 16;
constexpr int kRowEntries = 9;

// With narrow offset groups, all of a tile's samples would not fit in shared memory. So each warp lists those
// of a few steps at a time, which for a 3 x 3 kernel with wide offset groups are all.
struct WarpEntries {
  struct alignas(16) Cell {
    uint32_t pixel;
    Bilinear<float> bilinear;
  };

  Cell cells[kWarpRows * kRowEntries];
  uint8_t inside[kWarpRows * kRowEntries];
};

// How the vectors of a step map to samples.
struct SampleOrder {
  int group_vectors;
  Divisor<int32_t> offset_group;  // its vectors
  int vectors_log2;               // that are sure to share a sample
  int round_steps;                // whose entries a warp holds

  SampleOrder(const gemm::Problem& problem, const gemm::KOrder& order, int offset_group_vectors)
      : group_vectors(problem.group_vectors()),
        offset_group(offset_group_vectors),
        vectors_log2(std::countr_zero(static_cast<unsigned>(offset_group_vectors | 2 << order.lanes_log2))),
        round_steps(kRowEntries / (kStepChunks >> vectors_log2)) {}
};

// Lists a round of entries from `tap_step` on, in the block of inputs that starts at vector `block`.
__device__ __forceinline__ void list_entries(const Pass& pass, const WindowOrder& windows,
                                             const gemm::KOrder& order, const SampleOrder& samples,
                                             int first_row, int block, int tap_step, WarpEntries& entries) {
  constexpr int kOwn = ceil_div(kWarpRows * kRowEntries, kWarpSize);
  const int row = lane_id() % kWarpRows;
  const Pixel window = windows.window(min(first_row + row, windows.count() - 1));
  const Fields fields{pass.offset, pass.mask};
  const int64_t in_offset = pass.offset.offset(window);
  const int64_t in_mask = pass.mask.offset(window);
  const int taps = static_cast<int>(pass.geometry.taps());
  const int count = samples.round_steps * kStepChunks >> samples.vectors_log2;
  // The vectors of a round count through the block for one tap after another.
  const auto entry_of = [&](int i) { return 2 * i + lane_id() / kWarpRows; };
  const auto vector_of = [&](int i) {
    return tap_step * kStepChunks + (entry_of(i) << samples.vectors_log2);
  };
  const auto tap_of = [&](int i) { return vector_of(i) >> order.lanes_log2 + 1; };

  SampleBits bits[kOwn];
  MYOP_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    if (2 * i >= count) break;
    const int group = samples.offset_group.divide(block + (vector_of(i) & order.block_vectors() - 1));
    bits[i] =
        fields.arrays().load_bits(fields.index(in_offset, in_mask, group * taps + min(tap_of(i), taps - 1)));
  }
  __syncwarp();
  MYOP_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    if (entry_of(i) >= count) break;
    const auto [y, x, scale] = fields.arrays().convert(bits[i]);
    const Sample<float> sample =
        sample_beside(pass.geometry, window, windows.tap(min(tap_of(i), taps - 1)), y, x, scale);
    entries.cells[row * kRowEntries + entry_of(i)] = {sample.pixel, sample.bilinear};
    entries.inside[row * kRowEntries + entry_of(i)] = tap_of(i) < taps ? sample.inside : 0;
  }
  __syncwarp();
}

// One vector of a sample, on its way from memory.
struct Gathered {
  Bilinear<float> bilinear;
  Vector corners[kCorners];
};

__device__ __forceinline__ Gathered gather(Rows<const char> source, int width, const WarpEntries& entries,
                                           int index) {
  const WarpEntries::Cell cell = entries.cells[index];
  const uint32_t inside = entries.inside[index];
  Gathered gathered{cell.bilinear};
  MYOP_UNROLL
  for (int corner = 0; corner < kCorners; ++corner)
    gathered.corners[corner] =
        gemm::load_vector_if(inside >> corner & 1, source[cell.pixel + corner / 2 * width + corner % 2]);
  return gathered;
}

// In float32, and rounded once.
template <class T>
__device__ __forceinline__ Vector interpolate(const Gathered& gathered) {
  const std::array<float, kCorners> weights = gathered.bilinear.weights();
  Pack<T, gemm::kVectorSize<T>> sum{};
  MYOP_UNROLL
  for (int corner = 0; corner < kCorners; ++corner)
    add_scaled(sum, weights[corner],
               unpack<T, gemm::kVectorSize<T>>(gemm::bit_cast<uint4>(gathered.corners[corner])));
  Vector result;
  store_pack(reinterpret_cast<T*>(&result), sum);
  MYOP_UNROLL
  for (uint32_t& word : result.words) word = gemm::rounded_word<T>(word);
  return result;
}

// A step is long, so two stages hide the weights' latency, and leave L1 the more for the corners.
template <class T, int kTileColumns>
struct Shape {
  static constexpr int kRows = kWarpRows / 8;  // of a lane
  static constexpr int kColumns = kTileColumns;
  // A wide tile has a multiprocessor to itself, and the registers to load its corners a step ahead. Two
  // narrow ones hide each other's loads.
  static constexpr bool kPrefetches = kColumns > 64;
  using Loop = gemm::Mainloop<T, kThreads, kColumns, 2>;
  static constexpr int kSharedBytes = Loop::kSharedBytes + kThreads / kWarpSize * sizeof(WarpEntries);
};

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, Shape<T, kColumns>::kPrefetches ? 1 : 2)
    deform_gemm_kernel(const gemm::Problem problem, const Pass pass, const WindowOrder windows,
                       const SampleOrder samples, const gemm::PackedWeights weights, const T* bias,
                       const Image target, bool strided_target) {
#if __CUDA_ARCH__ >= 800
  using Tile = Shape<T, kColumns>;
  const typename Tile::Loop mainloop;
  auto& entries = reinterpret_cast<WarpEntries*>(shared_array<char>() + Tile::Loop::kSharedBytes)[warp_id()];
  __syncthreads();

  const gemm::KOrder& order = weights.order;
  const unsigned tiles_across = weights.column_tiles * static_cast<unsigned>(problem.channels.groups);
  const unsigned across = blockIdx.x % tiles_across;
  const int group = across / weights.column_tiles;
  const Vector* tiles = weights.tiles + across * order.steps() * kColumns * kStepChunks;
  const auto next_tile = [&] { return std::exchange(tiles, tiles + kColumns * kStepChunks); };
  const int first_row = blockIdx.x / tiles_across * gemm::kTileRows + warp_id() * kWarpRows;

  // Odd rows load their vectors in the other order, as in gemm::implicit_gemm.
  const int lane = threadIdx.x % kQuad;
  const int swapped = gemm::keep_in_register(threadIdx.x / kQuad % 2);
  int own_vectors[2];
  int own_entries[2];
  MYOP_UNROLL
  for (int which = 0; which < 2; ++which) {
    own_vectors[which] = gemm::keep_in_register(order.vector(lane, which ^ swapped));
    const int in_step = order.tap(0, lane) * order.block_vectors() + own_vectors[which];
    own_entries[which] =
        gemm::keep_in_register(lane_id() / kQuad * kRowEntries + (in_step >> samples.vectors_log2));
  }

  int block = group * samples.group_vectors;
  int tap_step = 0;
  int round_step = 0;
  bool listed = false;
  Gathered gathered[Tile::kRows][2];
  const auto gather_row = [&](int row) {
    if (row == 0 && !listed) {
      int own_first_row = first_row;
      if (!Tile::kPrefetches) ptx::opaque(own_first_row);  // there are no registers for what would be hoisted
      list_entries(pass, windows, order, samples, own_first_row, block, tap_step, entries);
    }
    const int first_entry = (round_step * kStepChunks >> samples.vectors_log2) + 8 * row * kRowEntries;
    MYOP_UNROLL
    for (int which = 0; which < 2; ++which) {
      const Rows source(reinterpret_cast<const char*>(problem.source + (block + own_vectors[which])),
                        pass.channels * sizeof(T));
      gathered[row][which] =
          gather(source, pass.geometry.windows.x.size, entries, first_entry + own_entries[which]);
    }
  };
  const auto end_step = [&] {
    listed = ++round_step < samples.round_steps;
    if (++tap_step == order.tap_steps) {
      const int next = block + order.block_vectors();
      listed =
          order.tap_steps <= samples.round_steps &&
          samples.offset_group.divide(block) == samples.offset_group.divide(next + order.block_vectors() - 1);
      block = next, tap_step = 0, round_step = 0;
    }
    if (!listed) round_step = 0;
  };
  const auto take = [&](gemm::FragmentA<Tile::kRows>& words) {
    MYOP_UNROLL
    for (int row = 0; row < Tile::kRows; ++row) {
      if (!Tile::kPrefetches) gather_row(row);
      const Vector vectors[2] = {interpolate<T>(gathered[row][0]), interpolate<T>(gathered[row][1])};
      MYOP_UNROLL
      for (int i = 0; i < kStepChunks; ++i)
        words[row][i] = swapped ? vectors[1 - i / 4].words[i % 4] : vectors[i / 4].words[i % 4];
    }
    end_step();
  };
  const auto fetch = [&] {
    if (Tile::kPrefetches) gather_row(0), gather_row(1);
  };

  gemm::Accumulators<Tile::kRows, kColumns> acc;
  mainloop.run(acc, static_cast<int>(order.steps()), next_tile, fetch, take);

  int64_t targets[kWarpRows];
  MYOP_UNROLL
  for (int row = 0; row < kWarpRows; row += 8) {
    const int index = first_row + row + lane_id() / kQuad;
    targets[row] = index < windows.count() ? target.offset(windows.window(index)) : -1;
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
  const gemm::PackedWeights weights =
      gemm::pack_weights(cuda, problem, args.filter, args.channels.outputs <= 64 ? 64 : 128, /*splits=*/1);
  const SampleOrder samples(problem, weights.order,
                            static_cast<int>(pass.group_channels() / gemm::vector_size(pass.dtype)));
  const int64_t tiles =
      ceil_div<int64_t>(problem.rows, gemm::kTileRows) * weights.column_tiles * args.channels.groups;
  gemm::dispatch_tensor_core_type(pass.dtype, [&]<class T>() {
    const auto launch = [&]<class Tile>(Tile) {
      const auto kernel = deform_gemm_kernel<T, Tile::kColumns>;
      allow_shared_memory(kernel, Tile::kSharedBytes);
      kernel<<<blocks_for(tiles, 1), kThreads, Tile::kSharedBytes, cuda.stream>>>(
          problem, pass, windows, samples, weights, static_cast<const T*>(args.bias), args.target,
          problem.has_strided_target());
    };
    weights.columns == 64 ? launch(Shape<T, 64>()) : launch(Shape<T, 128>());
  });
}

}  // namespace myop::kernels::deform
