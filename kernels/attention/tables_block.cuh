// The shared memory of the kernel with tables, and what all of its warps know.
#pragma once

#include "kernels/attention/tables_packing.cuh"
#include "kernels/common/cuda/shared_address.cuh"

namespace myop::kernels::attention::tables {

constexpr int kOwners = kWarpSize;
constexpr int kOthers = kFragmentSize;  // taken in each step

// The warps in order: those that weigh pairs, those that hold the tables, and one that loads.
constexpr int kPairWarps = 4;
constexpr int kTableWarps = kAxes;
constexpr int kThreads = (kPairWarps + kTableWarps + 1) * kWarpSize;

// The part whose size is fixed. Rows are padded so that an operand has no bank conflict, whichever way it
// lies.
template <int kHeadTiles, Pass kPass>
struct Shared {
  static constexpr int kInputs = kPass == Pass::kForward ? 1 : 2;
  static constexpr int kResults = kPass == Pass::kKey ? 2 : 1;
  static constexpr int kRowStride = kHeadTiles * kFragmentSize + 4;
  static constexpr int kSumStride = kHeadTiles * kFragmentSize + 8;
  static constexpr int kWeightStride = kOwners + 4;

  struct alignas(16) Others {
    float rows[2][kOthers][kRowStride];
    uint32_t places[4][kOthers];  // word by word, so that a warp reads four of its others at once
    Softmax<float> softmaxes[kPass == Pass::kKey ? kOthers : 2];
  };

  float own[kInputs][kOwners][kRowStride];
  Place own_places[kOwners];
  Range own_windows[kOwners];
  Softmax<float> own_softmaxes[kPass == Pass::kQuery ? kOwners : 2];
  float sums[kResults][kOwners][kSumStride];
  Others others[2];  // of this step and the last
  // Forward, the softmax. Backward, the scores' gradient and then the softmax.
  float weights[kInputs][kOthers][kWeightStride];
  uint32_t entries[kAxes][kPairWarps][kOwners];  // a byte for each pair
  float exchange[kPairWarps + 1][kOwners];
};

// The part that follows it, in floats.
//
// The owners' products with a table, and their histograms, are [axis][entry][owner]. Lane l only ever looks
// up owner l, so no two lanes meet in a bank, or need an atomic. An other's products are a row: first those
// with the owners, then those with the rows of a table, if it has one.
struct Layout {
  int row_blocks;
  int packed_blocks;
  int axis_stride;
  std::array<int, 2> own_products;
  std::array<int, 2> other_products;
  std::array<int, 2> other_strides;
  std::array<int, 2> histograms;  // negative where none is needed
  int size;

