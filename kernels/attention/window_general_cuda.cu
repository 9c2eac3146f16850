// Window attention for any type, size and GPU. A warp owns one point and head. It scores 32 others at a time,
// one in each lane, and then sums their rows with a channel in each lane.

#include <limits>

#include "kernels/attention/window_pass.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace myop::kernels::attention {
namespace {

// A longer row is covered in several sweeps, each of which scores the pairs again.
constexpr int kChannelsPerLane = 4;

template <class A>
__device__ __forceinline__ A warp_maximum(A value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmax(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

template <class T, Pass kPass>
class GeneralPass {
  using A = Acc<T>;
  static constexpr bool kKey = kPass == Pass::kKey;

  struct Pair {
    int64_t point;                // the other
    std::array<int64_t, 3> rows;  // where its three entries start in a table
    A weight;
    A grad;  // to the score
  };

 public:
  __device__ __forceinline__ GeneralPass(const PassArgs& args, int64_t position, int64_t head,
                                         int64_t partial, int64_t first_channel)
      : args_(args),
        position_(position),
        head_(head),
        copy_start_(partial * args.geometry.length * 3 * args.heads * args.channels),
        first_channel_(first_channel + threadIdx.x % kWarpSize),
        slot_(args.slots[position]),
        locator_(args.places ? args.places[position] : Place{}, args.geometry.length) {}

  __device__ __forceinline__ void run() {
    const int64_t end = position_ + slot_.after;
    for (int64_t start = position_ - slot_.before; start < end; start += kWarpSize) {
      const int64_t other = start + threadIdx.x % kWarpSize;
      const Pair mine = weigh(min(other, end - 1), other < end);
      for (int lane = 0; lane < min(end - start, int64_t{kWarpSize}); ++lane) {
        add({shuffle(mine.point, lane),
             {shuffle(mine.rows[0], lane), shuffle(mine.rows[1], lane), shuffle(mine.rows[2], lane)},
             shuffle(mine.weight, lane),
             shuffle(mine.grad, lane)});
      }
    }
    store();
  }

 private:
  __device__ __forceinline__ A own(int input, int64_t channel) const {
    return cast<A>(args_.own[input].template row<T>(slot_.point, head_)[channel]);
  }
  __device__ __forceinline__ A other(int input, const Pair& pair, int64_t channel) const {
    return cast<A>(args_.other[input].template row<T>(pair.point, head_)[channel]);
  }
  static __device__ __forceinline__ A lookup(const void* table, const Pair& pair, int64_t channel) {
    const A* values = static_cast<const A*>(table) + channel;
    return table == nullptr ? 0 : values[pair.rows[0]] + values[pair.rows[1]] + values[pair.rows[2]];
  }

  // q . (k + Tq), or grad_out . (v + Tv).
  __device__ __forceinline__ A query_side_dot(int input, const Pair& pair) const {
    const void* table = kKey ? args_.other_tables[input] : args_.own_tables[input];
    A sum = 0;
    for (int64_t c = 0; c < args_.channels; ++c) {
      const A query = kKey ? other(input, pair, c) : own(input, c);
      sum += query * ((kKey ? own(input, c) : other(input, pair, c)) + lookup(table, pair, c));
    }
    return sum;
  }

  __device__ __forceinline__ A score(const Pair& pair) const {
    const void* table_k = kKey ? args_.own_tables[0] : args_.other_tables[0];
    A sum = rounded_product(static_cast<A>(args_.scale), query_side_dot(0, pair));
    for (int64_t c = 0; table_k != nullptr && c < args_.channels; ++c) {
      sum += (kKey ? own(0, c) : other(0, pair, c)) * lookup(table_k, pair, c);
    }
    return sum;
  }

  __device__ __forceinline__ Pair weigh(int64_t position, bool real) {
    Pair pair{.point = args_.slots[position].point};
    if (args_.places != nullptr) {
      dispatch_third_axis(args_.geometry.third_axis, [&]<ThirdAxis kThird>() {
        const auto entries = locator_.template entries<kThird>(args_.places[position], args_.geometry);
        MYOP_UNROLL
        for (int axis = 0; axis < 3; ++axis) {
          pair.rows[axis] = ((int64_t{entries[axis]} * 3 + axis) * args_.heads + head_) * args_.channels;
        }
      });
    }
    const A logit = score(pair);
    if constexpr (kPass == Pass::kForward) {
      const A max_score = warp_maximum(fmax(max_score_, logit));
      const A decay = exp(max_score_ - max_score);
      max_score_ = max_score;
      pair.weight = real ? exp(logit - max_score) : 0;
      total_[0] = total_[0] * decay + pair.weight;
      MYOP_UNROLL
      for (A& sum : sums_[0]) sum *= decay;
    } else {
      const Softmax<A> softmax = args_.softmax_at<A>(head_, kKey ? position : position_);
      pair.weight = exp(logit - softmax.lse);
      pair.grad = pair.weight * (query_side_dot(1, pair) - softmax.delta);
    }
    return pair;
  }

  __device__ __forceinline__ void add_to_table(int table, const Pair& pair, int64_t channel, A factor) const {
    if (args_.table_grads[table] == nullptr) return;
    A* grad = static_cast<A*>(args_.table_grads[table]) + copy_start_ + channel;
    MYOP_UNROLL
    for (const int64_t row : pair.rows) atomicAdd(grad + row, factor * own(table, channel));
  }

  __device__ __forceinline__ void add(const Pair& pair) {
    const auto scale = static_cast<A>(args_.scale);
    MYOP_UNROLL
    for (int i = 0; i < kChannelsPerLane; ++i) {
      const int64_t c = first_channel_ + i * kWarpSize;
      if (c >= args_.channels) break;
      if constexpr (kPass == Pass::kForward) {
        sums_[0][i] += pair.weight * (other(1, pair, c) + lookup(args_.own_tables[1], pair, c));
      } else {
        const A table_scale = kKey ? 1 : scale;
        sums_[0][i] +=
            pair.grad * (scale * other(0, pair, c) + table_scale * lookup(args_.own_tables[0], pair, c));
        add_to_table(0, pair, c, table_scale * pair.grad);
        if constexpr (kKey) {
          sums_[1][i] += pair.weight * other(1, pair, c);
        } else {
          add_to_table(1, pair, c, pair.weight);
        }
      }
    }
  }

  __device__ __forceinline__ void store() {
    A divisor = 1;
    if constexpr (kPass == Pass::kForward) {
      sum_over_lanes(total_, kWarpSize);
      divisor = total_[0];
      if (first_channel_ == 0)
        static_cast<A*>(args_.lse)[head_ * args_.points + position_] = max_score_ + log(divisor);
    }
    MYOP_UNROLL
    for (int i = 0; i < (kKey ? 2 : 1) * kChannelsPerLane; ++i) {
      T* result = static_cast<T*>(args_.results[i / kChannelsPerLane]);
      const int64_t c = first_channel_ + i % kChannelsPerLane * kWarpSize;
      if (result == nullptr || c >= args_.channels) continue;
      result[(slot_.point * args_.heads + head_) * args_.channels + c] =
          cast<T>(sums_[i / kChannelsPerLane][i % kChannelsPerLane] / divisor);
    }
  }

  const PassArgs& args_;
  int64_t position_;
  int64_t head_;
  int64_t copy_start_;
  int64_t first_channel_;
  Slot slot_;
  Locator<kPass> locator_;
  std::array<std::array<A, kChannelsPerLane>, 2> sums_{};
  A max_score_ = std::numeric_limits<A>::lowest();
  std::array<A, 1> total_{};
};

template <class T, Pass kPass>
__global__ void __launch_bounds__(kBlockSize)
    general_pass_kernel(const __grid_constant__ PassArgs args, int64_t workers) {
  const int64_t head = global_thread() / kWarpSize / workers;
  const int64_t worker = global_thread() / kWarpSize % workers;
  if (head >= args.heads) return;
  for (int64_t position = worker; position < args.points; position += workers) {
    for (int64_t channel = 0; channel < args.channels; channel += kChannelsPerLane * kWarpSize) {
      GeneralPass<T, kPass>(args, position, head, worker % args.partials, channel).run();
    }
  }
}

}  // namespace

void run_general_pass(Cuda cuda, const PassArgs& args) {
  const int64_t workers = args.workers(args.points);
  const unsigned blocks = blocks_for(workers * args.heads, kBlockSize / kWarpSize);
  dispatch_floating(args.dtype, [&]<class T>() {
    dispatch_pass(args.pass, [&]<Pass kPass>() {
      general_pass_kernel<T, kPass><<<blocks, kBlockSize, 0, cuda.stream>>>(args, workers);
    });
  });
}

}  // namespace myop::kernels::attention
