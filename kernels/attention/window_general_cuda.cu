// Window attention for any type, size and GPU. A group of lanes owns one point and head, with a pack of
// channels in each lane, and takes its pairs one by one. So a row of a table is one coalesced access.

#include <limits>

#include "kernels/attention/window_pass.cuh"
#include "kernels/common/cuda/pack.cuh"

namespace myop::kernels::attention {
namespace {

template <class T, int kWidth, Pass kPass>
class GeneralPass {
  using A = Acc<T>;
  using Values = Pack<T, kWidth>;
  static constexpr bool kForward = kPass == Pass::kForward;
  static constexpr bool kKey = kPass == Pass::kKey;

  struct Pair {
    int64_t point;                // the other
    std::array<int64_t, 3> rows;  // where its three entries start in a table
  };

  // One pack of each row that a pair reads.
  struct Terms {
    Values q, k, v, grad_out, table_q, table_k, table_v;
  };

 public:
  // It gives the results for the lanes' packs from `first_channel` on.
  __device__ __forceinline__ GeneralPass(const PassArgs& args, int lanes, int64_t position, int64_t head,
                                         int64_t partial, int64_t first_channel)
      : args_(args),
        lanes_(lanes),
        position_(position),
        head_(head),
        partial_start_(partial * args.geometry.length * 3 * args.heads * args.channels),
        channel_(first_channel + lane_channel()),
        slot_(args.slots[position]),
        locator_(args.places ? load_place(args.places + position) : Place{}, args.geometry.length) {}

  // The whole warp must call it. A group that is not `active`, or has run out of pairs, only keeps step.
  __device__ __forceinline__ void run(bool active) {
    const int count = active ? slot_.before + slot_.after : 0;
    MYOP_KEEP_LOOP
    for (int i = 0; __any_sync(kFullMask, i < count); ++i) {
      const int64_t other = i < count ? position_ - slot_.before + i : position_;
      const Pair pair = pair_with(other);
      const Terms terms = load(pair, channel_);
      const auto dots = multiply(pair, terms);
      if (i < count) add(pair, terms, dots, other);
    }
    if (active && channel_ < args_.channels) store();
  }

 private:
  __device__ __forceinline__ int lane_channel() const { return (threadIdx.x & (lanes_ - 1)) * kWidth; }

  __device__ __forceinline__ Pair pair_with(int64_t position) const {
    Pair pair{.point = args_.slots[position].point};
    if (args_.places == nullptr) return pair;
    const Place place = load_place(args_.places + position);
    dispatch_third_axis(args_.geometry.third_axis, [&]<ThirdAxis kThird>() {
      const auto entries = locator_.template entries<kThird>(place, args_.geometry);
      MYOP_UNROLL
      for (int axis = 0; axis < 3; ++axis)
        pair.rows[axis] = ((int64_t{entries[axis]} * 3 + axis) * args_.heads + head_) * args_.channels;
    });
    return pair;
  }

  // Zeros past the last channel.
  __device__ __forceinline__ Terms load(const Pair& pair, int64_t channel) const {
    const bool real = channel < args_.channels;
    const auto features = [&](bool own, int input) {
      const T* row = own ? args_.own[input].template row<T>(slot_.point, head_)
                         : args_.other[input].template row<T>(pair.point, head_);
      return load_pack_if<kWidth>(real, row, channel);
    };
    const auto table = [&](bool own, int input) {
      const auto* values = static_cast<const A*>(own ? args_.own_tables[input] : args_.other_tables[input]);
      Values sum{};
      MYOP_UNROLL
      for (const int64_t row : pair.rows)
        add_scaled(sum, A{1}, load_pack_if<kWidth>(real && values != nullptr, values, row + channel));
      return sum;
    };
    return {
        features(!kKey, 0), features(kKey, 0), features(kKey, 1), kForward ? Values{} : features(!kKey, 1),
        table(!kKey, 0),    table(kKey, 0),    table(!kKey, 1)};
  }

  // The score, and backward the gradient to its weight. Every pass rounds the score alike.
  __device__ __forceinline__ auto multiply(const Pair& pair, const Terms& terms) const {
    std::array<A, kForward ? 1 : 2> dots{};
    const bool has_table_k = (kKey ? args_.own_tables : args_.other_tables)[0] != nullptr;
    const auto add_terms = [&](const Terms& t) {
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const A query = rounded_product(static_cast<A>(args_.scale), t.q[i]);
        dots[0] = fma(query, t.k[i] + t.table_q[i], dots[0]);
        if (has_table_k) dots[0] = fma(t.k[i], t.table_k[i], dots[0]);
        if constexpr (!kForward) dots[1] += t.grad_out[i] * (t.v[i] + t.table_v[i]);
      }
    };
    if (args_.channels <= lanes_ * kWidth) {
      add_terms(terms);
    } else {
      MYOP_KEEP_LOOP
      for (int64_t c = lane_channel(); c < args_.channels; c += lanes_ * kWidth) add_terms(load(pair, c));
    }
    sum_over_lanes(dots, lanes_);
    return dots;
  }