  explicit Layout(const PassArgs& args)
      : row_blocks(tables::row_blocks(args.geometry.length)),
        packed_blocks(tables::packed_blocks(args.geometry.length)) {
    const int rows = row_blocks * kFragmentSize;
    const int inputs = args.pass == Pass::kForward ? 1 : 2;
    axis_stride = ceil_div(rows, kAxes) * kOwners + 8;
    own_products = {0, kAxes * axis_stride};
    size = (args.pass == Pass::kQuery ? 2 : 1) * kAxes * axis_stride;
    for (int input = 0; input < inputs; ++input) {
      other_products[input] = size;
      other_strides[input] = kOwners + (input == 0 || args.pass == Pass::kKey ? rows : 0) + 8;
      size += kOthers * other_strides[input];
    }
    // Once the products are dead, three partial results take their place.
    size = std::max(size, kAxes * kOwners * (head_tiles(args.channels) * kFragmentSize + 8));
    const bool joins_result = args.results[0] && args.own_tables[args.pass == Pass::kForward ? 1 : 0];
    const std::array needed{joins_result || args.table_grads[0], args.table_grads[1] != nullptr};
    for (int i = 0; i < 2; ++i) {
      histograms[i] = needed[i] ? size : -1;
      size += needed[i] ? kAxes * axis_stride : 0;
    }
  }
};

// Each kind of warp runs a loop of its own, so that none pays for another's registers. __syncthreads would
// have to be the same statement in all of them, so they meet at named barriers. Every warp reaches every
// barrier, in this order. A cell says what a role does before that barrier.
//
//   barrier           pair warps                      table warps          loader warp
//   1 once            load the owners                 clear histograms     stage the first others
//   2 each step       first: multiply the owners;     multiply the others  multiply the others
//                     later: fill the histograms      with the tables      with the owners
//                     and sum the last step's rows
//   3 each step       weigh the pairs                                      stage the next others
//   4 if 3 says so    exchange the maxima
//   5 likewise        rescale, and weigh again
//   6 once            finish the last step's sums
//
// Only the forward pass votes at 3, on whether the softmax moves its reference. Pair warps follow this in
// PairWarp::run, the others in Block::follow_steps, and all reach 6 in multiply_histogram.
__device__ __forceinline__ void synchronize_block() {
  ptx::barrier_sync<1, kThreads>();
}

__device__ __forceinline__ bool synchronize_block_or(bool flag) {
  return ptx::barrier_or<2, kThreads>(flag);
}

// Unlike __ldg, this stays before a barrier, and so arrives during the wait.
__device__ __forceinline__ float4 load_early(const float4* from) {
  return __ldca(from);
}

// Two operands from the registers of an instruction's left or right operand.
template <class Result>
__device__ __forceinline__ std::array<Result, 2> on_left(float4 values) {
  return {Result(values.x, values.z), Result(values.y, values.w)};
}

template <class Result>
__device__ __forceinline__ std::array<Result, 2> on_right(float4 values) {
  return {Result(values.x, values.y), Result(values.z, values.w)};
}

// Stops the compiler from keeping both terms of these values for a whole loop, in twice the registers.
template <size_t kCount>
__device__ __forceinline__ void split_anew(std::array<float4, kCount>& values) {
  MYOP_UNROLL
  for (float4& four : values)
    ptx::opaque(four.x), ptx::opaque(four.y), ptx::opaque(four.z), ptx::opaque(four.w);
}

template <class T, int kHeadTilesValue, Pass kPassValue>
struct Block {
  using Element = T;
  static constexpr int kHeadTiles = kHeadTilesValue;
  static constexpr Pass kPass = kPassValue;
  using Memory = Shared<kHeadTiles, kPass>;
  using Feature = Tf32x3<sizeof(T) == 2>;
  using Float = Tf32x3<false>;

  static constexpr bool kForward = kPass == Pass::kForward;
  static constexpr bool kKey = kPass == Pass::kKey;
  static constexpr int kOwnTables = kPass == Pass::kQuery ? 2 : 1;
  static constexpr int kOtherTables = kKey ? 2 : 1;
  static constexpr int kMmaSteps = 2 * kHeadTiles;  // across a row
  static constexpr int kOthersFloats = sizeof(typename Memory::Others) / sizeof(float);

  // How many of its blocks of a table a warp holds at once. Three cover 48 entries.
  static constexpr int kHeldBlocks = kHeadTiles == 1 ? 3 : 1;

  const PassArgs& args;
  const Layout& layout;
  int first;
  Range owners;
  Range others;
  int head = fresh_head();
  int thread = fresh_thread();
  int warp = uniform(thread / kWarpSize);
  int lane = thread % kWarpSize;
  int g = lane / 4;
  int t = lane % 4;

  // From threadIdx and blockIdx, the compiler works out every warp's addresses before the loop over tiles,
  // and spills them.
  static __device__ __forceinline__ int fresh_thread() {
    const unsigned index = ptx::tid_x();
    __builtin_assume(index < kThreads);
    return static_cast<int>(index);
  }

  static __device__ __forceinline__ int fresh_head() {
    const unsigned index = ptx::ctaid_y();
    __builtin_assume(index <= UINT16_MAX);
    return static_cast<int>(index);
  }

