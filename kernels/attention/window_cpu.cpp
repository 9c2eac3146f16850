// Window attention on the CPU. A task copies one head of a window into scratch matrices, and takes its
// queries a few at a time through small matrix products.

#include <limits>

#include "kernels/attention/window_tables_cpu.h"
#include "kernels/common/parallel.h"

namespace myop::kernels {
namespace {

constexpr int64_t kQueriesPerStep = 16;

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

// Copies between the arguments' rows and scratch matrices. Only this depends on the features' own type.
template <class A>
struct RowCopier {
  const WindowAttentionArgs& args;
  int64_t head;

  template <class Body>
  void dispatch(const Body& body) const {
    dispatch_floating(args.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Acc<T>, A>) body.template operator()<T>();
    });
  }

  void load(const Matrix<A>& to, const HeadRows& from, const int64_t* points, int64_t count,
            A factor = 1) const {
    dispatch([&]<class T>() {
      for (int64_t i = 0; i < count; ++i) to.load_row(i, from.row<T>(points[i], head), args.channels, factor);
    });
  }

  template <class Factors>
  void store(void* to, const Matrix<A>& from, const int64_t* points, int64_t count,
             const Factors& factor) const {
    dispatch([&]<class T>() {
      for (int64_t i = 0; i < count; ++i) {
        from.store_row(i, static_cast<T*>(to) + (points[i] * args.heads + head) * args.channels,
                       args.channels, factor(i));
      }
    });
  }
};

// What both directions do: walk over windows, and score queries.
template <class A>
class WindowWalker {
 protected:
  using V = Vec<A>;

  WindowWalker(const WindowAttentionArgs& args, int64_t head)
      : args_(args),
        copier_{args, head},
        log_sums_(static_cast<A*>(args.log_sums) + head * args.points),
        tables_(args, head),
        table_q_(tables_.load(args.table_q)),
        table_k_(tables_.load(args.table_k)),
        table_v_(tables_.load(args.table_v)) {
    queries_.resize(kQueriesPerStep, args.channels);
  }

  // Calls body(first, last) with the queries of each window that lie between the two positions.
  template <class Body>
  void for_each_window(int64_t begin, int64_t end, const Body& body) {
    for (int64_t window = find_segment(args_.offsets, args_.windows, begin); args_.offsets[window] < end;
         ++window) {
      start_ = args_.offsets[window];
      size_ = args_.offsets[window + 1] - start_;
      if (size_ == 0) continue;
      load_window();
      body(std::max<int64_t>(begin - start_, 0), std::min(end - start_, size_));
    }
  }

  void transpose(Matrix<A>& to, const Matrix<A>& from) const {
    to.resize(args_.channels, size_);
    const int64_t stride = from.stride();
    for (int64_t c = 0, channels = args_.channels, size = size_; c < channels; ++c) {
      A* column = to[c];
      const A* source = from[0] + c;
      V(0).store(column + to.stride() - V::size());
      for (int64_t j = 0; j < size; ++j) column[j] = source[j * stride];
    }
  }

  void start_scores(int64_t first, int64_t count) {
    copier_.load(queries_, args_.q, &points_[first], count, static_cast<A>(args_.scale));
    multiply<false>(weights_, Factor<A>::of(queries_), key_columns_, count, args_.channels);
  }

  // Adds the tables' terms to row i of the scores, and leaves the tables at its query.
  void finish_scores(int64_t i, int64_t query) {
    if (args_.table_length > 0) tables_.locate(query);
    if (args_.table_q != nullptr || args_.table_k != nullptr) {
      tables_.add_dots(weights_[i], [&](int64_t j, int64_t c) MYOP_INLINE_LAMBDA {
        return multiply_add(V::loadu(queries_[i] + c), tables_.lookup(table_q_[0], j, c),
                            V::loadu(keys_[j] + c) * tables_.lookup(table_k_[0], j, c));
      });
    }
    A* last = weights_[i] + weights_.stride() - V::size();
    V::blendv(V::loadu(last), V(-std::numeric_limits<A>::infinity()), padding_).store(last);
  }

  const WindowAttentionArgs& args_;
  RowCopier<A> copier_;
  A* log_sums_;
  WindowTables<A> tables_;
  Matrix<A> table_q_, table_k_, table_v_;

  int64_t start_ = 0;
  int64_t size_ = 0;
  std::vector<int64_t> points_;
  Matrix<A> keys_, key_columns_, values_;
  Matrix<A> queries_, weights_;  // of one step

