// The warps that bring in the others, and multiply them with the owners and with the tables.
#pragma once

#include "kernels/attention/tables_block.cuh"

namespace myop::kernels::attention::tables {

// Each takes every third block of a table's rows. Short rows stay in registers from step to step.
template <class Block>
__device__ __forceinline__ void run_table_warp(const Block& block) {
  using Columns = std::array<float4, Block::kMmaSteps>;
  constexpr int kResident = Block::kHeadTiles == 1 ? Block::kHeldBlocks : 0;
  constexpr int kTablesHere = Block::kOtherTables;
  const Layout& layout = block.layout;
  const int first_block = block.warp - kPairWarps;
  const int blocks = (layout.row_blocks - first_block + kTableWarps - 1) / kTableWarps;

  std::array<const float4*, kTablesHere> tables;
  std::array<SharedAddress, kTablesHere> tops;
  std::array<SharedAddress, kTablesHere> bottoms;
  std::array<std::array<Columns, Block::kHeldBlocks>, kTablesHere> resident;
  const auto load_columns = [&](int input, int i) {
    Columns columns;
    MYOP_UNROLL
    for (int k = 0; k < Block::kMmaSteps; ++k)
      columns[k] = __ldg(tables[input] + (i * kTableWarps * Block::kMmaSteps + k) * kWarpSize);
    return columns;
  };
  MYOP_UNROLL
  for (int input = 0; input < kTablesHere; ++input) {
    tables[input] =
        block.packed(Block::other_table(input), kOnRight) + first_block * Block::kMmaSteps * kWarpSize;
    tops[input] = block.products_address(input, kOwners + first_block * kFragmentSize);
    bottoms[input] = (tops[input] + 8 * layout.other_strides[input]).opaque();
    MYOP_UNROLL
    for (int i = 0; i < kResident; ++i) resident[input][i] = load_columns(input, i);
  }

  // The histograms come last.
  const int zeros = layout.histograms[0] >= 0 ? layout.histograms[0] : layout.histograms[1];
  if (zeros >= 0) {
#pragma unroll 4
    for (int i = zeros + 4 * (block.thread - kPairWarps * kWarpSize); i < layout.size;
         i += 4 * kTableWarps * kWarpSize) {
      store_floats(Block::floats() + i, {});
    }
  }

  const SharedAddress others = block.left_address(Block::shared().others[0].rows[0][0]);
  const auto multiply = [&](int buffer) {
    MYOP_UNROLL
    for (int input = 0; input < kTablesHere; ++input) {
      std::array<typename Block::Operands, Block::kMmaSteps> rows;
      MYOP_UNROLL
      for (int k = 0; k < Block::kMmaSteps; ++k)
        rows[k] = Block::load_left(others + buffer + input * kOthers * Block::Memory::kRowStride + 8 * k);
      const auto multiply_block = [&](int i, const Columns& columns) {
        std::array<MmaAccumulator, 2> sums;
        MYOP_UNROLL
        for (int j = 0; j < 2 * Block::kMmaSteps; ++j) {
          multiply_add(sums[j % 2], rows[j / 2], on_right<typename Block::Float>(columns[j / 2])[j % 2]);
        }
        if (i >= blocks) return;
        MYOP_UNROLL
        for (int n = 0; n < 2; ++n) {
          (tops[input] + i * kTableWarps * kFragmentSize + 8 * n).store(sums[n].top);
          (bottoms[input] + i * kTableWarps * kFragmentSize + 8 * n).store(sums[n].bottom);
        }
      };
      MYOP_UNROLL
      for (int i = 0; i < kResident; ++i) {
        split_anew(resident[input][i]);
        multiply_block(i, resident[input][i]);
      }
#pragma unroll 1
      for (int i = kResident; i < blocks; ++i) multiply_block(i, load_columns(input, i));
    }
  };
  block.follow_steps(multiply, [](auto&, int) {});
}

// No load is waited for: a step's points are found two steps ahead, and their rows fetched one step ahead.
template <class Block>
class LoaderWarp {
  using T = typename Block::Element;
  using Memory = typename Block::Memory;

