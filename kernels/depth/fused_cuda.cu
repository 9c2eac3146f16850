// The result, and the gradient to the input: pixels by (slots x inputs) times the packed weights.
#include "kernels/depth/fused_splits.cuh"

namespace myop::kernels::depth {
namespace {

constexpr int kPixels = 128;  // of a block

// The order of the inner dimension. In a step each lane of a quad reads two runs of one slot. Where the
// inputs allow, all four take the same slot; otherwise they spread over two or four. The slots pass before
// the inputs move on, so that L1 still holds what the last one read.
struct InnerOrder {
  int lanes_log2;  // to a slot
  int slot_steps;
  int input_blocks;

  explicit InnerOrder(const Pass& pass)
      : lanes_log2(std::countr_zero(static_cast<unsigned>(granules_of(pass) | kQuad))),
        slot_steps(static_cast<int>(ceil_div<int64_t>(pass.sweep.slots() << lanes_log2, kQuad))),
        input_blocks(granules_of(pass) >> lanes_log2) {}

  __host__ __device__ int64_t steps() const { return int64_t{slot_steps} * input_blocks; }
  __device__ int block_runs() const { return 2 << lanes_log2; }
  __device__ int step_of(int slot) const { return (slot << lanes_log2) / kQuad; }
  __device__ int slot(int slot_step, int lane) const { return (slot_step * kQuad + lane) >> lanes_log2; }
  // Within a block of inputs.
  __device__ int run(int lane, int which) const { return which << lanes_log2 | lane & (1 << lanes_log2) - 1; }
};

struct Plan {
  InnerOrder order;
  int columns;       // of a tile
  int column_tiles;  // of a group
  bool strided_target;
  SplitSums split_sums{.splits = 1};
};

Plan make_plan(const Pass& pass, int columns) {
  return {InnerOrder(pass), columns, static_cast<int>(ceil_div<int64_t>(pass.channels.outputs, columns)),
          has_strided_target(pass)};
}

int64_t packed_chunks(const Pass& pass, const Plan& plan) {
  return pass.channels.groups * plan.column_tiles * plan.order.steps() * plan.columns * kStepChunks;
}

SplitSums split_sums_of(const Pass& pass, const Plan& plan, int splits) {
  const int group_size = plan.column_tiles * plan.columns;
  return {nullptr, splits, group_size, static_cast<int>(pass.channels.groups) * group_size,
          static_cast<int>(pass.sweep.targets.pixels())};
}

// The outputs are shuffled among the columns so that a lane ends up with whole runs of them.
template <class T>
__device__ int output_in_column(int column) {
  constexpr int kSpan = kQuad * kRun<T>;
  return column / kSpan * kSpan + column % 8 / 2 * kRun<T> + column % kSpan / 8 * 2 + column % 2;
}

// Writes tiles [groups, column tiles, input blocks, slot steps], a chunk to a thread.
template <class T>
__global__ void pack(const ConvolveArgs args, const Plan plan, int64_t chunks, Run* tiles) {
  int64_t rest = global_thread();
  if (rest >= chunks) return;
  const auto split_off = [&](int count) {
    const int64_t whole = rest;
    rest /= count;
    return static_cast<int>(whole - rest * count);
  };
  // Neighbouring threads take the slots of the same inputs, which are neighbours in a contiguous filter.
  const InnerOrder& order = plan.order;
  const int chunk = split_off(kStepChunks);
  const int slot_step = split_off(order.slot_steps);
  const int column = split_off(plan.columns);
  const int input_block = split_off(order.input_blocks);
  const int64_t tile = (rest * order.input_blocks + input_block) * order.slot_steps + slot_step;
  const int output = split_off(plan.column_tiles) * plan.columns + output_in_column<T>(column);
  const int64_t group = rest;

  constexpr int kPerWord = 4 / sizeof(T);
  const Sweep& sweep = args.pass.sweep;
  const Channels& channels = args.pass.channels;
  Run packed;
  MYOP_UNROLL
  for (int lane = 0; lane < kQuad; ++lane) {
    const int slot = order.slot(slot_step, lane);
    const int input =
        (input_block * order.block_runs() + order.run(lane, chunk / 4)) * kRun<T> + chunk % 4 * kPerWord;
    const T* weights =
        static_cast<const T*>(args.filter.data) +
        args.filter.offset(group, output, input, slot / sweep.slot_columns, slot % sweep.slot_columns);
    const int wanted = output < channels.outputs && slot < sweep.slots() ? channels.inputs - input : 0;
    packed.words[lane] =
        tile_word<T>(gather_run(weights, min(wanted, kPerWord), args.filter.input_stride).words[0]);
  }
  tiles[tile * plan.columns * kStepChunks + tile_chunk(column, chunk)] = packed;
}

// With wgmma, two warpgroups share a tile, because four of them to an SM hide each other's work best. With
// mma.sync, or few columns, one takes twice the rows, which halves the reads of shared memory or the
// overhead.
template <class T, int kWarpgroups, int kTileColumns>
struct Shape {
  static constexpr int kThreads = kWarpgroups * kWarpgroupSize;
  static constexpr int kRows = kPixels * kQuad / kThreads;
  static_assert(kRows % 2 == 0);
  static constexpr int kColumns = kTileColumns;
  static constexpr int kBlocksPerSm = kColumns == 256 ? 1 : kColumns == 128 ? 2 : 3;
  static constexpr bool kIsUsed = kColumns == 64 || kHasWgmma == (kWarpgroups == 2);
  using Product = TileProduct<T, kThreads, kColumns, kColumns == 256 ? 4 : 3>;

