// Window attention without tables. A warp owns 16 points and one head, and reads the others straight into
// fragments, so there is no shared memory and no barrier.

#include <cfloat>
#include <functional>

#include "kernels/attention/window_tile.cuh"

namespace myop::kernels::attention {
namespace {

constexpr int kWarpsPerBlock = 4;

// A row of a fragment lies in four neighbouring lanes.
template <class Combine>
__device__ __forceinline__ float reduce_row(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(kFullMask, value, 1));
  return combine(value, __shfl_xor_sync(kFullMask, value, 2));
}

template <class T, int kHeadTiles, Pass kPass>
class PlainTile {
  static constexpr int kResults = kPass == Pass::kKey ? 2 : 1;
  using Rows = std::array<Fragment<T>, kHeadTiles>;
  using Sums = std::array<Fragment<float>, kHeadTiles>;
  using Points = std::array<uint32_t, 2>;
  using Reader = RowReader<T, kHeadTiles>;

 public:
  __device__ __forceinline__ PlainTile(const PassArgs& args, int first, int head, Range owners)
      : args_(args), first_(first), head_(head), owners_(owners) {
    MYOP_UNROLL
    for (int half = 0; half < 2; ++half) {
      // A row without an owner repeats one, and its results are not stored.
      const int row = min(max(fragment_row(half), owners.begin), owners.end - 1);
      const Slot slot = args.slots[first + row];
      own_points_[half] = args.reordered ? static_cast<uint32_t>(slot.point) : first + row;
      windows_[half] = {row - slot.before - fragment_column(), row + slot.after - fragment_column()};
      if constexpr (kPass == Pass::kQuery) softmaxes_[half] = softmax_at(row);
    }
    MYOP_UNROLL
    for (int input = 0; input < (kPass == Pass::kForward ? 1 : 2); ++input) {
      own_[input] = Reader(args, args.own[input], head).fragments(own_points_);
    }
  }

  __device__ __forceinline__ void attend(Range others) {
    // The others that every owner is paired with need no mask.
    const Range unmasked{owners_.end - 1 - args_.slots[first_ + owners_.end - 1].before,
                         owners_.begin + args_.slots[first_ + owners_.begin].after - (kFragmentSize - 1)};
    const std::array readers{Reader(args_, args_.other[0], head_), Reader(args_, args_.other[1], head_)};
    Points points = points_at(others.begin, others);
    for (int start = others.begin; start < others.end; start += kFragmentSize) {
      const Rows first = readers[0].fragments(points);
      const Rows second = readers[1].fragments(points);
      points = points_at(start + kFragmentSize, others);
      const bool masked = start < unmasked.begin || start >= unmasked.end;
      if constexpr (kPass == Pass::kForward) {
        step_forward(start, masked, first, second);
      } else {
        step_backward(start, masked, others, first, second);
      }
    }
  }

  __device__ __forceinline__ bool sums_are_finite() const {
    bool finite = true;
    MYOP_UNROLL
    for (int i = 0; i < kResults * kHeadTiles * 2; ++i)
      finite &= is_finite(sums_[i / 2 / kHeadTiles][i / 2 % kHeadTiles][i % 2]);
    return __all_sync(kFullMask, finite);
  }

  __device__ __forceinline__ void store() const {
    MYOP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float total = kPass == Pass::kForward ? reduce_row(totals_[half], std::plus<float>()) : 0;
      if (!owners_.holds(fragment_row(half))) continue;
      if (kPass == Pass::kForward && fragment_column() == 0) {
        static_cast<float*>(args_.lse)[head_ * args_.points + first_ + fragment_row(half)] =
            (max_scores_[half] + __log2f(total)) * kLn2;
      }
      const float factor = kPass == Pass::kForward ? __fdividef(1, total) : static_cast<float>(args_.scale);
      MYOP_UNROLL
      for (int result = 0; result < kResults; ++result) {
        if (args_.results[result] == nullptr) continue;
        MYOP_UNROLL
        for (int d = 0; d < kHeadTiles; ++d) {
          store_quad<T>(args_, args_.results[result], own_points_[half], head_,
                        d * kFragmentSize + fragment_column(),
                        scaled(sums_[result][d][half], result == 0 ? factor : 1));
        }
      }
    }
  }

 private:
  __device__ __forceinline__ Softmax<float> softmax_at(int position) const {
    return args_.softmax_at<float>(head_, first_ + position);
  }

  // Past the end the last other is repeated. It is masked, and no stranger to the tile's windows.
  __device__ __forceinline__ Points points_at(int start, Range others) const {
    Points points;
    MYOP_UNROLL
    for (int half = 0; half < 2; ++half) {
      points[half] = first_ + min(start + fragment_row(half), others.end - 1);
      if (args_.reordered) points[half] = point_at(args_, points[half]);
    }
    return points;
  }

