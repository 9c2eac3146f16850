// The CPU's implicit GEMM: im2col for a tile of rows and a block of inputs, times a block of weights. All
// three matrices stay near the L2 cache's size.
//
// Each thread makes a gather policy of its own, which holds one tile at a time. Its matrices are as written
// here in channels-last, and transposed otherwise, so that no gather has to transpose.
//
//   load(tile, kTileRows)                       takes that tile of the result's rows
//   rows(), padded_rows()                       its size, and that rounded up to whole vectors
//   live_taps()                                 a TapRange outside which no row gathers anything
//   im2col(columns, taps, first, inputs)        makes [padded rows, taps x inputs] from channel `first` on
//   epilogue(acc, first, outputs)               stores [rows, outputs] of the result
//   load_gradient(grads, first, outputs)        makes the same of the result's gradient
#pragma once

#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/gemm/block_gemm_cpu.h"
#include "kernels/gemm/gemm.h"

namespace myop::kernels::gemm {
inline namespace CPU_CAPABILITY {

struct TapRange {
  int64_t first;
  int64_t end;

  int64_t count() const { return std::max<int64_t>(end - first, 0); }
};

struct TiledProblem {
  Channels channels;
  int64_t rows;
  int64_t taps;
  bool channels_last;
};

// `count` items in blocks of up to `limit`, as equal as whole vectors allow.
struct Blocks {
  int64_t items;
  int64_t size;
  int64_t count;

  Blocks(int64_t all, int64_t limit) : items(all) {
    constexpr int64_t kWidestVector = 16;
    const int64_t even = ceil_div(all, ceil_div(all, limit));
    size = std::min(all, ceil_div(even, kWidestVector) * kWidestVector);
    count = ceil_div(all, size);
  }

  int64_t first(int64_t block) const { return block * size; }
  int64_t size_of(int64_t block) const { return std::min(size, items - first(block)); }
};

// The epilogue of one row in channels-last. `bias` may be null.
template <class T>
MYOP_INLINE void store_with_bias(T* to, const Acc<T>* sums, const T* bias, int64_t outputs) {
  AnyRow<T>{outputs}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
    const auto sum = lanes.load(sums + c);
    lanes.store(to + c, bias == nullptr ? sum : sum + lanes.load(bias + c));
  });
}

template <class T>
class TiledGemm {
  using A = Acc<T>;

 public:
  static constexpr int64_t kTileRows = 128;

  explicit TiledGemm(const TiledProblem& problem)
      : problem_(problem),
        outputs_(problem.channels.outputs, gemm_.k_per_element() * kMaxN),
        inputs_(problem.channels.inputs,
                std::max<int64_t>(gemm_.k_per_element() * kMaxK / problem.taps / 16, 1) * 16) {}

  template <class MakeGather>
  void convolve(const Weights& filter, const MakeGather& make_gather) const {
    const std::vector<Matrix<A>> weights = pack_weights(filter);
    const int64_t tasks = tiles() * outputs_.count;
    parallel_for(tasks, work() / tasks, [&](int64_t begin, int64_t end) {
      auto gather = make_gather();
      Matrix<A> columns;
      Matrix<A> acc;
      for (int64_t task = begin; task < end; ++task) {
        gather.load(task % tiles(), kTileRows);
        convolve_tile(gather, weights, task / tiles(), columns, acc);
      }
    });
  }

  // Split-K: each of the partials [splits, groups, outputs, taps, inputs] gains that of a share of the rows.
  template <class MakeGather>
  void weight_gradient(A* partials, int64_t splits, const MakeGather& make_gather) const {
    parallel_queue(splits * problem_.channels.groups * outputs_.count * inputs_.count, work(),
                   [&](int64_t task) {
                     auto gather = make_gather();
                     weight_gradient_block(gather, task, partials, splits);
                   });
  }

 private:
  // With VNNI pairs a block takes twice these: its operands are half the size, and it is so fast that im2col
  // and reloading the accumulators would show.
  static constexpr int64_t kMaxN = 256;
  static constexpr int64_t kMaxK = 320;

  int64_t tiles() const { return ceil_div(problem_.rows, kTileRows); }

  int64_t work() const {
    const Channels& channels = problem_.channels;
    return problem_.rows * problem_.taps * channels.groups * channels.inputs *
           ceil_div<int64_t>(channels.outputs, 32);
  }

  // A VNNI pair must not straddle their edge.
  TapRange taps_to_multiply(TapRange live) const {
    return live.count() > 0 && problem_.channels.inputs % 2 == 0 ? live : TapRange{0, problem_.taps};
  }