  struct Shared {
    int first_slot;  // of those in which some pixel has a link
    int last_slot;
    int64_t targets[kPixels];  // offsets, or -1
    PackedLink links[1][kPixels];
  };

  static int shared_bytes(int64_t slots) {
    return Product::kSharedBytes + sizeof(Shared) + slots * kPixels * sizeof(PackedLink);
  }
};

// The row after the last slot gets no links, for the lanes that a step has to spare.
template <class T, class S>
__device__ __forceinline__ void link_pixels(const Pass& pass, int64_t first_pixel,
                                            typename S::Shared& shared) {
  static_assert(S::kThreads % kPixels == 0);
  const int slots = static_cast<int>(pass.sweep.slots());
  const int own = threadIdx.x % kPixels;
  const bool real = first_pixel + own < pass.sweep.targets.pixels();
  const Pixel pixel = pass.sweep.targets.pixel(real ? first_pixel + own : first_pixel);
  PackedLink* links = shared.links[0] + own;
  int first = slots;
  int last = -1;
  const auto keep = [&](int slot, const Link<float>& link) {
    links[slot * kPixels] = PackedLink::of<T>(link, pass.source);
    first = min(first, link.exists ? slot : slots);
    last = max(last, link.exists ? slot : -1);
  };
  if (threadIdx.x == 0) shared.first_slot = slots, shared.last_slot = -1;
  __syncthreads();
  for_each_link<float>(pass.sweep, pixel, keep, threadIdx.x / kPixels, S::kThreads / kPixels);
  if (threadIdx.x < kPixels) {
    links[slots * kPixels] = PackedLink::none();
    shared.targets[own] = real ? pass.target.offset(pixel) : -1;
  }
#if __CUDA_ARCH__ >= 800
  first = __reduce_min_sync(0xffffffff, first);
  last = __reduce_max_sync(0xffffffff, last);
#endif
  if (threadIdx.x % kWarpSize == 0) atomicMin(&shared.first_slot, first), atomicMax(&shared.last_slot, last);
  __syncthreads();
}

template <class T, class S, bool kStrided>
__device__ __forceinline__ void store_sums(const ConvolveArgs& args,
                                           const TileSums<S::kRows, S::kColumns>& sums,
                                           const int64_t* targets, int64_t group, int first_output) {
  const Pass& pass = args.pass;
  int64_t offsets[S::kRows];
  MYOP_UNROLL
  for (int row = 0; row < S::kRows; ++row) offsets[row] = targets[8 * row];
  MYOP_UNROLL
  for (int run = 0; run < S::kColumns / kQuad / kRun<T>; ++run) {
    const int output = first_output + (run * kQuad + threadIdx.x % kQuad) * kRun<T>;
    const int wanted = static_cast<int>(pass.channels.outputs) - output;
    if (wanted <= 0) break;
    const int64_t channel = group * pass.channels.outputs + output;
    T* plane = kStrided ? pass.target.channel<T>(channel) : pass.target.channel<T>(0) + channel;
    Pack<T, kRun<T>> bias{};
    if (args.bias != nullptr) {
      const T* first = static_cast<const T*>(args.bias) + channel;
      const Run run = kStrided ? gather_run(first, wanted, 1) : load_run_if(true, first);
      bias = unpack<T, kRun<T>>(with_bits_of<uint4>(run));
    }
    MYOP_UNROLL
    for (int row = 0; row < S::kRows; ++row) {
      if (offsets[row] < 0) continue;
      Pack<T, kRun<T>> values;
      MYOP_UNROLL
      for (int i = 0; i < kRun<T>; ++i) values[i] = sums.at(row, (run * kRun<T> + i) / 2, i % 2) + bias[i];
      T* to = plane + offsets[row];
      if constexpr (kStrided) {
        MYOP_UNROLL
        for (int i = 0; i < kRun<T>; ++i) {
          if (i < wanted) to[i * pass.target.channel_stride] = cast<T>(values[i]);
        }
      } else {
        store_pack(to, values);
      }
    }
  }
}

template <class T, class S>
__device__ __forceinline__ void convolve_tile(const ConvolveArgs& args, const Plan& plan, const Run* tiles) {
  const Pass& pass = args.pass;
  const InnerOrder& order = plan.order;
  // The blocks that read the same pixels run together.
  const unsigned tiles_across = plan.column_tiles * static_cast<unsigned>(pass.channels.groups);
  const unsigned across = blockIdx.x % tiles_across;
  const int64_t group = across / plan.column_tiles;

  const typename S::Product product;
  auto& shared = *reinterpret_cast<typename S::Shared*>(shared_array<char>() + S::Product::kSharedBytes);
  link_pixels<T, S>(pass, int64_t{blockIdx.x / tiles_across} * kPixels, shared);

  // Near the edge of a dilated layer, whole rows of taps lie in the padding.
  const int first_step = order.step_of(shared.first_slot);
  const int live_steps = shared.last_slot < 0 ? 0 : order.step_of(shared.last_slot) + 1 - first_step;
  constexpr int kTileChunks = S::kColumns * kStepChunks;
  const int splits = S::kColumns == kSplitColumns ? plan.split_sums.splits : 1;
  const int first_block = splits == 1 ? 0 : blockIdx.y * order.input_blocks / splits;
  const int end_block = splits == 1 ? order.input_blocks : (blockIdx.y + 1) * order.input_blocks / splits;
  int tile = first_block * order.slot_steps + first_step;
  int tiles_left = live_steps;
  const auto next_tile = [&] {
    const Run* next = tiles + (across * order.steps() + tile++) * kTileChunks;
    if (--tiles_left == 0) tiles_left = live_steps, tile += order.slot_steps - live_steps;
    return next;
  };

  // Odd rows load their runs in the other order. Otherwise all rows would meet in the same half of L1's
  // banks.
  const int lane = threadIdx.x % kQuad;
  const int swapped = kept(threadIdx.x / kQuad % 2);
  const int first_row = threadIdx.x / kWarpSize * 8 * S::kRows + threadIdx.x % kWarpSize / kQuad;
  const Run* source =
      pass.source.channel<Run>(0) + (group * order.input_blocks + first_block) * order.block_runs();
  const uint32_t own_bytes[2] = {kept(order.run(lane, swapped) * sizeof(Run)),
                                 kept(order.run(lane, 1 - swapped) * sizeof(Run))};
  const int slots = static_cast<int>(pass.sweep.slots());
  const int first_slot = order.slot(first_step, lane);
  const uint32_t first_link = kept(__cvta_generic_to_shared(shared.links[0] + first_row));
  int slot = first_slot;
  int slots_left = live_steps;

  Run runs[S::kRows][2];
  uint32_t factors[S::kRows];
  const auto fetch = [&] {
    const PackedLink* links =
        static_cast<const PackedLink*>(__cvta_shared_to_generic(first_link)) + min(slot, slots) * kPixels;
    MYOP_UNROLL
    for (int row = 0; row < S::kRows; ++row) {
      const PackedLink link = links[8 * row];
      runs[row][0] = link.load(source, own_bytes[0]);
      runs[row][1] = link.load(source, own_bytes[1]);
      factors[row] = link.factor;
    }
    slot += order.slot(1, 0);
    if (--slots_left == 0) {
      slots_left = live_steps;
      slot = first_slot;
      source += order.block_runs();
    }
  };
  const auto take = [&](LeftWords<S::kRows>& words) {
    MYOP_UNROLL
    for (int row = 0; row < S::kRows; ++row) {
      MYOP_UNROLL
      for (int i = 0; i < kStepChunks; ++i) {
        const uint32_t word = swapped ? runs[row][1 - i / 4].words[i % 4] : runs[row][i / 4].words[i % 4];
        words[row][i] = scale_word<T>(word, factors[row]);
      }
    }
  };

  TileSums<S::kRows, S::kColumns> sums;
  product.run(sums, live_steps * (end_block - first_block), next_tile, fetch, take);
  if constexpr (S::kColumns == kSplitColumns) {
    if (splits > 1) {
      return store_split<T>(plan.split_sums, sums, blockIdx.x / tiles_across * kPixels + first_row,
                            across * kSplitColumns);
    }
  }
  if (plan.strided_target) {
    store_sums<T, S, true>(args, sums, shared.targets + first_row, group,
                           blockIdx.x % plan.column_tiles * S::kColumns);
  } else {
    store_sums<T, S, false>(args, sums, shared.targets + first_row, group,
                            blockIdx.x % plan.column_tiles * S::kColumns);
  }
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
    convolve(const ConvolveArgs args, const Plan plan, const Run* tiles) {
#if __CUDA_ARCH__ >= 800
  if constexpr (S::kIsUsed) return convolve_tile<T, S>(args, plan, tiles);
#endif
  __trap();
}

template <class T, class S>
void launch_convolve(Cuda cuda, const ConvolveArgs& args, const Plan& plan, const void* packed) {
  const Pass& pass = args.pass;
  const int64_t tiles =
      ceil_div<int64_t>(pass.sweep.targets.pixels(), kPixels) * plan.column_tiles * pass.channels.groups;
  const auto kernel = convolve<T, S>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       std::min(S::shared_bytes(kMostFusedSlots), shared_memory_limit()));
  const SplitSums& sums = plan.split_sums;
  kernel<<<dim3(blocks_for(tiles, 1), sums.splits), S::kThreads, S::shared_bytes(pass.sweep.slots()),
           cuda.stream>>>(args, plan, static_cast<const Run*>(packed));
  if (sums.splits > 1)
    add_splits<T><<<blocks_for(sums.pixels * sums.pixel_size / 4, kBlockSize), kBlockSize, 0, cuda.stream>>>(
        args, sums);
}

int choose_splits(const InnerOrder& order, int64_t tiles) {
  constexpr int64_t kBlocksPerSm = 2;
  constexpr int64_t kLeastSteps = 8;  // that repay a block's start, or a launch
  const int64_t splits = std::min<int64_t>(
      {kBlocksPerSm * multiprocessors() / tiles, order.steps() / kLeastSteps, order.input_blocks});
  return splits > 1 && order.steps() - order.steps() / splits > 2 * kLeastSteps ? static_cast<int>(splits)
                                                                                : 1;
}

// Its one property tells the host how the code for this device was compiled.
__global__ void __launch_bounds__(kHasWgmma ? kWarpgroupSize : kWarpSize) probe() {}

}  // namespace

TensorCores fused_tensor_cores(Cuda) {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, probe) != cudaSuccess || attributes.ptxVersion < 80)
    return TensorCores::kNone;
  return attributes.maxThreadsPerBlock == kWarpgroupSize ? TensorCores::kWarpgroups : TensorCores::kWarps;
}

