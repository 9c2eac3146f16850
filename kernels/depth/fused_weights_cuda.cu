// The gradient to the weights: (slots x inputs) by pixels, times the result's gradient. A first pass packs
// that gradient into tiles and lists the links, which all inputs then share.
#include "kernels/common/fragment.cuh"
#include "kernels/depth/fused.cuh"

namespace myop::kernels::depth {
namespace {

constexpr int kRows = 4;  // of a lane: the words of one run
constexpr int kThreads = kWarpgroupSize;
constexpr int kBlocksPerSm = 2;
constexpr int kStages = 3;
constexpr int kWarpRows = 32;

template <class T>
constexpr int kStepPixels = kStepChunks* kRun<T>;
static_assert(kStepPixels<Half> == kFusedSparePixels + 1);

// The rows are runs of inputs, ordered by block of runs, then slot: those of a tile then overlap in L1.
struct Plan {
  int block_runs;
  int64_t runs;
  int row_tiles;
  int columns;       // of a tile
  int column_tiles;  // of a group
  int steps;
  bool add;
  Run* tiles;         // [groups, column tiles, steps]
  PackedLink* links;  // [slots, steps, pixels]
};

Plan make_plan(const Pass& pass) {
  const int run = run_of(pass.dtype);
  const int64_t slot_runs = 2 * granules_of(pass);
  const int64_t outputs = pass.channels.outputs;
  const bool half_empty = outputs < 256 && ceil_div<int64_t>(outputs, 64) % 2 != 0;
  Plan plan{.block_runs = kStepChunks, .columns = half_empty ? 64 : 128};
  while (slot_runs % plan.block_runs != 0) plan.block_runs /= 2;
  plan.runs = slot_runs * pass.sweep.slots();
  plan.row_tiles = static_cast<int>(ceil_div<int64_t>(plan.runs * run, kThreads / kWarpSize * kWarpRows));
  plan.column_tiles = static_cast<int>(ceil_div<int64_t>(pass.channels.outputs, plan.columns));
  plan.steps = static_cast<int>(ceil_div<int64_t>(pass.sweep.targets.pixels(), kStepChunks * run));
  return plan;
}

int64_t tiles_of(const Pass& pass, const Plan& plan) {
  return pass.channels.groups * plan.column_tiles * plan.row_tiles;
}

// A lane reads one pixel of each chunk. Its links are stored in pairs, for 16-byte loads.
template <class T>
__global__ void list_links(const Pass pass, const Plan plan) {
  const int64_t index = global_thread();
  const int64_t padded = int64_t{plan.steps} * kStepPixels<T>;
  if (index >= padded) return;
  const int chunk = index % kStepPixels<T> / kRun<T>;
  PackedLink* links = plan.links + index / kStepPixels<T> * kStepPixels<T> +
                      (chunk / 2 * kRun<T> + index % kRun<T>)*2 + chunk % 2;
  const bool real = index < pass.sweep.targets.pixels();
  for_each_link<float>(
      pass.sweep, pass.sweep.targets.pixel(real ? index : 0), [&](int64_t slot, const Link<float>& link) {
        links[slot * padded] = real ? PackedLink::of<T>(link, pass.source) : PackedLink::none();
      });
}

// A thread transposes a square: a run of outputs at each pixel of a chunk.
template <class T, bool kStrided>
__global__ void pack_gradient(const Pass pass, const Plan plan) {
  const int chunk = threadIdx.x % kStepChunks;
  const int column = threadIdx.x / kStepChunks * kRun<T>;
  const unsigned tiles_across = plan.column_tiles * static_cast<unsigned>(pass.channels.groups);
  const unsigned across = blockIdx.x % tiles_across;
  const int64_t step = blockIdx.x / tiles_across;
  const int output = across % plan.column_tiles * plan.columns + column;
  const T* plane = pass.target.channel<T>(across / plan.column_tiles * pass.channels.outputs + output);

  const Box& box = pass.sweep.targets;
  const int64_t first = step * kStepPixels<T> + chunk * kRun<T>;
  Pixel pixel = box.pixel(first);
  Run runs[kRun<T>];
  MYOP_UNROLL
  for (int i = 0; i < kRun<T>; ++i, pixel = box.after(pixel)) {
    const int wanted = first + i < box.pixels() ? static_cast<int>(pass.channels.outputs) - output : 0;
    const T* from = plane + pass.target.offset(pixel);
    runs[i] = kStrided ? gather_run(from, wanted, pass.target.channel_stride) : load_run_if(wanted > 0, from);
  }

  Run* tile = plan.tiles + (int64_t{across} * plan.steps + step) * plan.columns * kStepChunks;
  MYOP_UNROLL
  for (int i = 0; i < kRun<T>; ++i) {
    Run packed;
    MYOP_UNROLL
    for (int word = 0; word < 4; ++word) {
      if constexpr (std::is_same_v<T, float>) {
        packed.words[word] = tile_word<T>(runs[word].words[i]);
      } else {
        packed.words[word] = __byte_perm(runs[2 * word].words[i / 2], runs[2 * word + 1].words[i / 2],
                                         i % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
    tile[tile_chunk(column + i, chunk)] = packed;
  }
}

struct RunPlace {
  int slot;
  int input;
  int inputs_left;  // a run that only pads the tile has none: it repeats the first, and is not stored
};

template <class T>
__device__ __forceinline__ RunPlace place_of_run(const Pass& pass, const Plan& plan, int64_t run) {
  if (run >= plan.runs) return {};
  const int64_t line = run / plan.block_runs;
  const int input = (line / pass.sweep.slots() * plan.block_runs + run % plan.block_runs) * kRun<T>;
  return {static_cast<int>(line % pass.sweep.slots()), input, static_cast<int>(pass.channels.inputs) - input};
}

// No other thread adds to these, so the result repeats. Unlike +=, an atomic does not wait for a load.
__device__ __forceinline__ void write_sums(float* to, const Pack<float, 4>& values, int count, bool aligned,
                                           bool add) {
  if (aligned) {
    if (count > 0) add ? atomic_add_pack(to, values) : store_pack(to, values);
    return;
  }
  MYOP_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (i < count)
      add ? static_cast<void>(atomicAdd(to + i, values[i])) : static_cast<void>(to[i] = values[i]);
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    multiply(const WeightGradientArgs args, const Plan plan) {
#if __CUDA_ARCH__ >= 800
  constexpr bool kFloat = std::is_same_v<T, float>;
  const Pass& pass = args.pass;
  const TileProduct<T, kThreads, kColumns, kStages> product;
  __syncthreads();

  const unsigned across = blockIdx.x / plan.row_tiles;
  const int64_t group = across / plan.column_tiles;
  const int first_step = int64_t{plan.steps} * blockIdx.y / gridDim.y;
  const int steps = int64_t{plan.steps} * (blockIdx.y + 1) / gridDim.y - first_step;
  int64_t tile = int64_t{across} * plan.steps + first_step;
  const auto next_tile = [&] { return plan.tiles + tile++ * (kColumns * kStepChunks); };

  // The tensor cores want the rows spread over g. A float is loaded there; 16-bit pairs are loaded with the
  // pixels spread over g, and transposed.
  const int g = threadIdx.x % kWarpSize / 4;
  const int t = threadIdx.x % 4;
  const int64_t warp =
      int64_t{blockIdx.x % plan.row_tiles} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int64_t first_run = warp * (kWarpRows / kRun<T>);
  const RunPlace own = place_of_run<T>(pass, plan, first_run + (kFloat ? g : t));
  const Run* source =
      pass.source.channel<Run>(0) + group * (plan.runs / pass.sweep.slots()) + own.input / kRun<T>;
  const auto* pairs = reinterpret_cast<const uint4*>(
                          plan.links + (int64_t{own.slot} * plan.steps + first_step) * kStepPixels<T>) +
                      (kFloat ? t : g);

  uint4 links[kStepChunks / 2];
  int links_left = steps;
  const auto fetch_links = [&] {
    if (links_left-- <= 0) return;
    MYOP_UNROLL
    for (int i = 0; i < kStepChunks / 2; ++i) links[i] = __ldg(pairs + i * kRun<T>);
    pairs += kStepPixels<T> / 2;
  };
  Run runs[kStepChunks];
  uint32_t factors[kStepChunks];
  const auto fetch = [&] {
    MYOP_UNROLL
    for (int i = 0; i < kStepChunks; ++i) {
      const uint4& pair = links[i / 2];
      const PackedLink link = i % 2 == 0 ? PackedLink{static_cast<int>(pair.x), pair.y}
                                         : PackedLink{static_cast<int>(pair.z), pair.w};
      runs[i] = link.load(source);
      factors[i] = link.factor;
    }
    fetch_links();
  };
  const auto take = [&](LeftWords<kRows>& words) {
    MYOP_UNROLL
    for (int i = 0; i < kStepChunks; ++i) {
      MYOP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const uint32_t word = scale_word<T>(runs[i].words[row], factors[i]);
        words[row][i] = kFloat ? word : transposed(word);
      }
    }
  };

  TileSums<kRows, kColumns> sums;
  fetch_links();
  product.run(sums, steps, next_tile, fetch, take);

  const RunPlace place = place_of_run<T>(pass, plan, first_run + (kFloat ? g : g / 2));
  const int64_t output_stride = pass.sweep.slots() * pass.channels.inputs;
  const int first_output = across % plan.column_tiles * kColumns + 2 * t;
  const int outputs_left = static_cast<int>(pass.channels.outputs) - first_output;
  float* corner =
      static_cast<float*>(args.sums) + place.slot * pass.channels.inputs + place.input +
      ((blockIdx.y * pass.channels.groups + group) * pass.channels.outputs + first_output) * output_stride;
  // A lane has four consecutive floats, or every other of eight. Its neighbour in g has the rest.
  const bool whole_runs = pass.channels.inputs % 4 == 0;
  const int first_input = kFloat ? 0 : g % 2 * 4;
  MYOP_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) {
    const int output = i / 2 * 8 + i % 2;
    Pack<float, 4> values;
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) values[row] = sums.at(row, i / 2, i % 2);
    if constexpr (!kFloat) {
      const bool odd = g % 2 != 0;
      const float first = __shfl_xor_sync(0xffffffff, odd ? values[0] : values[2], 4);
      const float second = __shfl_xor_sync(0xffffffff, odd ? values[1] : values[3], 4);
      values = odd ? Pack<float, 4>{first, values[2], second, values[3]}
                   : Pack<float, 4>{values[0], first, values[1], second};
    }
    if (output < outputs_left)
      write_sums(corner + output * output_stride + first_input, values, place.inputs_left - first_input,
                 whole_runs, plan.add);
  }
#endif
}

template <class T, int kColumns>
void launch_multiply(Cuda cuda, const WeightGradientArgs& args, const Plan& plan) {
  constexpr int kSharedBytes = TileProduct<T, kThreads, kColumns, kStages>::kSharedBytes;
  const auto kernel = multiply<T, kColumns>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  const dim3 grid(blocks_for(tiles_of(args.pass, plan), 1), static_cast<unsigned>(args.copies));
  kernel<<<grid, kThreads, kSharedBytes, cuda.stream>>>(args, plan);
}

template <class T>
__global__ void add_up(const WeightGradientArgs args, const Image gradient, int64_t elements) {
  const int64_t index = global_thread();
  if (index >= elements) return;
  const float* sums = static_cast<const float*>(args.sums) + index;
  float total = 0;
#pragma unroll 8
  for (int64_t copy = 0; copy < args.copies; ++copy) total += sums[copy * elements];
  const Sweep& sweep = args.pass.sweep;
  const Box filters{0, 0, {0, sweep.slot_rows}, {0, sweep.slot_columns}};
  const int64_t line = index / args.pass.channels.inputs;
  gradient.channel<T>(index - line * args.pass.channels.inputs)[gradient.offset(filters.pixel(line))] =
      cast<T>(total);
}

int64_t packed_bytes_per_pixel(const Pass& pass, const Plan& plan) {
  return pass.channels.groups * plan.column_tiles * plan.columns * (sizeof(Run) / run_of(pass.dtype));
}

}  // namespace

int64_t fused_weight_gradient_copies(Cuda, const Pass& pass, int64_t most) {
  const Plan plan = make_plan(pass);
  const int64_t at_once = multiprocessors() * kBlocksPerSm;
  // Starting a block and adding up its sums take about as long as this many steps.
  constexpr int64_t kOverhead = 24;
  const auto cost = [&](int64_t copies) {
    return ceil_div(tiles_of(pass, plan) * copies, at_once) *
           (ceil_div<int64_t>(plan.steps, copies) + kOverhead);
  };
  int64_t best = 1;
  for (int64_t copies = 2; copies <= std::min(most, at_once); ++copies) {
    if (cost(copies) < cost(best)) best = copies;
  }
  return best;
}

int64_t fused_weight_gradient_bytes_per_pixel(Cuda, const Pass& pass) {
  return packed_bytes_per_pixel(pass, make_plan(pass)) + pass.sweep.slots() * sizeof(PackedLink);
}

void weight_gradient_fused(Cuda cuda, const WeightGradientArgs& args, bool add, void* workspace) {
  const Pass& pass = args.pass;
  const int run = run_of(pass.dtype);
  Plan plan = make_plan(pass);
  const int64_t padded = int64_t{plan.steps} * kStepChunks * run;
  plan.add = add;
  plan.tiles = static_cast<Run*>(workspace);
  plan.links = reinterpret_cast<PackedLink*>(static_cast<char*>(workspace) +
                                             padded * packed_bytes_per_pixel(pass, plan));

  dispatch_fused(pass.dtype, [&]<class T>() {
    const unsigned tiles = blocks_for(pass.channels.groups * plan.column_tiles * plan.steps, 1);
    const auto pack = has_strided_target(pass) ? pack_gradient<T, true> : pack_gradient<T, false>;
    pack<<<tiles, plan.columns / run * kStepChunks, 0, cuda.stream>>>(pass, plan);
    list_links<T><<<blocks_for(padded, kBlockSize), kBlockSize, 0, cuda.stream>>>(pass, plan);
    if (plan.columns == 128) {
      launch_multiply<T, 128>(cuda, args, plan);
    } else {
      launch_multiply<T, 64>(cuda, args, plan);
    }
  });
}

void store_weight_gradient(Cuda cuda, const WeightGradientArgs& args, const Image& gradient) {
  const Channels& channels = args.pass.channels;
  const int64_t elements = channels.groups * channels.outputs * args.pass.sweep.slots() * channels.inputs;
  dispatch_fused(args.pass.dtype, [&]<class T>() {
    add_up<T><<<blocks_for(elements, kBlockSize), kBlockSize, 0, cuda.stream>>>(args, gradient, elements);
  });
}

}  // namespace myop::kernels::depth
