// The gradient to the weights on tensor cores: (taps x inputs) by rows, times the result's gradient. A first
// pass lists the gather entries, which all inputs then share. Another packs that gradient into tiles, unless
// it can be read in place.
#pragma once

#include "kernels/gemm/wgrad_plan.cuh"

namespace myop::kernels::gemm::wgrad {

// A lane reads one row of each chunk. Its entries are stored in pairs, for 16-byte loads.
template <class T, class Gather>
__global__ void list_entries_kernel(const Problem problem, const Gather gather, const Plan plan) {
  constexpr int kVector = kVectorSize<T>;
  const int64_t index = global_thread();
  const int64_t padded = int64_t{plan.steps} * kStepRows<T>;
  if (index >= padded) return;
  const int chunk = index % kStepRows<T> / kVector;
  GatherEntry* entries = plan.entries + index / kStepRows<T> * kStepRows<T> +
                         (chunk / 2 * kVector + index % kVector) * 2 + chunk % 2;
  const bool real = index < problem.rows;
  const auto keep = [&](int64_t tap, int32_t source_row, float scale) {
    entries[tap * padded] =
        real ? GatherEntry::of<T>(source_row, plan.row_bytes, scale) : GatherEntry::none();
  };
  gather.for_each_entry(gather.row(real ? index : 0), keep, 0, 1);
}

// A thread transposes a square: a vector of outputs in each row of a chunk.
template <class T, bool kStrided, class Gather>
__global__ void pack_gradient_kernel(const Problem problem, const Gather gather, const Plan plan) {
  constexpr int kVector = kVectorSize<T>;
  const int chunk = threadIdx.x % kStepChunks;
  const int column = threadIdx.x / kStepChunks * kVector;
  const unsigned tiles_across = plan.column_tiles * static_cast<unsigned>(problem.channels.groups);
  const unsigned across = blockIdx.x % tiles_across;
  const int64_t step = blockIdx.x / tiles_across;
  const int output = across % plan.column_tiles * plan.columns + column;
  const T* start = problem.target_channel<T>(across / plan.column_tiles * problem.channels.outputs + output);

  const int64_t first = step * kStepRows<T> + chunk * kVector;
  auto row = gather.row(first);
  Vector vectors[kVector];
  MYOP_UNROLL
  for (int i = 0; i < kVector; ++i, row = gather.next(row)) {
    const int wanted = first + i < problem.rows ? static_cast<int>(problem.channels.outputs) - output : 0;
    const T* from = start + gather.target_offset(row);
    vectors[i] = kStrided ? load_strided(from, wanted, problem.target_channel_stride)
                          : load_vector_if(wanted > 0, from);
  }

  Vector* tile = plan.tiles + (int64_t{across} * plan.steps + step) * plan.columns * kStepChunks;
  MYOP_UNROLL
  for (int i = 0; i < kVector; ++i) {
    Vector packed;
    MYOP_UNROLL
    for (int word = 0; word < 4; ++word) {
      if constexpr (std::is_same_v<T, float>) {
        packed.words[word] = rounded_word<T>(vectors[word].words[i]);
      } else {
        packed.words[word] = __byte_perm(vectors[2 * word].words[i / 2], vectors[2 * word + 1].words[i / 2],
                                         i % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
    tile[tile_chunk(column + i, chunk)] = packed;
  }
}

struct VectorPlace {
  int tap;
  int input;
  int inputs_left;  // a vector that only pads the tile has none: it repeats the first, and is not stored
};

template <class T>
__device__ __forceinline__ VectorPlace place_of(const Problem& problem, const Plan& plan, int64_t vector) {
  if (vector >= plan.vectors) return {};
  const int64_t line = vector / plan.block_vectors;
  const int input = (line / problem.taps * plan.block_vectors + vector % plan.block_vectors) * kVectorSize<T>;
  return {static_cast<int>(line % problem.taps), input, static_cast<int>(problem.channels.inputs) - input};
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

template <class T, int kColumns, bool kScaled, bool kInPlace>
__device__ __forceinline__ void multiply_split(const Problem& problem, const Plan& plan,
                                               const Partials& partials, const TensorMap& map) {
  constexpr bool kFloat = std::is_same_v<T, float>;
  constexpr int kVector = kVectorSize<T>;
  const Channels& channels = problem.channels;
  const Mainloop<T, kThreads, kColumns, kStages> mainloop;
  __syncthreads();

  const unsigned across = blockIdx.x / plan.row_tiles;
  const int64_t group = across / plan.column_tiles;
  const int first_step = int64_t{plan.steps} * blockIdx.y / gridDim.y;
  const int steps = int64_t{plan.steps} * (blockIdx.y + 1) / gridDim.y - first_step;
  int64_t tile = int64_t{across} * plan.steps + first_step;
  MappedTile mapped{&map, static_cast<int>(group * channels.outputs + across % plan.column_tiles * kColumns),
                    (first_step - 1) * kStepRows<T>};
  const auto next_tile = [&] {
    if constexpr (kInPlace) {
      mapped.row += kStepRows<T>;
      return mapped;
    } else {
      return plan.tiles + tile++ * (kColumns * kStepChunks);
    }
  };

  // The tensor cores want M spread over g. A float is loaded there; 16-bit pairs are loaded with K spread
  // over g, and transposed.
  const int g = threadIdx.x % kWarpSize / 4;
  const int t = threadIdx.x % 4;
  const int64_t warp =
      int64_t{blockIdx.x % plan.row_tiles} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int64_t first_vector = warp * (kWarpRows / kVector);
  const VectorPlace own = place_of<T>(problem, plan, first_vector + (kFloat ? g : t));
  const Vector* source = problem.source + group * (plan.vectors / problem.taps) + own.input / kVector;
  const auto* pairs = reinterpret_cast<const uint4*>(
                          plan.entries + (int64_t{own.tap} * plan.steps + first_step) * kStepRows<T>) +
                      (kFloat ? t : g);

  uint4 entries[kStepChunks / 2];
  int entries_left = steps;
  const auto fetch_entries = [&] {
    if (entries_left-- <= 0) return;
    MYOP_UNROLL
    for (int i = 0; i < kStepChunks / 2; ++i) entries[i] = __ldg(pairs + i * kVector);
    pairs += kStepRows<T> / 2;
  };
  Vector vectors[kStepChunks];
  uint32_t scales[kStepChunks];
  const auto fetch = [&] {
    MYOP_UNROLL
    for (int i = 0; i < kStepChunks; ++i) {
      const uint4& pair = entries[i / 2];
      const GatherEntry entry = i % 2 == 0 ? GatherEntry{pair.x, pair.y} : GatherEntry{pair.z, pair.w};
      vectors[i] = entry.load(source);
      scales[i] = entry.scale;
    }
    fetch_entries();
  };
  const auto take = [&](FragmentA<kLaneRows>& words) {
    MYOP_UNROLL
    for (int i = 0; i < kStepChunks; ++i) {
      MYOP_UNROLL
      for (int row = 0; row < kLaneRows; ++row) {
        const uint32_t word = operand_word<T, kScaled>(vectors[i].words[row], scales[i]);
        words[row][i] = kFloat ? word : ptx::movmatrix_trans(word);
      }
    }
  };

  Accumulators<kLaneRows, kColumns> acc;
  fetch_entries();
  mainloop.run(acc, steps, next_tile, fetch, take);

  const VectorPlace place = place_of<T>(problem, plan, first_vector + (kFloat ? g : g / 2));
  const int64_t output_stride = problem.taps * channels.inputs;
  const int first_output = across % plan.column_tiles * kColumns + 2 * t;
  const int outputs_left = static_cast<int>(channels.outputs) - first_output;
  float* to = partials.sums + place.tap * channels.inputs + place.input +
              ((blockIdx.y * channels.groups + group) * channels.outputs + first_output) * output_stride;
  // A lane has four consecutive floats, or every other of eight. Its neighbour in g has the rest.
  const bool aligned = channels.inputs % 4 == 0;
  const int first_input = kFloat ? 0 : g % 2 * 4;
  MYOP_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) {
    Pack<float, 4> values;
    MYOP_UNROLL
    for (int row = 0; row < kLaneRows; ++row) values[row] = acc.at(row, i / 2, i % 2);
    if constexpr (!kFloat) {
      const bool odd = g % 2 != 0;
      const float first = __shfl_xor_sync(kFullMask, odd ? values[0] : values[2], 4);
      const float second = __shfl_xor_sync(kFullMask, odd ? values[1] : values[3], 4);
      values = odd ? Pack<float, 4>{first, values[2], second, values[3]}
                   : Pack<float, 4>{values[0], first, values[1], second};
    }
    if (i / 2 * 8 + i % 2 < outputs_left)
      write_sums(to + first_input, values, place.inputs_left - first_input, aligned, partials.started);
    to += (i % 2 == 0 ? 1 : 7) * output_stride;
  }
}

template <class T, int kColumns, bool kScaled, bool kInPlace>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    wgrad_kernel(const Problem problem, const Plan plan, const Partials partials,
                 const __grid_constant__ TensorMap map) {
#if __CUDA_ARCH__ >= 800
  if constexpr (!kInPlace || kHasWgmma)
    multiply_split<T, kColumns, kScaled, kInPlace>(problem, plan, partials, map);
#endif
}

template <class T, bool kScaled, bool kInPlace>
void launch_wgrad(Cuda cuda, const Problem& problem, const Plan& plan, const Partials& partials,
                  const TensorMap& map = {}) {
  const auto launch = [&]<int kColumns>() {
    constexpr int kSharedBytes = Mainloop<T, kThreads, kColumns, kStages>::kSharedBytes;
    const auto kernel = wgrad_kernel<T, kColumns, kScaled, kInPlace>;
    allow_shared_memory(kernel, kSharedBytes);
    const dim3 grid(blocks_for(plan.tile_count(problem), 1), static_cast<unsigned>(partials.splits));
    kernel<<<grid, kThreads, kSharedBytes, cuda.stream>>>(problem, plan, partials, map);
  };
  plan.columns == 128 ? launch.template operator()<128>() : launch.template operator()<64>();
}

// Adds the problem's rows to the partials. It takes Plan::bytes_per_row() from the workspace for each.
// `in_place` is null, or where those rows of the gradient lie one after another, if can_read_in_place().
template <class Gather>
void accumulate(Cuda cuda, const Problem& problem, const Gather& gather, Partials& partials,
                const void* in_place = nullptr) {
  const int vector = vector_size(problem.dtype);
  Plan plan(problem);
  const int64_t padded = int64_t{plan.steps} * kStepChunks * vector;
  const int64_t bytes = padded * plan.bytes_per_row(problem, in_place != nullptr);
  auto* scratch = cuda.workspace.take<std::byte>(bytes);
  plan.tiles = reinterpret_cast<Vector*>(scratch);
  plan.entries = reinterpret_cast<GatherEntry*>(scratch + bytes) - padded * problem.taps;

  dispatch_gather_type<Gather>(problem.dtype, [&]<class T>() {
    if (in_place == nullptr) {
      const unsigned tiles = blocks_for(problem.channels.groups * plan.column_tiles * plan.steps, 1);
      const auto pack = problem.has_strided_target() ? pack_gradient_kernel<T, true, Gather>
                                                     : pack_gradient_kernel<T, false, Gather>;
      pack<<<tiles, plan.columns / vector * kStepChunks, 0, cuda.stream>>>(problem, gather, plan);
    }
    list_entries_kernel<T>
        <<<blocks_for(padded, kBlockSize), kBlockSize, 0, cuda.stream>>>(problem, gather, plan);
    if (in_place == nullptr) {
      launch_wgrad<T, Gather::kScaled, false>(cuda, problem, plan, partials);
    } else if constexpr (sizeof(T) == 2) {
      launch_wgrad<T, Gather::kScaled, true>(
          cuda, problem, plan, partials,
          tensor_map(in_place, problem.rows, problem.channels.groups * problem.channels.outputs));
    }
  });
  partials.started = true;
}

}  // namespace myop::kernels::gemm::wgrad
