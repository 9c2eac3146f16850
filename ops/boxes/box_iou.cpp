// box_iou_bev and box_iou3d.
#include "kernels/boxes/overlap.h"
#include "ops/common/check.h"
#include "ops/common/reals.h"
#include "ops/common/workspace.h"
#include "ops/myop.h"

namespace myop {
namespace {

using IouBev = Operator<"myop::box_iou_bev", Tensor(In, In, bool)>;
using Iou3d = Operator<"myop::box_iou3d", Tensor(In, In, bool)>;
using Backward = Operator<"myop::_box_iou_backward", Two(In, In, In, bool, bool, int64_t)>;

enum Input { kA, kB };

template <class Op>
constexpr bool kFlat = std::is_same_v<Op, IouBev>;

void check_pairs(const Check& check, In a, In b, bool aligned) {
  check.shape({"a", a}, {"N", 7});
  check.floating({"a", a});
  check.shape({"b", b}, {aligned ? Extent("N", a.sym_size(0)) : Extent("M"), 7});
  check.floating({"b", b});
  check.same_device({"b", b}, {"a", a});
}

template <class Op>
Tensor host(In a, In b, bool aligned) {
  check_pairs({Op::kName}, a, b, aligned);
  const auto working = a.options().dtype(working_type(a, b));
  Tensor out =
      aligned ? new_output({a.sym_size(0)}, working) : new_output({a.sym_size(0), b.sym_size(0)}, working);
  if (!has_elements(out)) return out;
  with_reals(out.scalar_type(), [&]<class Real>(Reals<Real>& reals) {
    const kernels::BoxPairs<Real> pairs{a.size(0),     b.size(0), reals.read(a),
                                        reals.read(b), aligned,   kFlat<Op>};
    TensorWorkspace workspace(a.device());
    launch(Op::kName, a.device(),
           [&](auto backend) { kernels::box_iou(backend, pairs, reals.write(out), workspace); });
  });
  return out;
}

Two backward_host(In grad, In a, In b, bool aligned, bool flat, int64_t wanted) {
  const Check check{Backward::kName};
  check_pairs(check, a, b, aligned);
  if (aligned) {
    check.shape({"grad", grad}, {{"N", a.sym_size(0)}});
  } else {
    check.shape({"grad", grad}, {{"N", a.sym_size(0)}, {"M", b.sym_size(0)}});
  }
  check.floating({"grad", grad});
  check.same_device({"grad", grad}, {"a", a});

  Two results;
  with_reals(working_type(a, b), [&]<class Real>(Reals<Real>& reals) {
    const Real* grads = has_elements(grad) ? reals.read(grad) : nullptr;
    const auto gradient = [&](Input input, In own, In other) {
      if (own.is_meta() || !is_wanted(wanted, input)) return new_gradient(own, is_wanted(wanted, input), own);
      const Tensor out = new_output(own.sym_sizes(), own.options().dtype(working_type(a, b)));
      if (grads == nullptr) return out.zero_().to(own.scalar_type());
      const kernels::BoxPairs<Real> pairs{own.size(0),       other.size(0), reals.read(own),
                                          reals.read(other), aligned,       flat};
      TensorWorkspace workspace(own.device());
      launch(check.op, own.device(), [&](auto backend) {
        kernels::box_iou_backward(backend, pairs, grads, /*transposed=*/input == kB, reals.write(out),
                                  workspace);
      });
      return out.to(own.scalar_type());
    };
    results = {gradient(kA, a, b), gradient(kB, b, a)};
  });
  return results;
}

template <class Op>
struct IouGradient : Gradient<IouGradient<Op>> {
  static Tensor forward(AutogradContext* context, In a, In b, bool aligned) {
    context->save_for_backward({a, b});
    context->saved_data["aligned"] = aligned;
    return Op::call_below_autograd(a, b, aligned);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, saved);
    auto [to_a, to_b] = Backward::call(grads[0], saved[kA], saved[kB],
                                       context->saved_data["aligned"].toBool(), kFlat<Op>, wanted);
    return only_wanted({to_a, to_b, Tensor()}, wanted);
  }
};

}  // namespace

Tensor box_iou_bev(In a, In b, bool aligned) {
  return IouBev::call(a, b, aligned);
}

Tensor box_iou3d(In a, In b, bool aligned) {
  return Iou3d::call(a, b, aligned);
}

TORCH_LIBRARY_FRAGMENT(myop, library) {
  const char* schema = "(Tensor a, Tensor b, bool aligned=False) -> Tensor";
  IouBev::define<host<IouBev>, IouGradient<IouBev>>(library, schema);
  Iou3d::define<host<Iou3d>, IouGradient<Iou3d>>(library, schema);
  Backward::define_without_gradient<backward_host>(
      library, "(Tensor grad, Tensor a, Tensor b, bool aligned, bool flat, int wanted) -> (Tensor, Tensor)");
}

}  // namespace myop