  static __device__ __forceinline__ Memory& shared() { return *shared_array<Memory>(); }
  static __device__ __forceinline__ float* floats() { return reinterpret_cast<float*>(&shared() + 1); }
  static __device__ __forceinline__ SharedAddress address(int offset) {
    return SharedAddress(floats()) + offset;
  }
  static constexpr __device__ Table own_table(int input) {
    return input == 1 ? kTableV : kKey ? kTableK : kTableQ;
  }
  static constexpr __device__ Table other_table(int input) {
    return input == 1 ? kTableV : kKey ? kTableQ : kTableK;
  }

  // The lane's first float4. Each later pair of operands is kWarpSize further on.
  __device__ __forceinline__ const float4* packed(Table table, Use use) const {
    const unsigned size = layout.packed_blocks * kMmaSteps * kWarpSize;
    const unsigned matrix = (head * kTables + table) * kUses + use;
    return args.packed_tables + uint64_t{matrix} * size + lane;
  }

  // Where a table's row starts among the owners' products, or in a histogram.
  __device__ __forceinline__ int row_offset(unsigned row) const {
    return static_cast<int>(row % kAxes * layout.axis_stride + row / kAxes * kOwners);
  }

  __device__ __forceinline__ Softmax<float> softmax_at(int position) const {
    return args.softmax_at<float>(head, first + position);
  }

  // One of eight rows for each four lanes to store, such that neighbours use different banks.
  __device__ __forceinline__ int spread_row() const { return g / 2 + g % 2 * 4; }

  // Two operands: 16 rows of 8 channels, with elements t and t + 4 of each row.
  using Operands = std::array<Feature, 2>;

  // Where the lane points load_left or load_right, for the operands that start at `corner` of some rows.
  __device__ __forceinline__ SharedAddress left_address(const float* corner) const {
    return (SharedAddress(corner) + lane % 16 * Memory::kRowStride + lane / 16 * 4).opaque();
  }

  __device__ __forceinline__ SharedAddress right_address(const float* corner) const {
    return (SharedAddress(corner) + (lane % 8 + lane / 16 * 8) * Memory::kRowStride + lane / 8 % 2 * 4)
        .opaque();
  }

  static __device__ __forceinline__ Operands load_left(SharedAddress from) {
    return on_left<Feature>(from.load_matrices());
  }
  static __device__ __forceinline__ Operands load_right(SharedAddress from) {
    return on_right<Feature>(from.load_matrices());
  }

  // Where the lane's part of a 16 x 8 result starts among an other's products.
  __device__ __forceinline__ SharedAddress products_address(int input, int column) const {
    return (address(layout.other_products[input]) + g * layout.other_strides[input] + column + 2 * t)
        .opaque();
  }

  // The schedule of the warps that take no part in the weighing. `multiply` gets the distance from the first
  // buffer to the step's.
  template <class Multiply, class Stage>
  __device__ __forceinline__ void follow_steps(const Multiply& multiply, const Stage& stage) const {
    synchronize_block();
    int buffer = 0;
    for (int start = others.begin; start < others.end; start += kOthers, buffer ^= 1) {
      multiply(buffer * kOthersFloats);
      synchronize_block();
      stage(shared().others[buffer ^ 1], start + kOthers);
      if constexpr (!kForward) {
        synchronize_block();
      } else if (synchronize_block_or(false)) {
        // The softmax is moving its reference.
        synchronize_block();
        synchronize_block();
      }
    }
  }
};

__device__ __forceinline__ void store_floats(float* to, const Quad<float>& quad) {
  *reinterpret_cast<float4*>(to) = {quad[0], quad[1], quad[2], quad[3]};
}

__device__ __forceinline__ Quad<float> load_floats(const float* from) {
  const float4 values = *reinterpret_cast<const float4*>(from);
  return {values.x, values.y, values.z, values.w};
}

}  // namespace myop::kernels::attention::tables