 public:
  explicit __device__ __forceinline__ LoaderWarp(const Block& block)
      : block_(block),
        readers_{
            {{block.args, block.args.other[0], block.head}, {block.args, block.args.other[1], block.head}}} {}

  __device__ __forceinline__ void run() {
    find_points(block_.others.begin);
    fetch(block_.others.begin);
    others_ = block_.left_address(Block::shared().others[0].rows[0][0]);
    own_ = block_.right_address(Block::shared().own[0][0]);
    MYOP_UNROLL
    for (int input = 0; input < Memory::kInputs; ++input)
      products_[input] = block_.products_address(input, 0);
    stage(Block::shared().others[0], block_.others.begin);
    block_.follow_steps([&](int buffer) { multiply_with_owners(buffer); },
                        [&](auto& others, int start) { stage(others, start); });
  }

 private:
  // Past the end the last other is repeated. It is masked, and no stranger to the tile's windows.
  __device__ __forceinline__ int position(int start, int row) const {
    return block_.first + min(start + row, block_.others.end - 1);
  }

  __device__ __forceinline__ void find_points(int start) {
    MYOP_UNROLL
    for (int half = 0; half < 2; ++half)
      points_[half] = point_at(block_.args, position(start, block_.spread_row() + 8 * half));
  }

  __device__ __forceinline__ void fetch(int start) {
    const PassArgs& args = block_.args;
    MYOP_UNROLL
    for (int input = 0; input < 2; ++input) rows_[input] = readers_[input].fragments(points_);
    const int mine = position(start, block_.lane % kOthers);
    place_ = *reinterpret_cast<const uint4*>(args.places + mine);
    if constexpr (Block::kKey) softmax_ = block_.softmax_at(mine - block_.first);
    find_points(start + kOthers);
  }

  __device__ __forceinline__ void stage(typename Memory::Others& others, int start) {
    if (start >= block_.others.end) return;
    MYOP_UNROLL
    for (int input = 0; input < 2; ++input) {
      MYOP_UNROLL
      for (int i = 0; i < 2 * Block::kHeadTiles; ++i) {
        store_floats(
            &others.rows[input][block_.spread_row() + i % 2 * 8][i / 2 * kFragmentSize + fragment_column()],
            widen(rows_[input][i / 2][i % 2]));
      }
    }
    if (block_.lane < kOthers) {
      const std::array words{place_.x, place_.y, place_.z, place_.w};
      MYOP_UNROLL
      for (int i = 0; i < 4; ++i) others.places[i][block_.lane] = words[i];
      if constexpr (Block::kKey) others.softmaxes[block_.lane] = softmax_;
    }
    if (start + kOthers < block_.others.end) fetch(start + kOthers);
  }

  __device__ __forceinline__ void multiply_with_owners(int buffer) const {
    MYOP_UNROLL
    for (int input = 0; input < Memory::kInputs; ++input) {
      std::array<MmaAccumulator, kOwners / 8> sums;
      MYOP_UNROLL
      for (int k = 0; k < Block::kMmaSteps; ++k) {
        const auto rows = Block::load_left(others_ + buffer + input * kOthers * Memory::kRowStride + 8 * k);
        MYOP_UNROLL
        for (int half = 0; half < 2; ++half) {
          const auto own =
              Block::load_right(own_ + (input * kOwners + half * kFragmentSize) * Memory::kRowStride + 8 * k);
          multiply_add(sums[2 * half], rows, own[0]);
          multiply_add(sums[2 * half + 1], rows, own[1]);
        }
      }
      MYOP_UNROLL
      for (int n = 0; n < kOwners / 8; ++n) {
        (products_[input] + 8 * n).store(sums[n].top);
        (products_[input] + 8 * block_.layout.other_strides[input] + 8 * n).store(sums[n].bottom);
      }
    }
  }

  const Block& block_;
  std::array<RowReader<T, Block::kHeadTiles>, 2> readers_;
  SharedAddress others_;
  SharedAddress own_;
  std::array<SharedAddress, Memory::kInputs> products_;
  std::array<uint32_t, 2> points_;
  std::array<std::array<Fragment<T>, Block::kHeadTiles>, 2> rows_;
  uint4 place_;
  Softmax<float> softmax_;
};

}  // namespace myop::kernels::attention::tables
