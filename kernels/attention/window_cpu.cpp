// Window attention on the CPU. A task copies one head of a window into scratch matrices, and takes its
// queries a few at a time through small matrix products. Scores are [key][query], so that the softmax has a
// query in each lane.

#include "kernels/attention/window_tables_cpu.h"
#include "kernels/common/parallel.h"

namespace myop::kernels {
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
struct Walker {
  Walker(const WindowAttentionArgs& args, int64_t head)
      : args(args),
        copier{args, head},
        locator(args),
        table_q(args, head, args.table_q),
        table_k(args, head, args.table_k),
        table_v(args, head, args.table_v) {
    queries.resize(kQueriesPerStep, args.channels);
  }

  // Calls body(begin, end) with the queries of each window that lie between the two positions.
  template <class Body>
  void for_each_window(int64_t begin, int64_t end, const Body& body) {
    for (int64_t window = find_segment(args.offsets, args.windows, begin); args.offsets[window] < end;
         ++window) {
      start = args.offsets[window];
      size = args.offsets[window + 1] - start;
      if (size == 0) continue;
      load_window();
      body(std::max<int64_t>(begin - start, 0), std::min(end - start, size));
    }
  }

  // Calls body() for each step, once `weights` holds the products of its queries with the keys. The rows of
  // `upcoming` are prefetched about a window ahead.
  template <class Body>
  void for_each_step(int64_t begin, int64_t end, std::initializer_list<HeadRows> upcoming, const Body& body) {
    for (first = begin; first < end; first += kQueriesPerStep) {
      count = std::min<int64_t>(kQueriesPerStep, end - first);
      prefetch_rows(upcoming);
      copier.load(queries, args.q, step_points(), count, static_cast<A>(args.scale));
      multiply_all(weights, keys, queries);
      body();
    }
  }

  // products[j][i] = window_rows[j] . step_rows[i]
  void multiply_all(Matrix<A>& products, const Matrix<A>& window_rows, const Matrix<A>& step_rows) {
    columns.transpose(step_rows, count, args.channels);
    products.resize(size, count);
    multiply<false>(products, Factor<A>::of(window_rows), columns, size, args.channels);
  }

  template <class Body>
  MYOP_INLINE void for_each_pair(const Body& body) const {
    locator.for_each_pair(first, count, size, body);
  }

  const int64_t* step_points() const { return &points[first]; }
  A* step_log_sums() const {
    return static_cast<A*>(args.log_sums) + copier.head * args.points + start + first;
  }

  const WindowAttentionArgs& args;
  RowCopier<A> copier;
  PairLocator locator;
  HeadTable<A> table_q, table_k, table_v;
  const bool has_tables = args.table_length > 0;

  // The window.
  int64_t start = 0;
  int64_t size = 0;
  std::vector<int64_t> points;
  Matrix<A> keys, values;

  // The step, within the window.
  int64_t first = 0;
  int64_t count = 0;
  Matrix<A> queries, weights;

 private:
  void load_window() {
    points.resize(size);
    for (int64_t j = 0; j < size; ++j) points[j] = args.order ? args.order[start + j] : start + j;
    keys.resize(size, args.channels);
    values.resize(size, args.channels);
    copier.load(keys, args.k, points.data(), size);
    copier.load(values, args.v, points.data(), size);
    if (!has_tables) return;
    locator.enter_window(points);
    table_k.multiply_with(keys, size);
  }

  void prefetch_rows(std::initializer_list<HeadRows> upcoming) {
    constexpr int64_t kPointsAhead = 32;
    prefetched = std::max(prefetched, start + size);
    const int64_t end = std::min(
        {start + size + first + count + kPointsAhead, prefetched + count + kPointsAhead, args.points});
    copier.dispatch([&]<class T>() {
      for (; prefetched < end; ++prefetched) {
        const int64_t point = args.order ? args.order[prefetched] : prefetched;
        for (const HeadRows& rows : upcoming) {
          if (rows.data != nullptr)
            prefetch(rows.row<T>(point, copier.head), args.channels * int64_t{sizeof(T)});
        }
      }
    });
  }

  Matrix<A> columns;
  int64_t prefetched = 0;
};

HeadRows contiguous_rows(const WindowAttentionArgs& args, const void* data) {
  return {data, args.heads * args.channels, args.channels};
}

template <class A>
class Forward {
  using V = Vec<A>;

 public:
  Forward(const WindowAttentionArgs& args, int64_t head) : args_(args), walker_(args, head) {}

