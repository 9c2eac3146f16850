// A tile of rows lists its pairs by tap, so that nothing is multiplied for a missing neighbour. For each tap
// it gathers their sources, multiplies those by a panel of the weights, and adds the products to its
// accumulators.
#include "kernels/sparse/convolution.h"

#include <bit>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/gemm/microkernel_cpu.h"

namespace myop::kernels::sparse {
namespace {

using gemm::small_gemm;
using gemm::StridedView;

constexpr int64_t kPairsAtOnce = 64;

// Columns in panels that are as wide as the microkernel's block, and so stay in L1.
template <class A>
struct Panels {
  static constexpr int64_t kLanes = Vec<A>::size();

  int64_t columns;
  // Four vectors go better as two panels of two.
  int64_t size = (ceil_div(columns, kLanes) == 4 ? 2 : 3) * kLanes;
  int64_t count = ceil_div(columns, size);

  int64_t size_of(int64_t panel) const { return std::min(size, columns - panel * size); }
};

template <class T>
struct Source {
  const T* own;
  const T* merged;
  int centre;
  int64_t columns;

  MYOP_INLINE const T* row(int64_t tap, int64_t index) const {
    return (tap == centre ? own : merged) + index * columns;
  }
};

// sum += values * factors
template <class A, class T, class Factor>
MYOP_INLINE void add_products(A* sum, const T* values, const Factor* factors, int64_t count) {
  AnyRow<T>{count}.for_each_lanes([=](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
    lanes.store(sum + c, multiply_add(lanes.load(values + c), lanes.load(factors + c), lanes.load(sum + c)));
  });
}

template <class A, class T>
MYOP_INLINE void add_row(A* sum, const T* values, int64_t count) {
  AnyRow<T>{count}.for_each_lanes([=](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
    lanes.store(sum + c, lanes.load(sum + c) + lanes.load(values + c));
  });
}

// Bit i says whether entry i of up to 32 names a row.
MYOP_INLINE uint32_t present(const int32_t* entries, int count) {
  using Words = Vec<int32_t>;
  uint32_t mask = 0;
  if (count < Words::size()) {
    for (int i = 0; i < count; ++i) mask |= (entries[i] >= 0 ? 1U : 0U) << i;
    return mask;
  }
  for (int i = 0; i < count; i += Words::size()) {
    const int first = std::min<int>(i, count - Words::size());
    mask |= movemask(at::vec::cast<float>(Words::loadu(entries + first) > Words(-1))) << first;
  }
  return mask;
}

template <class T>
class Convolution {
  using A = Acc<T>;

 public:
  Convolution(const Pass& pass, const Source<T>& source, bool depthwise)
      : pass_(pass), source_(source), depthwise_(depthwise), panels_{pass.channels.outputs} {
    depthwise ? transpose_weights() : pack_weights();
  }

  void run(const Epilogue& epilogue, T* out) const {
    // The accumulators stay in L2, and a tap has enough pairs to repay reading its weights.
    const int64_t tile_rows = std::clamp<int64_t>((int64_t{1} << 16) / columns(), 64, 512);
    const int64_t work = pass_.rows * columns() * pass_.channels.inputs;
    const int64_t tiles =
        ceil_div(pass_.rows, std::min(tile_rows, ceil_div<int64_t>(pass_.rows, useful_threads(work))));
    constexpr int64_t kTilesPerTask = 4;  // which share their scratch memory
    const int64_t tasks =
        std::min(tiles, std::max<int64_t>(tiles / kTilesPerTask, int64_t{4} * useful_threads(work)));
    parallel_queue(tasks, work, [&](int64_t task) {
      Scratch scratch;
      for (int64_t tile = tiles * task / tasks; tile < tiles * (task + 1) / tasks; ++tile) {
        const int64_t first = pass_.rows * tile / tiles;
        const int64_t rows = pass_.rows * (tile + 1) / tiles - first;
        scratch.acc.resize_to_zeros(rows, columns());
        accumulate(first, rows, scratch);
        for (int64_t row = 0; row < rows; ++row) finish(epilogue, scratch.acc[row], first + row, out);
      }
    });
  }

 private:
  struct Scratch {
    Matrix<A> acc;
    Matrix<A> gathered;
    Matrix<A> products;
    std::vector<Pair> found;  // a row of the tile, and a tap
    std::vector<Pair> pairs;  // by tap
    std::vector<int64_t> ends;
  };

  int64_t columns() const { return pass_.channels.groups * pass_.channels.outputs; }

