// attention_step1, dot_prod_with_idx and dot_prod_with_idx_all.

#include "ops/attention/pairs.h"
#include "ops/common/launch.h"
#include "ops/myop.h"

namespace myop::attention::scores {
namespace {

using WithTables = Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                          const Tensor&, const Tensor&);
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

using Step1 =
    Operator<"myop::attention_step1", Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&)>;
using DotProd = Operator<"myop::dot_prod_with_idx", WithTables>;
using DotProdAll = Operator<"myop::dot_prod_with_idx_all", WithTables>;
using Backward =
    Operator<"myop::_pair_scores_backward",
             Gradients(const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                       const OptionalTensor&, const OptionalTensor&, const OptionalTensor&, bool, int64_t)>;

enum Position { kQ, kK, kIndex0, kIndex1, kTableQ, kTableK, kRelIdx, kArguments };

struct Scores {
  Pairs pairs;
  PairSide queries;
  PairSide keys;
};

// The tables and rel_idx are all there, or all undefined.
Scores checked(const char* op, const Tensor& q, const Tensor& k, const Tensor& index_0, const Tensor& index_1,
               const Tensor& table_q, const Tensor& table_k, const Tensor& rel_idx) {
  const Check check{op};
  check.shape({"q", q}, {"Nq", "H", "D"});
  check.floating({"q", q});
  check.shape({"k", k}, {"Nk", {"H", q.sym_size(1)}, {"D", q.sym_size(2)}});
  check.same_dtype({"k", k}, {"q", q});
  check.same_device({"k", k}, {"q", q});
  check.shape({"index_0", index_0}, {"M"});
  check_pair_index(check, {"index_0", index_0}, index_0.sym_size(0), {"q", q});
  check_pair_index(check, {"index_1", index_1}, index_0.sym_size(0), {"q", q});
  if (op == DotProd::kName || op == DotProdAll::kName || table_q.defined() || table_k.defined() ||
      rel_idx.defined()) {
    check_pair_table(check, {"table_q", table_q}, {"q", q});
    check.like({"table_k", table_k}, {"table_q", table_q});
    check_rel_idx(check, {"rel_idx", rel_idx}, index_0.sym_size(0), {"q", q});
  }
  if (q.is_meta()) return {};
  const int64_t length = table_q.defined() ? table_q.size(0) : 0;
  return {{op, check_range(op, {"rel_idx", rel_idx}, length)},
          {q, check_range(op, {"index_0", index_0}, q.size(0)), table_q},
          {k, check_range(op, {"index_1", index_1}, k.size(0)), table_k}};
}

template <class Op>
constexpr bool kHasProduct = !std::is_same_v<Op, DotProd>;

template <class Op>
Tensor host(const Tensor& q, const Tensor& k, const Tensor& index_0, const Tensor& index_1,
            const Tensor& table_q, const Tensor& table_k, const Tensor& rel_idx) {
  const Scores scores = checked(Op::kName, q, k, index_0, index_1, table_q, table_k, rel_idx);
  Tensor out = new_output({index_0.sym_size(0), q.sym_size(1)}, q.options());
  if (!out.is_meta()) scores.pairs.dot(out, scores.queries, scores.keys, kHasProduct<Op>);
  return out;
}

Tensor step1_host(const Tensor& q, const Tensor& k, const Tensor& index_0, const Tensor& index_1) {
  return host<Step1>(q, k, index_0, index_1, {}, {}, {});
}

Gradients backward_host(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& index_0,
                        const Tensor& index_1, const OptionalTensor& table_q, const OptionalTensor& table_k,
                        const OptionalTensor& rel_idx, bool product, int64_t wanted) {
  const Check check{Backward::kName};
  const Scores scores = checked(check.op, q, k, index_0, index_1, or_undefined(table_q),
                                or_undefined(table_k), or_undefined(rel_idx));
  check.shape({"grad", grad}, {{"M", index_0.sym_size(0)}, {"H", q.sym_size(1)}});
  check.same_dtype({"grad", grad}, {"q", q});
  check.same_device({"grad", grad}, {"q", q});

  const Tensor weights = q.is_meta() ? grad : dense(grad);
  const auto differentiate = [&](const Tensor& rows, const Tensor& table, Position rows_position,
                                 Position table_position, const PairSide& own, const PairSide& other) {
    const Tensor grad_rows = new_gradient(rows, is_wanted(wanted, rows_position), q);
    const Tensor grad_table = new_gradient(table, is_wanted(wanted, table_position), q);
    if (!q.is_meta()) {
      scores.pairs.scatter(grad_rows, weights, {product ? other.rows : Tensor(), other.index, own.table},
                           own.index);
      scores.pairs.scatter(grad_table, weights, {own.rows, own.index});
    }
    return std::pair{grad_rows, grad_table};
  };
  const auto [grad_q, grad_table_q] =
      differentiate(q, or_undefined(table_q), kQ, kTableQ, scores.queries, scores.keys);
  const auto [grad_k, grad_table_k] =
      differentiate(k, or_undefined(table_k), kK, kTableK, scores.keys, scores.queries);
  return {grad_q, grad_k, grad_table_q, grad_table_k};
}

template <class Op>
struct ScoresGradient : SavesItsInputs<ScoresGradient<Op>, Op> {
  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    variable_list saved = context->get_saved_variables();
    saved.resize(kArguments);
    const int64_t wanted = wanted_gradients(context, saved);
    variable_list grads(kArguments);
    std::tie(grads[kQ], grads[kK], grads[kTableQ], grads[kTableK]) = Backward::call(
        grad[0], saved[kQ], saved[kK], saved[kIndex0], saved[kIndex1], if_defined(saved[kTableQ]),
        if_defined(saved[kTableK]), if_defined(saved[kRelIdx]), kHasProduct<Op>, wanted);
    return only_wanted(std::move(grads), wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  const char* with_tables =
      "(Tensor q, Tensor k, Tensor index_0, Tensor index_1, Tensor table_q, Tensor table_k, Tensor rel_idx) "
      "-> Tensor";
  Step1::define<step1_host, ScoresGradient<Step1>>(
      library, "(Tensor q, Tensor k, Tensor index_0, Tensor index_1) -> Tensor");
  DotProd::define<host<DotProd>, ScoresGradient<DotProd>>(library, with_tables);
  DotProdAll::define<host<DotProdAll>, ScoresGradient<DotProdAll>>(library, with_tables);
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor q, Tensor k, Tensor index_0, Tensor index_1, Tensor? table_q, Tensor? table_k, "
      "Tensor? rel_idx, bool product, int wanted) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace myop::attention::scores

namespace myop {

Tensor attention_step1(const Tensor& q, const Tensor& k, const Tensor& index_0, const Tensor& index_1) {
  return attention::scores::Step1::call(q, k, index_0, index_1);
}

Tensor dot_prod_with_idx(const Tensor& q, const Tensor& k, const Tensor& index_0, const Tensor& index_1,
                         const Tensor& table_q, const Tensor& table_k, const Tensor& rel_idx) {
  return attention::scores::DotProd::call(q, k, index_0, index_1, table_q, table_k, rel_idx);
}

Tensor dot_prod_with_idx_all(const Tensor& q, const Tensor& k, const Tensor& index_0, const Tensor& index_1,
                             const Tensor& table_q, const Tensor& table_k, const Tensor& rel_idx) {
  return attention::scores::DotProdAll::call(q, k, index_0, index_1, table_q, table_k, rel_idx);
}

}  // namespace myop