 private:
  void load_window() {
    points_.resize(size_);
    for (int64_t j = 0; j < size_; ++j) points_[j] = args_.order ? args_.order[start_ + j] : start_ + j;
    prefetch_rows();
    weights_.resize(kQueriesPerStep, size_);
    padding_ = V::arange(0, 1) >= V(static_cast<A>(size_ + V::size() - weights_.stride()));
    keys_.resize(weights_.stride(), args_.channels);
    values_.resize(size_, args_.channels);
    copier_.load(keys_, args_.k, points_.data(), size_);
    copier_.load(values_, args_.v, points_.data(), size_);
    transpose(key_columns_, keys_);
    if (args_.table_length == 0) return;
    std::fill(keys_[size_], keys_[weights_.stride()], A{0});
    tables_.enter_window(points_, keys_.stride());
  }

  // Small windows would otherwise wait for memory.
  void prefetch_rows() {
    constexpr int64_t kAhead = 32;
    copier_.dispatch([&]<class T>() {
      const int64_t end = std::min(start_ + size_ + kAhead, args_.points);
      for (prefetched_ = std::max(prefetched_, start_ + size_); prefetched_ < end; ++prefetched_) {
        const int64_t point = args_.order ? args_.order[prefetched_] : prefetched_;
        for (const HeadRows* rows : {&args_.q, &args_.k, &args_.v}) {
          prefetch(rows->row<T>(point, copier_.head), args_.channels * int64_t{sizeof(T)});
        }
      }
    });
  }

  V padding_;  // the lanes of a row's last vector that stand for no key
  int64_t prefetched_ = 0;
};

template <class A>
class Forward : WindowWalker<A> {
  using V = Vec<A>;
  using Base = WindowWalker<A>;
  using Base::args_, Base::copier_, Base::tables_, Base::weights_, Base::size_;

 public:
  Forward(const WindowAttentionArgs& args, int64_t head) : Base(args, head) {
    results_.resize(kQueriesPerStep, args.channels);
  }

  void run(int64_t begin, int64_t end) {
    this->for_each_window(begin, end, [&](int64_t first, int64_t last) {
      for (; first < last; first += kQueriesPerStep) step(first, std::min(kQueriesPerStep, last - first));
    });
  }

 private:
  void step(int64_t first, int64_t count) {
    std::array<A, kQueriesPerStep> totals;
    this->start_scores(first, count);
    std::fill(results_[0], results_[count], A{0});
    for (int64_t i = 0; i < count; ++i) {
      this->finish_scores(i, first + i);
      const A peak = exponentiate(weights_[i], totals[i]);
      this->log_sums_[this->start_ + first + i] = peak + std::log(totals[i]);
      if (args_.table_v != nullptr) tables_.gather(results_[i], weights_[i], this->table_v_[0]);
    }
    multiply<true>(results_, Factor<A>::of(weights_), this->values_, count, size_);
    copier_.store(args_.out, results_, &this->points_[first], count,
                  [&](int64_t i) { return 1 / totals[i]; });
  }

  // Returns the greatest score, which it has subtracted.
  A exponentiate(A* scores, A& total) const {
    const int64_t size = weights_.stride();
    const auto greater = [](const V& a, const V& b) { return at::vec::clamp_min(a, b); };
    V peaks = V::loadu(scores);
    for (int64_t j = V::size(); j < size; j += V::size()) peaks = greater(peaks, V::loadu(scores + j));
    const A peak = at::vec::vec_reduce_all<A>(greater, peaks);
    V sums(0);
    for (int64_t j = 0; j < size; j += V::size()) {
      const V weights = exp_of_negative(V::loadu(scores + j) - V(peak));
      weights.store(scores + j);
      sums += weights;
    }
    total = at::vec::vec_reduce_all<A>(std::plus<V>(), sums);
    return peak;
  }

  Matrix<A> results_;
};

template <class A>
class Backward : WindowWalker<A> {
  using V = Vec<A>;
  using Base = WindowWalker<A>;
  using Base::args_, Base::copier_, Base::tables_, Base::weights_, Base::size_, Base::points_, Base::queries_,
      Base::keys_;

 public:
  Backward(const WindowAttentionGradArgs& args, int64_t head)
      : Base(args.forward, head),
        grads_(args),
        grad_table_q_(tables_.load(nullptr)),
        grad_table_k_(tables_.load(nullptr)),
        grad_table_v_(tables_.load(nullptr)) {
    for (Matrix<A>* rows : {&grad_outs_, &outs_, &grad_queries_})
      rows->resize(kQueriesPerStep, args_.channels);
  }

  void run(int64_t copy, int64_t begin, int64_t end) {
    this->for_each_window(begin, end, [&](int64_t, int64_t) {
      this->transpose(value_columns_, this->values_);
      grad_scores_.resize(kQueriesPerStep, size_);
      grad_keys_.resize_to_zeros(size_, args_.channels);
      grad_values_.resize_to_zeros(size_, args_.channels);
      for (int64_t first = 0; first < size_; first += kQueriesPerStep)
        step(first, std::min(kQueriesPerStep, size_ - first));
      const auto one = [](int64_t) { return A{1}; };
      if (grads_.grad_k != nullptr) copier_.store(grads_.grad_k, grad_keys_, points_.data(), size_, one);
      if (grads_.grad_v != nullptr) copier_.store(grads_.grad_v, grad_values_, points_.data(), size_, one);
    });
    tables_.store(grad_table_q_, grads_.grad_table_q, copy);
    tables_.store(grad_table_k_, grads_.grad_table_k, copy);
    tables_.store(grad_table_v_, grads_.grad_table_v, copy);
  }