  A weight(int64_t group, int64_t output, int64_t input, int64_t tap) const {
    const gemm::Weights& weights = pass_.weights;
    return cast<A>(
        static_cast<const T*>(weights.data)[group * weights.group_stride + output * weights.output_stride +
                                            input * weights.input_stride + tap * weights.tap_column_stride]);
  }

  void transpose_weights() {
    weights_.resize(1);
    weights_[0].resize(pass_.taps, columns());
    for (int64_t tap = 0; tap < pass_.taps; ++tap) {
      for (int64_t group = 0; group < columns(); ++group) weights_[0][tap][group] = weight(group, 0, 0, tap);
    }
  }

  // For each group and panel, [taps x inputs, outputs].
  void pack_weights() {
    const int64_t inputs = pass_.channels.inputs;
    weights_.resize(pass_.channels.groups * panels_.count);
    parallel_for(std::ssize(weights_), pass_.taps * inputs * panels_.size, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t panel = index % panels_.count;
        const int64_t group = index / panels_.count;
        weights_[index].resize_to_zeros(pass_.taps * inputs, panels_.size_of(panel));
        for (int64_t line = 0; line < pass_.taps * inputs; ++line) {
          const int64_t tap = line / inputs;
          for (int64_t c = 0; c < panels_.size_of(panel); ++c)
            weights_[index][line][c] = weight(group, panel * panels_.size + c, line - tap * inputs, tap);
        }
      }
    });
  }

  void accumulate(int64_t first, int64_t rows, Scratch& scratch) const {
    const int taps = pass_.taps;
    const int32_t* table = pass_.table + first * taps;
    scratch.found.resize(std::max<size_t>(scratch.found.size(), taps * rows));
    Pair* const found = scratch.found.data();
    int64_t count = 0;
    for (int32_t row = 0; row < rows; ++row) {
      const int32_t* entries = table + int64_t{row} * taps;
      const bool skipped = pass_.lowest != nullptr && pass_.lowest[first + row] != first + row;
      const int end = skipped ? pass_.centre + 1 : taps;
      for (int tap = skipped ? std::max(pass_.centre, 0) : 0; tap < end; tap += 32) {
        for (uint32_t mask = present(entries + tap, std::min(end - tap, 32)); mask != 0; mask &= mask - 1)
          found[count++] = {row, tap + std::countr_zero(mask)};
      }
    }

    // A counting sort, which moves each tap's start to its end.
    scratch.pairs.resize(std::max<size_t>(scratch.pairs.size(), count));
    scratch.ends.assign(taps, 0);
    Pair* const pairs = scratch.pairs.data();
    int64_t* const ends = scratch.ends.data();
    for (const auto [row, tap] : std::span(found, count)) ++ends[tap];
    std::exclusive_scan(ends, ends + taps, ends, int64_t{0});
    const int64_t first_bytes = std::min<int64_t>(source_.columns * sizeof(T), 128);
    for (const auto [row, tap] : std::span(found, count)) {
      const int32_t entry = table[int64_t{row} * taps + tap];
      pairs[ends[tap]++] = {row, entry};
      prefetch(source_.row(tap, entry), first_bytes);
    }

    for (int64_t tap = 0, begin = 0; tap < taps; begin = ends[tap++]) {
      for (; begin < ends[tap]; begin += kPairsAtOnce)
        multiply(tap, pairs + begin, std::min(kPairsAtOnce, ends[tap] - begin), scratch);
    }
  }

  void multiply(int64_t tap, const Pair* pairs, int64_t count, Scratch& scratch) const {
    if (depthwise_) {
      for (int64_t i = 0; i < count; ++i)
        add_products(scratch.acc[pairs[i].output], source_.row(tap, pairs[i].input), weights_[0][tap],
                     columns());
      return;
    }
    const auto [groups, inputs, outputs] = pass_.channels;
    // A row that is a power of two long would put the microkernel's rows in the same sets of L1.
    scratch.gathered.resize(count, source_.columns + 1);
    for (int64_t i = 0; i < count; ++i)
      copy_row(AnyRow<T>{source_.columns}, scratch.gathered[i], source_.row(tap, pairs[i].input), A{1});
    for (int64_t group = 0; group < groups; ++group) {
      const StridedView<A> left{scratch.gathered[0] + group * inputs, scratch.gathered.stride(), 1};
      for (int64_t panel = 0; panel < panels_.count; ++panel) {
        const int64_t width = panels_.size_of(panel);
        scratch.products.resize(count, width);
        small_gemm<false>(scratch.products.rows(), left,
                          weights_[group * panels_.count + panel].rows(tap * inputs), count, inputs);
        const MatrixView<A> acc = scratch.acc.rows().from(0, group * outputs + panel * panels_.size);
        const MatrixView<A> products = scratch.products.rows();
        for (int64_t i = 0; i < count; ++i)
          add_row(acc.from(pairs[i].output, 0).data, products.from(i, 0).data, width);
      }
    }
  }