// Wide tiles are more efficient, but may leave columns or multiprocessors empty.
PackedWeights plan_weights(Cuda cuda, const Pass& pass) {
  const int64_t row_tiles = ceil_div<int64_t>(pass.sweep.targets.pixels(), kPixels) * pass.channels.groups;
  const int64_t at_once = multiprocessors();
  const auto cost = [&](int columns) {
    const int tile_time = columns == 64 ? 7 : columns == 128 ? 10 : 18;
    return ceil_div(row_tiles * ceil_div<int64_t>(pass.channels.outputs, columns), at_once) * tile_time;
  };
  const bool fits = Shape<float, 1, 128>::shared_bytes(pass.sweep.slots()) <= shared_memory_limit();
  int columns = fits && cost(128) < cost(64) ? 128 : 64;
  // A block of 256 has its multiprocessor to itself, so nothing hides its start and its end.
  constexpr int64_t kLeastStepsAlone = 24;
  if (fused_tensor_cores(cuda) == TensorCores::kWarpgroups && InnerOrder(pass).steps() >= kLeastStepsAlone &&
      cost(256) < cost(columns)) {
    columns = 256;
  }
  const Plan plan = make_plan(pass, columns);
  const int splits = columns == kSplitColumns ? choose_splits(plan.order, row_tiles * plan.column_tiles) : 1;
  const int64_t floats = splits > 1 ? split_sums_of(pass, plan, splits).size() : 0;
  return {columns, splits,
          packed_chunks(pass, plan) * int64_t{sizeof(Run)} + floats * int64_t{sizeof(float)}};
}