  template <class Dots>
  __device__ __forceinline__ void add(const Pair& pair, const Terms& terms, const Dots& dots, int64_t other) {
    if constexpr (kForward) {
      const A max_score = fmax(max_score_, dots[0]);
      const A decay = exp(max_score_ - max_score);
      const A weight = exp(dots[0] - max_score);
      max_score_ = max_score;
      total_ = total_ * decay + weight;
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i)
        sums_[0][i] = sums_[0][i] * decay + weight * (terms.v[i] + terms.table_v[i]);
    } else {
      const Softmax<A> softmax = args_.softmax_at<A>(head_, kKey ? other : position_);
      const A weight = exp(dots[0] - softmax.lse);
      const A grad = weight * (dots[1] - softmax.delta);
      const A scaled = static_cast<A>(args_.scale) * grad;
      add_scaled(sums_[0], scaled, kKey ? terms.q : terms.k);
      if constexpr (kKey) {
        add_scaled(sums_[0], grad, terms.table_k);
        add_scaled(sums_[1], weight, terms.grad_out);
        add_to_table(0, pair, grad, terms.k);
      } else {
        add_scaled(sums_[0], scaled, terms.table_q);
        add_to_table(0, pair, scaled, terms.q);
        add_to_table(1, pair, weight, terms.grad_out);
      }
    }
  }

  __device__ __forceinline__ void add_to_table(int table, const Pair& pair, A factor,
                                               const Values& values) const {
    if (args_.table_grads[table] == nullptr || channel_ >= args_.channels) return;
    A* grad = static_cast<A*>(args_.table_grads[table]) + partial_start_ + channel_;
    Values terms{};
    add_scaled(terms, factor, values);
    MYOP_UNROLL
    for (const int64_t row : pair.rows) atomic_add_pack(grad + row, terms);
  }

  __device__ __forceinline__ void store() {
    if constexpr (kForward) {
      if (channel_ == 0)
        static_cast<A*>(args_.lse)[head_ * args_.points + position_] = max_score_ + log(total_);
      MYOP_UNROLL
      for (A& sum : sums_[0]) sum /= total_;
    }
    const int64_t start = (slot_.point * args_.heads + head_) * args_.channels + channel_;
    MYOP_UNROLL
    for (int i = 0; i < sums_.size(); ++i) {
      if (args_.results[i] != nullptr) store_pack(static_cast<T*>(args_.results[i]) + start, sums_[i]);
    }
  }

  const PassArgs& args_;
  int lanes_;
  int64_t position_;
  int64_t head_;
  int64_t partial_start_;
  int64_t channel_;
  Slot slot_;
  Locator<kPass> locator_;
  std::array<Values, kKey ? 2 : 1> sums_{};
  A max_score_ = std::numeric_limits<A>::lowest();
  A total_ = 0;
};

template <class T, int kWidth, Pass kPass>
__global__ void __launch_bounds__(kBlockSize)
    general_pass_kernel(const __grid_constant__ PassArgs args, int64_t workers, int lanes_log2) {
  const int lanes = 1 << lanes_log2;
  const int64_t head = (global_thread() >> lanes_log2) / workers;
  const int64_t worker = (global_thread() >> lanes_log2) % workers;
  for (int64_t first = 0; first < args.points; first += workers) {
    const bool active = head < args.heads && first + worker < args.points;
    // A row that is longer than a warp's packs takes several sweeps, each of which scores the pairs again.
    for (int64_t channel = 0; channel < args.channels; channel += lanes * kWidth) {
      GeneralPass<T, kWidth, kPass>(args, lanes, active ? first + worker : 0, active ? head : 0,
                                    worker % args.partials, channel)
          .run(active);
    }
  }
}

}  // namespace

void run_general_pass(Cuda cuda, const PassArgs& args) {
  const int64_t workers = args.workers(args.points);
  dispatch_floating(args.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(args.channels, [&]<int kWidth>() {
      const int lanes_log2 = group_size_log2(args.channels / kWidth);
      const unsigned blocks = blocks_for(workers * args.heads, kBlockSize >> lanes_log2);
      dispatch_pass(args.pass, [&]<Pass kPass>() {
        general_pass_kernel<T, kWidth, kPass>
            <<<blocks, kBlockSize, 0, cuda.stream>>>(args, workers, lanes_log2);
      });
    });
  });
}

}  // namespace myop::kernels::attention