  void finish(const Epilogue& epilogue, A* sum, int64_t row, T* out) const {
    const int64_t count = columns();
    T* to = out + row * count;
    if (pass_.table[row * pass_.taps] == kPaddingRow) return static_cast<void>(std::fill_n(to, count, T{0}));
    if (epilogue.bias != nullptr) add_row(sum, static_cast<const T*>(epilogue.bias), count);
    if (epilogue.residual != nullptr)
      add_row(sum, static_cast<const T*>(epilogue.residual) + row * count, count);
    if (epilogue.relu) std::transform(sum, sum + count, sum, [](A value) { return value < 0 ? 0 : value; });
    copy_row(AnyRow<T>{count}, to, sum, A{1});
  }

  Pass pass_;
  Source<T> source_;
  bool depthwise_;
  Panels<A> panels_;
  std::vector<Matrix<A>> weights_;
};

// A copy in which the lowest row of each site holds the sum of its rows.
template <class T>
const T* merge_repeats(ThisCpu cpu, const KernelMap& map, const T* rows, int64_t columns) {
  T* merged = cpu.workspace.take<T>(map.inputs * columns);
  Matrix<Acc<T>> sums;
  sums.resize_to_zeros(map.inputs, columns);
  for (int64_t row = 0; row < map.inputs; ++row)
    add_row(sums[static_cast<uint32_t>(map.lowest[row]) < map.inputs ? map.lowest[row] : row],
            rows + row * columns, columns);
  for (int64_t row = 0; row < map.inputs; ++row) sums.store_row(row, merged + row * columns, columns);
  return merged;
}

template <class T>
class WeightGradient {
  using A = Acc<T>;

 public:
  WeightGradient(const Layer& layer, const Source<T>& grad)
      : layer_(layer),
        grad_(grad),
        panels_{layer.channels.inputs},
        size_(grad.columns * layer.channels.inputs) {}

  // Split-K, at places that follow from the lists alone.
  void run(ThisCpu cpu, T* gradient) const {
    constexpr int64_t kMaxSplits = 128;  // beyond one for each tap
    constexpr int64_t kMinPairs = 2048;
    const KernelMap& map = layer_.map;
    const auto offset = [&](int list) {
      return std::clamp<int64_t>(map.pair_offsets[list], 0, map.pair_capacity);
    };
    const int64_t total = offset(map.listed_taps()) * (map.submanifold ? 2 : 1);
    const int64_t length = std::max(kMinPairs, ceil_div(total, kMaxSplits));
    std::vector<Split> splits;
    std::vector<int64_t> firsts{0};
    for (int tap = 0; tap < map.taps; ++tap) {
      const int list = ListOfTap(map, layer_.inverse, tap).list;
      for (int64_t begin = offset(list); begin < offset(list + 1); begin += length)
        splits.push_back({tap, begin, std::min(begin + length, offset(list + 1))});
      firsts.push_back(std::ssize(splits));
    }

    A* partials = cpu.workspace.take<A>(std::ssize(splits) * size_);
    parallel_queue(std::ssize(splits), total * size_,
                   [&](int64_t i) { sum_split(splits[i], partials + i * size_); });
    const int64_t inputs = layer_.channels.inputs;
    parallel_for(map.taps, size_ * ceil_div<int64_t>(std::ssize(splits), map.taps),
                 [&](int64_t begin, int64_t end) {
                   std::vector<A> sum;
                   for (int64_t tap = begin; tap < end; ++tap) {
                     sum.assign(size_, 0);
                     for (int64_t i = firsts[tap]; i < firsts[tap + 1]; ++i)
                       add_row(sum.data(), partials + i * size_, size_);
                     for (int64_t output = 0; output < grad_.columns; ++output)
                       copy_row(AnyRow<T>{inputs}, gradient + (output * map.taps + tap) * inputs,
                                sum.data() + output * inputs, A{1});
                   }
                 });
  }

 private:
  struct Split {
    int tap;
    int64_t begin;
    int64_t end;
  };