void pack_weights(Cuda cuda, const ConvolveArgs& args, const PackedWeights& packed) {
  const Plan plan = make_plan(args.pass, packed.columns);
  const int64_t chunks = packed_chunks(args.pass, plan);
  dispatch_fused(args.pass.dtype, [&]<class T>() {
    pack<T><<<blocks_for(chunks, kBlockSize), kBlockSize, 0, cuda.stream>>>(args, plan, chunks,
                                                                            static_cast<Run*>(packed.data));
  });
}

void convolve_fused(Cuda cuda, const ConvolveArgs& args, const PackedWeights& packed) {
  Plan plan = make_plan(args.pass, packed.columns);
  if (packed.splits > 1) {
    plan.split_sums = split_sums_of(args.pass, plan, packed.splits);
    plan.split_sums.data =
        reinterpret_cast<float*>(static_cast<Run*>(packed.data) + packed_chunks(args.pass, plan));
  }
  dispatch_fused(args.pass.dtype, [&]<class T>() {
    if (plan.columns == 64) return launch_convolve<T, Shape<T, 1, 64>>(cuda, args, plan, packed.data);
    if (plan.columns == 256) return launch_convolve<T, Shape<T, 2, 256>>(cuda, args, plan, packed.data);
    if (fused_tensor_cores(cuda) == TensorCores::kWarps)
      return launch_convolve<T, Shape<T, 1, 128>>(cuda, args, plan, packed.data);
    launch_convolve<T, Shape<T, 2, 128>>(cuda, args, plan, packed.data);
  });
}

}  // namespace myop::kernels::depth