  __device__ __forceinline__ void mask(Fragment<float>& values, int start, float replacement) const {
    MYOP_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (!windows_[i / 4].holds(start + i % 4)) values[i / 4][i % 4] = replacement;
    }
  }

  static __device__ __forceinline__ Fragment<float> dot(const Rows& own, const Rows& others) {
    Fragment<float> dots{};
    MYOP_UNROLL
    for (int d = 0; d < kHeadTiles; ++d) multiply_add(dots, own[d], others[d]);
    return dots;
  }

  static __device__ __forceinline__ void add_weighted(Sums& sums, const Fragment<float>& weights,
                                                      const Rows& others) {
    const Fragment<T> factors{narrow<T>(weights[0]), narrow<T>(weights[1])};
    MYOP_UNROLL
    for (int d = 0; d < kHeadTiles; ++d) {
      const Fragment<T> columns = transposed(others[d]);
      if constexpr (std::is_same_v<T, float>) {
        Fragment<float> terms{};
        multiply_add(terms, factors, columns);
        add(sums[d][0], terms[0]);
        add(sums[d][1], terms[1]);
      } else {
        multiply_add(sums[d], factors, columns);
      }
    }
  }

  __device__ __forceinline__ Fragment<float> score(const Rows& others) const {
    const Fragment<float> dots = dot(own_[0], others);
    Fragment<float> scores;
    MYOP_UNROLL
    for (int i = 0; i < 8; ++i)
      scores[i / 4][i % 4] = rounded_product(dots[i / 4][i % 4], args_.scale_in_base_2);
    return scores;
  }

  // One step of the online softmax (Milakov and Gimelshein 2018). The running maxima may lag a little behind
  // the true ones, so that most steps need not exchange them or rescale the sums.
  __device__ __forceinline__ void step_forward(int start, bool masked, const Rows& keys, const Rows& values) {
    constexpr float kMaxLag = 8;
    Fragment<float> weights = score(keys);
    if (masked) mask(weights, start, -INFINITY);
    const auto max_of_vectors = [&](int half) {
      return fmaxf(fmaxf(weights[half][0], weights[half][1]), fmaxf(weights[half][2], weights[half][3]));
    };
    if (__any_sync(kFullMask,
                   fmaxf(max_of_vectors(0) - max_scores_[0], max_of_vectors(1) - max_scores_[1]) > kMaxLag)) {
      MYOP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float max_score = reduce_row(fmaxf(max_scores_[half], max_of_vectors(half)),
                                           [](float a, float b) { return fmaxf(a, b); });
        const float decay = ptx::ex2(max_scores_[half] - max_score);
        max_scores_[half] = max_score;
        totals_[half] *= decay;
        MYOP_UNROLL
        for (int d = 0; d < kHeadTiles; ++d) sums_[0][d][half] = scaled(sums_[0][d][half], decay);
      }
    }
    MYOP_UNROLL
    for (int i = 0; i < 8; ++i) {
      float& weight = weights[i / 4][i % 4];
      weight = ptx::ex2(weight - max_scores_[i / 4]);
      totals_[i / 4] += weight;
    }
    add_weighted(sums_[0], weights, values);
  }

  __device__ __forceinline__ void step_backward(int start, bool masked, Range others, const Rows& first,
                                                const Rows& second) {
    Fragment<float> weights = score(first);
    Fragment<float> grads = dot(own_[1], second);
    MYOP_UNROLL
    for (int i = 0; i < 4; ++i) {
      Softmax<float> column{};
      if constexpr (kPass == Pass::kKey)
        column = softmax_at(min(start + fragment_column() + i, others.end - 1));
      MYOP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Softmax<float>& softmax = kPass == Pass::kKey ? column : softmaxes_[half];
        weights[half][i] = ptx::ex2(weights[half][i] - softmax.lse * kLog2E);
        grads[half][i] = weights[half][i] * (grads[half][i] - softmax.delta);
      }
    }
    if (masked) {
      mask(weights, start, 0);
      mask(grads, start, 0);
    }
    if (args_.results[0] != nullptr) add_weighted(sums_[0], grads, first);
    if constexpr (kPass == Pass::kKey) {
      if (args_.results[1] != nullptr) add_weighted(sums_[1], weights, second);
    }
  }

  const PassArgs& args_;
  int first_;
  int head_;
  Range owners_;
  Points own_points_;
  std::array<Range, 2> windows_;  // less the lane's first column
  std::array<Rows, 2> own_;
  std::array<Sums, kResults> sums_{};
  std::array<Softmax<float>, 2> softmaxes_{};
  std::array<float, 2> max_scores_{-FLT_MAX, -FLT_MAX};
  std::array<float, 2> totals_{};
};

// Short rows are bound by latency, and so need many warps more than they need registers.
constexpr int resident_blocks(int quad_words, Pass pass) {
  if (quad_words == 2) return pass == Pass::kForward ? 8 : 6;
  return quad_words == 4 ? (pass == Pass::kForward ? 5 : 4) : 1;
}

template <class T, int kHeadTiles, Pass kPass>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, resident_blocks(kHeadTiles * sizeof(T), kPass))
    plain_pass_kernel(const __grid_constant__ PassArgs args, Divisor<int32_t> heads) {
  // Neighbouring warps take neighbouring heads, which share cache lines.
  const int job = uniform(blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarpSize);
  const int head = job - heads.divide(job) * heads.value;
  const int first = heads.divide(job) * kFragmentSize;
  if (first >= args.points) return;
  // Such a window is longer than a tile.
  if (is_done(args.slots, first, args.done_window) &&
      is_done(args.slots, min(first + kFragmentSize, static_cast<int>(args.points)) - 1, args.done_window))
    return;
  attend_to_tile<kFragmentSize>(args, first, [&](const Part& part) {
    PlainTile<T, kHeadTiles, kPass> tile(args, part.first, head, part.owners);
    tile.attend(part.others);
    if (part.may_refuse && !tile.sums_are_finite()) return false;
    tile.store();
    return true;
  });
}

}  // namespace

void run_plain_pass(Cuda cuda, const PassArgs& args) {
  const unsigned blocks =
      blocks_for(ceil_div<int64_t>(args.points, kFragmentSize) * args.heads, kWarpsPerBlock);
  dispatch_tiled(args, [&]<class T, int kHeadTiles, Pass kPass>() {
    plain_pass_kernel<T, kHeadTiles, kPass>
        <<<blocks, kWarpsPerBlock * kWarpSize, 0, cuda.stream>>>(args, Divisor<int32_t>(args.heads));
  });
}

}  // namespace myop::kernels::attention