 private:
  void step(int64_t first, int64_t count) {
    this->start_scores(first, count);
    copier_.load(grad_outs_, grads_.grad_out, &points_[first], count);
    copier_.load(outs_, {args_.out, args_.heads * args_.channels, args_.channels}, &points_[first], count);
    multiply<false>(grad_scores_, Factor<A>::of(grad_outs_), value_columns_, count, args_.channels);
    std::fill(grad_queries_[0], grad_queries_[count], A{0});
    for (int64_t i = 0; i < count; ++i) {
      this->finish_scores(i, first + i);
      differentiate_softmax(i, this->log_sums_[this->start_ + first + i]);
      differentiate_tables(i);
    }
    if (grads_.grad_k != nullptr)
      multiply<true>(grad_keys_, Factor<A>::transposed(grad_scores_), queries_, size_, count);
    if (grads_.grad_v != nullptr)
      multiply<true>(grad_values_, Factor<A>::transposed(weights_), grad_outs_, size_, count);
    if (grads_.grad_q == nullptr) return;
    multiply<true>(grad_queries_, Factor<A>::of(grad_scores_), keys_, count, size_);
    copier_.store(grads_.grad_q, grad_queries_, &points_[first], count,
                  [&](int64_t) { return static_cast<A>(args_.scale); });
  }

  void differentiate_softmax(int64_t i, A log_sum) {
    A* weights = weights_[i];
    A* grads = grad_scores_[i];
    if (args_.table_v != nullptr) {
      tables_.add_dots(grads, [&](int64_t j, int64_t c) MYOP_INLINE_LAMBDA {
        return V::loadu(grad_outs_[i] + c) * tables_.lookup(this->table_v_[0], j, c);
      });
    }
    const V mean(dot_rows(AnyRow<A>{outs_.stride()}, std::array<const A*, 1>{outs_[i]}, grad_outs_[i])[0]);
    for (int64_t j = 0, size = weights_.stride(); j < size; j += V::size()) {
      const V weight = exp_of_negative(V::loadu(weights + j) - V(log_sum));
      weight.store(weights + j);
      (weight * (V::loadu(grads + j) - mean)).store(grads + j);
    }
  }

  void differentiate_tables(int64_t i) {
    const A* grads = grad_scores_[i];
    if (grads_.grad_q != nullptr && args_.table_q != nullptr)
      tables_.gather(grad_queries_[i], grads, this->table_q_[0]);
    if (grads_.grad_k != nullptr && args_.table_k != nullptr)
      tables_.gather_each(grad_keys_[0], grads, this->table_k_[0]);
    if (grads_.grad_table_q != nullptr) tables_.scatter(grad_table_q_[0], grads, queries_[i], 0);
    if (grads_.grad_table_k != nullptr) tables_.scatter(grad_table_k_[0], grads, keys_[0], keys_.stride());
    if (grads_.grad_table_v != nullptr) tables_.scatter(grad_table_v_[0], weights_[i], grad_outs_[i], 0);
  }

  const WindowAttentionGradArgs& grads_;
  Matrix<A> grad_table_q_, grad_table_k_, grad_table_v_;
  Matrix<A> value_columns_, grad_keys_, grad_values_;
  Matrix<A> grad_outs_, outs_, grad_scores_, grad_queries_;  // of one step
};

}  // namespace

template <>
void window_attention(ThisCpu, const WindowAttentionArgs& args) {
  constexpr int64_t kPointsPerPart = 256;
  constexpr int64_t kMostParts = 256;
  const int64_t parts = std::min(ceil_div(args.points, kPointsPerPart), kMostParts);
  dispatch_floating(args.dtype, [&]<class T>() {
    for_each_part(args, parts, /*whole_windows=*/false,
                  [&](int64_t, int64_t head, int64_t begin, int64_t end) {
                    Forward<Acc<T>>(args, head).run(begin, end);
                  });
  });
}

// Each part has its own copy of the tables' gradients, so the sums do not depend on the threads.
template <>
void window_attention_backward(ThisCpu, const WindowAttentionGradArgs& args) {
  dispatch_floating(args.forward.dtype, [&]<class T>() {
    for_each_part(args.forward, args.copies, /*whole_windows=*/true,
                  [&](int64_t part, int64_t head, int64_t begin, int64_t end) {
                    Backward<Acc<T>>(args, head).run(part, begin, end);
                  });
  });
}

}  // namespace myop::kernels
