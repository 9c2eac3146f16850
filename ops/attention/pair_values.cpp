// attention_step2 and attention_step2_with_rel_pos_value.

#include <ATen/ops/repeat_interleave.h>

#include "ops/attention/pairs.h"
#include "ops/common/launch.h"
#include "ops/myop.h"

namespace myop::attention::values {
namespace {

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

using Step2 =
    Operator<"myop::attention_step2", Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&)>;
using Step2WithTable =
    Operator<"myop::attention_step2_with_rel_pos_value", Tensor(const Tensor&, const Tensor&, const Tensor&,
                                                                const Tensor&, const Tensor&, const Tensor&)>;
using Backward = Operator<"myop::_pair_values_backward",
                          Gradients(const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                    const OptionalTensor&, const OptionalTensor&, int64_t)>;

enum Position { kAttn, kV, kOffsets, kIndex1, kTable, kRelIdx, kArguments };

struct Values {
  Pairs pairs;
  PairSide terms;
  Tensor offsets;
};

// The table and rel_idx are both there, or both undefined.
Values checked(const char* op, const Tensor& attn, const Tensor& v, const Tensor& offsets,
               const Tensor& index_1, const Tensor& table, const Tensor& rel_idx) {
  const Check check{op};
  check.shape({"v", v}, {"Nk", "H", "D"});
  check.floating({"v", v});
  check.shape({"attn", attn}, {"M", {"H", v.sym_size(1)}});
  check.same_dtype({"attn", attn}, {"v", v});
  check.same_device({"attn", attn}, {"v", v});
  check_offsets_shape(check, {"offsets", offsets});
  check.same_device({"offsets", offsets}, {"v", v});
  check_pair_index(check, {"index_1", index_1}, attn.sym_size(0), {"v", v});
  if (op == Step2WithTable::kName || table.defined() || rel_idx.defined()) {
    check_pair_table(check, {"table", table}, {"v", v});
    check_rel_idx(check, {"rel_idx", rel_idx}, attn.sym_size(0), {"v", v});
  }
  if (v.is_meta()) return {};
  return {{op, check_range(op, {"rel_idx", rel_idx}, table.defined() ? table.size(0) : 0)},
          {v, check_range(op, {"index_1", index_1}, v.size(0)), table},
          check_offsets(op, {"offsets", offsets}, attn.size(0))};
}

template <class Op>
Tensor host(const Tensor& attn, const Tensor& v, const Tensor& offsets, const Tensor& index_1,
            const Tensor& table, const Tensor& rel_idx) {
  const Values values = checked(Op::kName, attn, v, offsets, index_1, table, rel_idx);
  Tensor out = new_output({offsets.sym_size(0) - 1, v.sym_size(1), v.sym_size(2)}, v.options());
  if (!out.is_meta()) values.pairs.sum_segments(out, attn, values.terms, values.offsets);
  return out;
}

Tensor step2_host(const Tensor& attn, const Tensor& v, const Tensor& offsets, const Tensor& index_1) {
  return host<Step2>(attn, v, offsets, index_1, {}, {});
}

Gradients backward_host(const Tensor& grad, const Tensor& attn, const Tensor& v, const Tensor& offsets,
                        const Tensor& index_1, const OptionalTensor& table, const OptionalTensor& rel_idx,
                        int64_t wanted) {
  const Check check{Backward::kName};
  const Values values =
      checked(check.op, attn, v, offsets, index_1, or_undefined(table), or_undefined(rel_idx));
  check.shape({"grad", grad}, {{"Nq", offsets.sym_size(0) - 1}, {"H", v.sym_size(1)}, {"D", v.sym_size(2)}});
  check.same_dtype({"grad", grad}, {"v", v});
  check.same_device({"grad", grad}, {"v", v});

  const Tensor grad_attn = new_gradient(attn, is_wanted(wanted, kAttn), v);
  const Tensor grad_v = new_gradient(v, is_wanted(wanted, kV), v);
  const Tensor grad_table = new_gradient(or_undefined(table), is_wanted(wanted, kTable), v);
  if (v.is_meta()) return {grad_attn, grad_v, grad_table};

  const PairSide queries{
      dense(grad), at::repeat_interleave(values.offsets.to(at::kLong).diff(), std::optional(attn.size(0)))};
  values.pairs.dot(grad_attn, {queries.rows, queries.index, values.terms.table}, {v, values.terms.index},
                   /*product=*/true);
  values.pairs.scatter(grad_v, attn, queries, values.terms.index);
  values.pairs.scatter(grad_table, attn, queries);
  return {grad_attn, grad_v, grad_table};
}

template <class Op>
struct ValuesGradient : SavesItsInputs<ValuesGradient<Op>, Op> {
  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    variable_list saved = context->get_saved_variables();
    saved.resize(kArguments);
    const int64_t wanted = wanted_gradients(context, saved);
    variable_list grads(kArguments);
    std::tie(grads[kAttn], grads[kV], grads[kTable]) =
        Backward::call(grad[0], saved[kAttn], saved[kV], saved[kOffsets], saved[kIndex1],
                       if_defined(saved[kTable]), if_defined(saved[kRelIdx]), wanted);
    return only_wanted(std::move(grads), wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Step2::define<step2_host, ValuesGradient<Step2>>(
      library, "(Tensor attn, Tensor v, Tensor offsets, Tensor index_1) -> Tensor");
  Step2WithTable::define<host<Step2WithTable>, ValuesGradient<Step2WithTable>>(
      library,
      "(Tensor attn, Tensor v, Tensor offsets, Tensor index_1, Tensor table, Tensor rel_idx) -> Tensor");
  Backward::define_without_gradient<backward_host>(
      library,
      "(Tensor grad, Tensor attn, Tensor v, Tensor offsets, Tensor index_1, Tensor? table, Tensor? rel_idx, "
      "int wanted) -> (Tensor, Tensor, Tensor)");
}

}  // namespace myop::attention::values

namespace myop {

Tensor attention_step2(const Tensor& attn, const Tensor& v, const Tensor& offsets, const Tensor& index_1) {
  return attention::values::Step2::call(attn, v, offsets, index_1);
}

Tensor attention_step2_with_rel_pos_value(const Tensor& attn, const Tensor& v, const Tensor& offsets,
                                          const Tensor& index_1, const Tensor& table, const Tensor& rel_idx) {
  return attention::values::Step2WithTable::call(attn, v, offsets, index_1, table, rel_idx);
}

}  // namespace myop