  void run(int64_t begin, int64_t end) {
    walker_.for_each_window(begin, end, [&](int64_t first, int64_t last) {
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
    for (int64_t i = 0; i < count; i += V::size()) exponentiate(i);
    for (int64_t i = 0; i < count; ++i) walker_.step_log_sums()[i] = peaks_[i] + std::log(totals_[i]);

    results_.resize(count, args_.channels);
    multiply<false>(results_, Factor<A>::transposed(walker_.weights), walker_.values, count, walker_.size);
    if (args_.table_v != nullptr) {
      walker_.table_v.clear_histograms(count);
      walker_.for_each_pair(
          [=, histograms = walker_.table_v.histograms()](int64_t i, int64_t j, const PairRows& rows)
              MYOP_INLINE_LAMBDA { histograms.add(i, rows, weights[j * stride + i]); });
      walker_.table_v.add_rows_to(results_, count);
    }
    walker_.copier.store(args_.out, results_, walker_.step_points(), count,
                         [&](int64_t i) { return 1 / totals_[i]; });
  }

  // For a vector of queries, from i on.
  void exponentiate(int64_t i) {
    const int64_t stride = walker_.weights.stride();
    A* begin = walker_.weights[0] + i;
    const A* end = begin + walker_.size * stride;
    V peak = V::loadu(begin);
    for (const A* scores = begin; scores != end; scores += stride)
      peak = at::vec::clamp_min(peak, V::loadu(scores));
    V total(0);
    for (A* scores = begin; scores != end; scores += stride) {
      const V weights = exp_of_negative(V::loadu(scores) - peak);
      weights.store(scores);
      total += weights;
    }
    peak.store(&peaks_[i]);
    total.store(&totals_[i]);
  }

  const WindowAttentionArgs& args_;
  Walker<A> walker_;
  Matrix<A> results_;
  std::array<A, kQueriesPerStep> peaks_{};
  std::array<A, kQueriesPerStep> totals_{};
};

template <class A>
class Backward {
  using V = Vec<A>;

 public:
  Backward(const WindowAttentionGradArgs& grads, int64_t head)
      : grads_(grads), args_(grads.forward), walker_(args_, head) {
    grad_outs_.resize(kQueriesPerStep, args_.channels);
    outs_.resize(kQueriesPerStep, args_.channels);
  }

  void run(int64_t copy, int64_t begin, int64_t end) {
    const auto rows = [&](const void* data) { return contiguous_rows(args_, data); };
    walker_.for_each_window(begin, end, [&](int64_t, int64_t size) {
      grad_keys_.resize_to_zeros(size, args_.channels);
      grad_values_.resize_to_zeros(size, args_.channels);
      walker_.table_k.clear_histograms(size);
      walker_.for_each_step(0, size,
                            {args_.q, args_.k, args_.v, grads_.grad_out, rows(args_.out), rows(grads_.grad_q),
                             rows(grads_.grad_k), rows(grads_.grad_v)},
                            [&] { step(); });
      finish_window(size);
    });
    walker_.table_q.store_gradient(grads_.grad_table_q, copy);
    walker_.table_k.store_gradient(grads_.grad_table_k, copy);
    walker_.table_v.store_gradient(grads_.grad_table_v, copy);
  }

 private:
  void step() {
    const int64_t count = walker_.count;
    const int64_t size = walker_.size;
    walker_.copier.load(grad_outs_, grads_.grad_out, walker_.step_points(), count);
    walker_.copier.load(outs_, contiguous_rows(args_, args_.out), walker_.step_points(), count);
    walker_.multiply_all(grad_scores_, walker_.values, grad_outs_);
    if (walker_.has_tables) add_table_terms();
    differentiate_softmax();
    if (walker_.has_tables) fill_histograms();

    if (grads_.grad_k != nullptr)
      multiply<true>(grad_keys_, Factor<A>::of(grad_scores_), walker_.queries, size, count);
    if (grads_.grad_v != nullptr)
      multiply<true>(grad_values_, Factor<A>::of(walker_.weights), grad_outs_, size, count);
    if (grads_.grad_table_q != nullptr) walker_.table_q.add_to_gradient(walker_.queries, count);
    if (grads_.grad_table_v != nullptr) walker_.table_v.add_to_gradient(grad_outs_, count);
    if (grads_.grad_q == nullptr) return;
    grad_queries_.resize(count, args_.channels);
    multiply<false>(grad_queries_, Factor<A>::transposed(grad_scores_), walker_.keys, count, size);
    walker_.table_q.add_rows_to(grad_queries_, count);
    walker_.copier.store(grads_.grad_q, grad_queries_, walker_.step_points(), count,
                         [&](int64_t) { return static_cast<A>(args_.scale); });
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

  void differentiate_softmax() {
    std::array<A, kQueriesPerStep> log_sums{};
    std::array<A, kQueriesPerStep> means{};
    for (int64_t i = 0; i < walker_.count; ++i) {
      log_sums[i] = walker_.step_log_sums()[i];
      means[i] = dot_rows(AnyRow<A>{outs_.stride()}, std::array<const A*, 1>{outs_[i]}, grad_outs_[i])[0];
    }
    A* weights = walker_.weights[0];
    A* grads = grad_scores_[0];
    const int64_t stride = grad_scores_.stride();
    const int64_t end = walker_.size * stride;
    for (int64_t first = 0; first < stride; first += V::size()) {
      const V log_sum = V::loadu(&log_sums[first]);
      const V mean = V::loadu(&means[first]);
      for (int64_t i = first; i < end; i += stride) {
        const V weight = exp_of_negative(V::loadu(weights + i) - log_sum);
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

  void finish_window(int64_t size) {
    const auto one = [](int64_t) { return A{1}; };
    if (grads_.grad_table_k != nullptr) walker_.table_k.add_to_gradient(walker_.keys, size);
    if (grads_.grad_v != nullptr)
      walker_.copier.store(grads_.grad_v, grad_values_, walker_.points.data(), size, one);
    if (grads_.grad_k == nullptr) return;
    walker_.table_k.add_rows_to(grad_keys_, size);
    walker_.copier.store(grads_.grad_k, grad_keys_, walker_.points.data(), size, one);
  }

  const WindowAttentionGradArgs& grads_;
  const WindowAttentionArgs& args_;
  Walker<A> walker_;
  Matrix<A> grad_keys_, grad_values_;                        // of the window
  Matrix<A> grad_outs_, outs_, grad_scores_, grad_queries_;  // of the step
};

}  // namespace

template <>
void window_attention(ThisCpu, const WindowAttentionArgs& args) {
  constexpr int64_t kPointsPerPart = 256;
  constexpr int64_t kMostTasks = 128;
  const int64_t parts = std::min(ceil_div(args.points, kPointsPerPart), ceil_div(kMostTasks, args.heads));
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
