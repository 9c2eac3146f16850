// Window attention on the CPU. A task takes one head of some windows.

#include "kernels/attention/window_walker_cpu.h"
#include "kernels/common/cpu/parallel.h"

namespace myop::kernels::attention {
namespace {

// What a point costs by itself, counted in pairs.
constexpr int64_t kPairsPerPoint = 16;

// Cuts the positions into parts of about equal work, and calls body(part, head, begin, end) for each.
template <class Body>
void for_each_part(const WindowAttentionArgs& args, int64_t parts, bool whole_windows, const Body& body) {
  // Padded offsets end in many empty windows.
  const int64_t windows = find_segment(args.offsets, args.windows, args.points - 1) + 1;
  const auto size = [&](int64_t window) {
    return static_cast<double>(args.offsets[window + 1] - args.offsets[window]);
  };
  double total = 0;
  for (int64_t window = 0; window < windows; ++window)
    total += size(window) * (size(window) + kPairsPerPoint);

  std::vector<int64_t> cuts{0};
  double done = 0;
  for (int64_t window = 0; window < windows; ++window) {
    const double per_point = size(window) + kPairsPerPoint;
    while (std::ssize(cuts) < parts) {
      const double points =
          (total * static_cast<double>(cuts.size()) / static_cast<double>(parts) - done) / per_point;
      if (points >= size(window)) break;
      cuts.push_back(args.offsets[window] + (whole_windows ? 0 : static_cast<int64_t>(std::max(points, 0.))));
    }
    done += size(window) * per_point;
  }
  cuts.resize(parts + 1, args.points);

  const auto elements =
      static_cast<int64_t>(std::min(total * static_cast<double>(args.heads * args.channels), 1e15));
  parallel_queue(parts * args.heads, elements, [&](int64_t task) {
    const int64_t part = task / args.heads;
    if (cuts[part] < cuts[part + 1]) body(part, task % args.heads, cuts[part], cuts[part + 1]);
  });
}

// The maximum of the vectors that lie `stride` apart, from `scores` to `scores + last`. It goes from both
// ends, so that no comparison waits for the one before.
template <class A>
MYOP_INLINE Vec<A> max_of_vectors(const A* scores, int64_t last, int64_t stride) {
  Vec<A> low = Vec<A>::loadu(scores);
  Vec<A> high = low;
  for (int64_t i = 0; 2 * i <= last; i += stride) {
    low = at::vec::clamp_min(low, Vec<A>::loadu(scores + i));
    high = at::vec::clamp_min(high, Vec<A>::loadu(scores + last - i));
  }
  return at::vec::clamp_min(low, high);
}

// Turns the scores of `keys` keys and `queries` queries into exponentials. Each query's `share` then makes
// them sum to 1. There must be room for the shares of whole vectors.
template <class A>
void exponentiate(const Matrix<A>& scores, int64_t keys, int64_t queries, A* shares, A* lse) {
  using V = Vec<A>;
  const int64_t stride = scores.stride();
  for (int64_t i = 0; i < queries; i += V::size()) {
    A* begin = scores[0] + i;
    const int64_t last = (keys - 1) * stride;
    const V max_score = max_of_vectors(begin, last, stride);
    V total(0);
    for (A* score = begin; score <= begin + last; score += stride) {
      const V weights = exp_of_negative(V::loadu(score) - max_score);
      weights.store(score);
      total += weights;
    }
    (V(1) / total).store(shares + i);
    (max_score + log_of_positive(total)).store(lse + i, std::min<int64_t>(queries - i, V::size()));
  }
}

template <class A>
class Forward {
 public:
  Forward(const WindowAttentionArgs& args, int64_t head) : args_(args), walker_(args, head) {}

  void run(int64_t begin, int64_t end) {
    walker_.for_each_group(begin, end, [&](int64_t first, int64_t last) {
      walker_.for_each_step(first, last, {args_.q, args_.k, args_.v, contiguous_rows(args_, args_.out)},
                            [&] { step(); });
    });
  }