  // For each group, block of outputs and block of inputs: [taps x inputs, outputs], or its transpose.
  std::vector<Matrix<A>> pack_weights(const Weights& filter) const {
    const int64_t taps = problem_.taps;
    std::vector<int64_t> tap_offsets(taps);
    for (int64_t tap = 0; tap < taps; ++tap) tap_offsets[tap] = filter.offset(0, 0, 0, tap);
    std::vector<Matrix<A>> blocks(problem_.channels.groups * outputs_.count * inputs_.count);
    parallel_for(std::ssize(blocks), outputs_.size * inputs_.size * taps, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t input_block = index % inputs_.count;
        const int64_t output_block = index / inputs_.count % outputs_.count;
        const int64_t width = inputs_.size_of(input_block);
        const int64_t height = outputs_.size_of(output_block);
        const T* corner = static_cast<const T*>(filter.data) +
                          filter.offset(index / inputs_.count / outputs_.count, outputs_.first(output_block),
                                        inputs_.first(input_block), 0);
        Matrix<A> rows;
        rows.resize_to_zeros(height, taps * width);
        for (int64_t output = 0; output < height; ++output) {
          A* to = rows[output];
          for (const int64_t tap_offset : tap_offsets) {
            const T* from = corner + output * filter.output_stride + tap_offset;
            for (int64_t input = 0; input < width; ++input)
              *to++ = cast<A>(from[input * filter.input_stride]);
          }
        }
        if (problem_.channels_last) {
          blocks[index].transpose(rows, height, taps * width);
          gemm_.prepare_right(blocks[index], taps * width);
        } else {
          gemm_.prepare_left(rows, height);
          blocks[index] = std::move(rows);
        }
      }
    });
    return blocks;
  }

  template <class Gather>
  void convolve_tile(const Gather& gather, const std::vector<Matrix<A>>& weights, int64_t output_block,
                     Matrix<A>& columns, Matrix<A>& acc) const {
    const Channels& channels = problem_.channels;
    const bool channels_last = problem_.channels_last;
    const int64_t height = outputs_.size_of(output_block);
    const int64_t padded = gather.padded_rows();
    const TapRange taps = taps_to_multiply(gather.live_taps());
    acc.resize(channels_last ? padded : height, channels_last ? height : padded);
    for (int64_t group = 0; group < channels.groups; ++group) {
      for (int64_t block = 0; block < inputs_.count; ++block) {
        const int64_t width = inputs_.size_of(block);
        const int64_t inner = taps.count() * width;
        const int64_t skipped = taps.first * width / gemm_.k_per_element();
        const MatrixView<A> filter =
            weights[(group * outputs_.count + output_block) * inputs_.count + block].rows();
        gather.im2col(columns, taps, group * channels.inputs + inputs_.first(block), width);
        if (channels_last) {
          gemm_.prepare_left(columns, padded);
          gemm_.multiply(block > 0, acc.rows(), columns.rows(), filter.from(skipped, 0),
                         {padded, height, inner});
        } else {
          gemm_.prepare_right(columns, inner);
          gemm_.multiply(block > 0, acc.rows(), filter.from(0, skipped), columns.rows(),
                         {height, padded, inner});
        }
      }
      gather.epilogue(acc, group * channels.outputs + outputs_.first(output_block), height);
    }
  }

  // `task` counts splits, groups, blocks of outputs and blocks of inputs.
  template <class Gather>
  void weight_gradient_block(Gather& gather, int64_t task, A* partials, int64_t splits) const {
    const Channels& channels = problem_.channels;
    const bool channels_last = problem_.channels_last;
    const int64_t first_input = inputs_.first(task % inputs_.count);
    const int64_t width = inputs_.size_of(task % inputs_.count);
    const int64_t first_output = outputs_.first(task / inputs_.count % outputs_.count);
    const int64_t height = outputs_.size_of(task / inputs_.count % outputs_.count);
    const int64_t group = task / inputs_.count / outputs_.count % channels.groups;
    const int64_t split = task / inputs_.count / outputs_.count / channels.groups;
    const int64_t inner = problem_.taps * width;

    Matrix<A> columns;
    Matrix<A> grads;
    Matrix<A> transposed;
    Matrix<A> acc;
    acc.resize_to_zeros(channels_last ? height : inner, channels_last ? inner : height);
    for (int64_t tile = tiles() * split / splits; tile < tiles() * (split + 1) / splits; ++tile) {
      gather.load(tile, kTileRows);
      const TapRange live = taps_to_multiply(gather.live_taps());
      const int64_t padded = gather.padded_rows();
      gather.im2col(columns, live, group * channels.inputs + first_input, width);
      gather.load_gradient(grads, group * channels.outputs + first_output, height);
      if (channels_last) {
        transposed.transpose(grads, gather.rows(), height);
        gemm_.prepare_left(transposed, height);
        gemm_.prepare_right(columns, padded);
        gemm_.multiply(true, acc.rows().from(0, live.first * width), transposed.rows(), columns.rows(),
                       {height, live.count() * width, padded});
      } else {
        transposed.transpose(grads, height, padded);
        gemm_.prepare_left(columns, live.count() * width);
        gemm_.prepare_right(transposed, padded);
        gemm_.multiply(true, acc.rows().from(live.first * width, 0), columns.rows(), transposed.rows(),
                       {live.count() * width, height, padded});
      }
    }

    if (!channels_last) transposed.transpose(acc, inner, height);
    for (int64_t output = 0; output < height; ++output) {
      const int64_t row = (split * channels.groups + group) * channels.outputs + first_output + output;
      for (int64_t tap = 0; tap < problem_.taps; ++tap) {
        const A* sums = (channels_last ? acc : transposed)[output] + tap * width;
        A* to = partials + (row * problem_.taps + tap) * channels.inputs + first_input;
        for (int64_t input = 0; input < width; ++input) to[input] += sums[input];
      }
    }
  }

  TiledProblem problem_;
  BlockGemm<T> gemm_;
  Blocks outputs_;
  Blocks inputs_;
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::gemm