  // Calls body(gradient's row, features' row).
  template <class Body>
  MYOP_INLINE void for_each_pair(const Split& split, const Body& body) const {
    const KernelMap& map = layer_.map;
    const bool swapped = ListOfTap(map, layer_.inverse, split.tap).swapped;
    const int64_t columns = layer_.channels.groups * layer_.channels.inputs;
    for (int64_t i = split.begin; i < split.end; ++i) {
      const Pair pair = map.pairs[i];
      if (static_cast<uint32_t>(pair.output) >= map.outputs ||
          static_cast<uint32_t>(pair.input) >= map.inputs)
        continue;
      body(grad_.row(split.tap, swapped ? pair.input : pair.output),
           static_cast<const T*>(layer_.features) + (swapped ? pair.output : pair.input) * columns);
    }
  }

  // To [groups, outputs, inputs].
  void sum_split(const Split& split, A* partial) const {
    const int64_t groups = layer_.channels.groups;
    const int64_t inputs = layer_.channels.inputs;
    const int64_t outputs = layer_.channels.outputs;
    if (layer_.is_depthwise()) {
      std::fill_n(partial, size_, A{0});
      return for_each_pair(
          split, [&](const T* grad, const T* features) { add_products(partial, grad, features, groups); });
    }
    // Each for one group and panel of inputs.
    std::vector<Matrix<A>> sums(groups * panels_.count);
    std::vector<Matrix<A>> sources(sums.size());
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      sums[i].resize_to_zeros(outputs, panels_.size_of(i % panels_.count));
      sources[i].resize_to_zeros(kPairsAtOnce, panels_.size_of(i % panels_.count));
    }
    Matrix<A> grads;
    grads.resize(kPairsAtOnce, grad_.columns + 1);
    for (int64_t begin = split.begin; begin < split.end; begin += kPairsAtOnce) {
      int64_t count = 0;
      for_each_pair({split.tap, begin, std::min(begin + kPairsAtOnce, split.end)},
                    [&](const T* grad, const T* features) {
                      copy_row(AnyRow<T>{grad_.columns}, grads[count], grad, A{1});
                      for (int64_t group = 0, i = 0; group < groups; ++group) {
                        for (int64_t panel = 0; panel < panels_.count; ++panel, ++i)
                          copy_row(AnyRow<T>{panels_.size_of(panel)}, sources[i][count],
                                   features + group * inputs + panel * panels_.size, A{1});
                      }
                      ++count;
                    });
      for (int64_t i = 0; i < std::ssize(sums); ++i)
        small_gemm<true>(sums[i].rows(), {grads[0] + i / panels_.count * outputs, 1, grads.stride()},
                         sources[i].rows(), outputs, count);
    }
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      A* corner = partial + i / panels_.count * outputs * inputs + i % panels_.count * panels_.size;
      for (int64_t output = 0; output < outputs; ++output)
        sums[i].store_row(output, corner + output * inputs, panels_.size_of(i % panels_.count));
    }
  }

  Layer layer_;
  Source<T> grad_;
  Panels<A> panels_;
  int64_t size_;  // of one tap's weights
};

}  // namespace

template <>
void convolve(ThisCpu, const Layer& layer, const Epilogue& epilogue, void* out) {
  dispatch_floating(layer.dtype, [&]<class T>() {
    const auto* features = static_cast<const T*>(layer.features);
    const Source<T> source{features, features, -1, layer.channels.groups * layer.channels.inputs};
    Convolution<T>(Pass::forward(layer), source, layer.is_depthwise()).run(epilogue, static_cast<T*>(out));
  });
}

template <>
void convolve_backward(ThisCpu backend, const Layer& layer, const Gradients& gradients) {
  dispatch_floating(layer.dtype, [&]<class T>() {
    const Pass pass = Pass::backward(layer, sizeof(T));
    const auto* own = static_cast<const T*>(gradients.grad);
    Source<T> grad{own, own, pass.centre, layer.channels.groups * layer.channels.outputs};
    if (pass.merges && *layer.map.repeats != 0)
      grad.merged = merge_repeats(backend, layer.map, own, grad.columns);
    if (gradients.features != nullptr)
      Convolution<T>(pass, grad, layer.is_depthwise()).run({}, static_cast<T*>(gradients.features));
    if (gradients.weight != nullptr)
      WeightGradient<T>(layer, grad).run(backend, static_cast<T*>(gradients.weight));
  });
}

}  // namespace myop::kernels::sparse
