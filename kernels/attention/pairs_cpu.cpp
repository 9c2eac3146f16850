#include "kernels/attention/pairs.h"
#include "kernels/common/cpu/matrix.h"
#include "kernels/common/cpu/parallel.h"
#include "kernels/primitives/segment_sum_cpu.h"

namespace myop::kernels::attention {
namespace {

// Where one side of a pair finds its rows.
template <class T>
struct SideRows {
  const T* row = nullptr;
  std::array<const T*, 3> table{};

  SideRows() = default;
  MYOP_INLINE SideRows(const PairList& list, const PairSide& side, int64_t pair) {
    const int64_t size = list.heads * list.channels;
    if (side.rows != nullptr) row = static_cast<const T*>(side.rows) + side.index[pair] * size;
    if (side.table == nullptr) return;
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis)
      table[axis] = static_cast<const T*>(side.table) + list.table_row(pair, axis) * size;
  }

  template <class Lanes>
  MYOP_INLINE auto table_sum(const Lanes& lanes, int64_t c) const {
    return lanes.load(table[0] + c) + lanes.load(table[1] + c) + lanes.load(table[2] + c);
  }
};

// Leaves each dot product as a vector of partial sums, so that many can be folded together.
template <class T, class Row>
void dot_pairs(const PairDotArgs args, const Row row, int64_t begin, int64_t end) {
  using A = Acc<T>;
  using V = Vec<A>;
  std::array<V, V::size()> partial;
  partial.fill(V(0));
  int count = 0;
  T* out = static_cast<T*>(args.out) + begin * args.list.heads;
  const auto flush = [&] {
    const auto sums = fold_lanes<V::size()>(partial);
    for (int i = 0; i < count; ++i) out[i] = cast<T>(sums[i]);
    out += std::exchange(count, 0);
  };
  for (int64_t pair = begin; pair < end; ++pair) {
    const SideRows<T> a(args.list, args.a, pair);
    const SideRows<T> b(args.list, args.b, pair);
    for (int64_t start = 0; start < args.list.heads * row.size; start += row.size) {
      V sums(0);
      row.for_each_lanes([&](auto lanes, int64_t offset) MYOP_INLINE_LAMBDA {
        using Value = typename decltype(lanes)::Value;
        const int64_t c = start + offset;
        Value factor = args.product ? lanes.load(b.row + c) : Value(0);
        if (args.a.table != nullptr) factor = factor + a.table_sum(lanes, c);
        Value terms = lanes.load(a.row + c) * factor;
        if (args.b.table != nullptr)
          terms = multiply_add(lanes.load(b.row + c), b.table_sum(lanes, c), terms);
        if constexpr (std::is_same_v<Value, A>) {
          sums += V::set(V(0), V(terms), 1);
        } else {
          sums += terms;
        }
      });
      partial[count++] = sums;
      if (count == V::size()) flush();
    }
  }
  flush();
}

// Each of `sums` gains weights[pair] (rows[index[pair]] + T(pair)).
template <class T, class Args, class Row, size_t kCount>
MYOP_INLINE void add_term(const std::array<Acc<T>*, kCount>& sums, const Args& args, const Row& row,
                          int64_t pair) {
  const SideRows<T> side(args.list, args.terms, pair);
  const T* weights = static_cast<const T*>(args.weights) + pair * args.list.heads;
  for (int64_t head = 0; head < args.list.heads; ++head) {
    row.for_each_lanes([&](auto lanes, int64_t offset) MYOP_INLINE_LAMBDA {
      using Value = typename decltype(lanes)::Value;
      const int64_t c = head * row.size + offset;
      Value term = side.row != nullptr ? lanes.load(side.row + c) : Value(0);
      if (args.terms.table != nullptr) term = term + side.table_sum(lanes, c);
      const auto weight = Value(cast<Acc<T>>(weights[head]));
      MYOP_UNROLL
      for (Acc<T>* sum : sums) lanes.store(sum + c, multiply_add(weight, term, lanes.load(sum + c)));
    });
  }
}

// Each partial of a table takes a share of the pairs.
template <class T, class Row>
void scatter_to_table(const ScatterSumArgs args, const Row row, int64_t partial) {
  const int64_t size = args.list.heads * row.size;
  const int64_t share = ceil_div(args.list.pairs, args.partials);
  auto* table = static_cast<Acc<T>*>(args.out) + partial * args.rows * size;
  for (int64_t pair = partial * share; pair < std::min((partial + 1) * share, args.list.pairs); ++pair) {
    const auto sum = [&](int axis) { return table + args.list.table_row(pair, axis) * size; };
    add_term<T>(std::array{sum(0), sum(1), sum(2)}, args, row, pair);
  }
}

// Each thread looks through all the pairs for those of its own rows.
template <class T, class Row>
void scatter_to_rows(const ScatterSumArgs args, const Row row, int64_t begin, int64_t end) {
  for (int64_t pair = 0; pair < args.list.pairs; ++pair) {
    const int64_t target = args.targets[pair];
    if (target < begin || target >= end) continue;
    add_term<T>(std::array{static_cast<Acc<T>*>(args.out) + target * args.list.heads * row.size}, args, row,
                pair);
  }
}

// Calls `body`, a lambda of the form []<class T>(auto row) {...}.
template <class Body>
void dispatch_rows(const PairList& list, const Body& body) {
  dispatch_floating(list.dtype, [&]<class T>() {
    if (list.channels == Vec<Acc<T>>::size()) return body.template operator()<T>(FullVectorRow<T>{});
    body.template operator()<T>(AnyRow<T>{list.channels});
  });
}

int64_t elements(const PairList& list) {
  return list.pairs * list.heads * list.channels;
}

}  // namespace

template <>
void pair_dot(ThisCpu, const PairDotArgs& args) {
  dispatch_rows(args.list, [&]<class T>(auto row) {
    parallel_for(args.list.pairs, args.list.heads * args.list.channels,
                 [&](int64_t begin, int64_t end) { dot_pairs<T>(args, row, begin, end); });
  });
}

template <>
void segment_sum(ThisCpu cpu, const SegmentSumArgs& args) {
  dispatch_rows(args.list, [&]<class T>(auto row) {
    const auto add_pair = [args, row](Acc<T>* sum, int64_t pair)
                              MYOP_INLINE_LAMBDA { add_term<T>(std::array{sum}, args, row, pair); };
    primitives::segment_sum(cpu, add_pair, args.offsets, args.segments, args.list.heads * row.size,
                            static_cast<T*>(args.out));
  });
}

template <>
void scatter_sum(ThisCpu, const ScatterSumArgs& args) {
  dispatch_rows(args.list, [&]<class T>(auto row) {
    if (!args.targets) {
      return parallel_queue(args.partials, elements(args.list),
                            [&](int64_t partial) { scatter_to_table<T>(args, row, partial); });
    }
    const int threads = useful_threads(elements(args.list));
    const auto share = ceil_div<int64_t>(args.rows, threads);
    parallel_tasks(threads,
                   [&](int task) { scatter_to_rows<T>(args, row, task * share, (task + 1) * share); });
  });
}

template <>
void list_pairs(ThisCpu, const ListPairsArgs& args) {
  parallel_for(args.points, args.pairs / args.points, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) list_row(args, point, 0, 1);
  });
}

}  // namespace myop::kernels::attention