 private:
  void step() {
    const int64_t count = walker_.count;
    A* weights = walker_.weights[0];
    const int64_t stride = walker_.weights.stride();
    if (args_.table_q != nullptr || args_.table_k != nullptr) {
      const PerRow<A> by_query = walker_.table_q.multiply_with(walker_.queries, count);
      const PerRow<A> by_key = walker_.table_k.products();
      walker_.for_each_pair([=](int64_t i, int64_t j, const PairRows& rows) MYOP_INLINE_LAMBDA {
        weights[j * stride + i] += by_query.sum(i, rows) + by_key.sum(j, rows);
      });
    }
    exponentiate(walker_.weights, walker_.size, count, shares_.data(), walker_.step_lse());

    results_.resize(count, args_.channels);
    gemm::small_gemm<false>(results_.rows(), gemm::StridedView<A>::transposed(walker_.weights),
                            walker_.values.rows(), count, walker_.size);
    if (args_.table_v != nullptr) {
      walker_.table_v.clear_histograms(count);
      walker_.for_each_pair(
          [=, histograms = walker_.table_v.histograms()](int64_t i, int64_t j, const PairRows& rows)
              MYOP_INLINE_LAMBDA { histograms.add(i, rows, weights[j * stride + i]); });
      walker_.table_v.add_rows_to(results_, count);
    }
    walker_.store_step(args_.out, results_, [&](int64_t i) { return shares_[i]; });
  }

  const WindowAttentionArgs& args_;
  Walker<A> walker_;
  Matrix<A> results_;
  std::array<A, kQueriesPerStep> shares_{};
};

template <class A>
class Backward {
  using V = Vec<A>;

 public:
  Backward(const WindowAttentionGradArgs& grads, int64_t head)
      : grads_(grads), args_(grads.forward), walker_(args_, head) {
    grad_outs_.resize_to_zeros(kQueriesPerStep, args_.channels);
  }

  void run(int64_t partial, int64_t begin, int64_t end) {
    const auto rows = [&](const void* data) { return contiguous_rows(args_, data); };
    walker_.for_each_group(begin, end, [&](int64_t, int64_t size) {
      grad_keys_.resize_to_zeros(size, args_.channels);
      grad_values_.resize_to_zeros(size, args_.channels);
      walker_.table_k.clear_histograms(size);
      walker_.for_each_step(0, size,
                            {args_.q, args_.k, args_.v, grads_.grad_out, rows(grads_.grad_q),
                             rows(grads_.grad_k), rows(grads_.grad_v)},
                            [&] { step(); });
      finish_group(size);
    });
    walker_.table_q.store_gradient(grads_.grad_table_q, partial);
    walker_.table_k.store_gradient(grads_.grad_table_k, partial);
    walker_.table_v.store_gradient(grads_.grad_table_v, partial);
  }

 private:
  void step() {
    const int64_t count = walker_.count;
    const int64_t size = walker_.size;
    walker_.load_step(grad_outs_, grads_.grad_out);
    walker_.multiply_all(grad_scores_, walker_.values, grad_outs_);
    if (walker_.has_tables) add_table_terms();
    differentiate_softmax();
    if (walker_.has_tables) fill_histograms();

    if (grads_.grad_k != nullptr)
      gemm::small_gemm<true>(grad_keys_.rows(), gemm::StridedView<A>::of(grad_scores_),
                             walker_.queries.rows(), size, count);
    if (grads_.grad_v != nullptr)
      gemm::small_gemm<true>(grad_values_.rows(), gemm::StridedView<A>::of(walker_.weights),
                             grad_outs_.rows(), size, count);
    if (grads_.grad_table_q != nullptr) walker_.table_q.add_to_gradient(walker_.queries, count);
    if (grads_.grad_table_v != nullptr) walker_.table_v.add_to_gradient(grad_outs_, count);
    if (grads_.grad_q == nullptr) return;
    grad_queries_.resize(count, args_.channels);
    gemm::small_gemm<false>(grad_queries_.rows(), gemm::StridedView<A>::transposed(grad_scores_),
                            walker_.keys.rows(), count, size);
    walker_.table_q.add_rows_to(grad_queries_, count);
    walker_.store_step(grads_.grad_q, grad_queries_, [&](int64_t) { return static_cast<A>(args_.scale); });
  }

  void add_table_terms() {
    const PerRow<A> by_query = walker_.table_q.multiply_with(walker_.queries, walker_.count);
    const PerRow<A> by_grad = walker_.table_v.multiply_with(grad_outs_, walker_.count);
    const PerRow<A> by_key = walker_.table_k.products();
    A* scores = walker_.weights[0];
    A* grads = grad_scores_[0];
    walker_.for_each_pair([=, stride = grad_scores_.stride()](int64_t i, int64_t j, const PairRows& rows)
                              MYOP_INLINE_LAMBDA {
                                scores[j * stride + i] += by_query.sum(i, rows) + by_key.sum(j, rows);
                                grads[j * stride + i] += by_grad.sum(i, rows);
                              });
  }

  // A step has all of its queries' keys, so it needs nothing from the forward pass. That may have grouped the
  // windows otherwise, and so have rounded a large score to quite another exponential.
  void differentiate_softmax() {
    A* weights = walker_.weights[0];
    A* grads = grad_scores_[0];
    const int64_t stride = grad_scores_.stride();
    const int64_t end = walker_.size * stride;
    for (int64_t first = 0; first < stride; first += V::size()) {
      const V max_score = max_of_vectors(weights + first, end - stride, stride);
      V total(0);
      V weighted(0);
      for (int64_t i = first; i < end; i += stride) {
        const V weight = exp_of_negative(V::loadu(weights + i) - max_score);
        weight.store(weights + i);
        total += weight;
        weighted = multiply_add(weight, V::loadu(grads + i), weighted);
      }
      const V share = V(1) / total;
      const V mean = weighted * share;
      for (int64_t i = first; i < end; i += stride) {
        const V weight = V::loadu(weights + i) * share;
        weight.store(weights + i);
        (weight * (V::loadu(grads + i) - mean)).store(grads + i);
      }
    }
  }

  void fill_histograms() {
    walker_.table_q.clear_histograms(walker_.count);
    walker_.table_v.clear_histograms(walker_.count);
    const PerRow<A> of_queries = walker_.table_q.histograms();
    const PerRow<A> of_keys = walker_.table_k.histograms();
    const PerRow<A> of_values = walker_.table_v.histograms();
    const A* weights = walker_.weights[0];
    const A* grads = grad_scores_[0];
    walker_.for_each_pair([=, stride = grad_scores_.stride()](int64_t i, int64_t j, const PairRows& rows)
                              MYOP_INLINE_LAMBDA {
                                const A grad = grads[j * stride + i];
                                of_values.add(i, rows, weights[j * stride + i]);
                                of_queries.add(i, rows, grad);
                                of_keys.add(j, rows, grad);
                              });
  }

  void finish_group(int64_t size) {
    if (grads_.grad_table_k != nullptr) walker_.table_k.add_to_gradient(walker_.keys, size);
    if (grads_.grad_v != nullptr) walker_.store_group(grads_.grad_v, grad_values_);
    if (grads_.grad_k == nullptr) return;
    walker_.table_k.add_rows_to(grad_keys_, size);
    walker_.store_group(grads_.grad_k, grad_keys_);
  }

  const WindowAttentionGradArgs& grads_;
  const WindowAttentionArgs& args_;
  Walker<A> walker_;
  Matrix<A> grad_keys_, grad_values_;                 // of the group
  Matrix<A> grad_outs_, grad_scores_, grad_queries_;  // of the step
};

}  // namespace

template <>
void window_attention(ThisCpu, const WindowAttentionArgs& args) {
  constexpr int64_t kPointsPerPart = 256;
  constexpr int64_t kMaxTasks = 128;
  const int64_t parts = std::min(ceil_div(args.points, kPointsPerPart), ceil_div(kMaxTasks, args.heads));
  dispatch_floating(args.dtype, [&]<class T>() {
    for_each_part(args, parts, /*whole_windows=*/false,
                  [&](int64_t, int64_t head, int64_t begin, int64_t end) {
                    Forward<Acc<T>>(args, head).run(begin, end);
                  });
  });
}

// Each part has its own partial of the tables' gradients, so the sums do not depend on the threads.
template <>
void window_attention_backward(ThisCpu, const WindowAttentionGradArgs& args) {
  dispatch_floating(args.forward.dtype, [&]<class T>() {
    for_each_part(args.forward, args.partials, /*whole_windows=*/true,
                  [&](int64_t part, int64_t head, int64_t begin, int64_t end) {
                    Backward<Acc<T>>(args, head).run(part, begin, end);
                  });
  });
}

}  // namespace myop::kernels::attention
