// box_iou_bev and box_iou3d.
#include "kernels/boxes/overlap.h"
#include "ops/common/check.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::boxes::iou {
namespace {

using IouBev = Operator<"myop::box_iou_bev", Tensor(const Tensor&, const Tensor&, bool)>;
using Iou3d = Operator<"myop::box_iou3d", Tensor(const Tensor&, const Tensor&, bool)>;
using Backward =
    Operator<"myop::_box_iou_backward",
             std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&, bool, bool, int64_t)>;

enum Input { kA, kB };

template <class Op>
constexpr bool kIsBev = std::is_same_v<Op, IouBev>;

void check_pairs(const Check& check, const Tensor& a, const Tensor& b, bool aligned) {
  check.shape({"a", a}, {"N", 7});
  check.floating({"a", a});
  check.shape({"b", b}, {aligned ? Extent("N", a.sym_size(0)) : Extent("M"), 7});
  check.floating({"b", b});
  check.same_device({"b", b}, {"a", a});
}

template <class Op>
Tensor host(const Tensor& a, const Tensor& b, bool aligned) {
  check_pairs({Op::kName}, a, b, aligned);
  const auto working = a.options().dtype(working_type(a, b));
  Tensor out =
      aligned ? new_output({a.sym_size(0)}, working) : new_output({a.sym_size(0), b.sym_size(0)}, working);
  if (!has_elements(out)) return out;
  dispatch_real(out.scalar_type(), [&]<class Real>() {
    Pointers pointers;
    const kernels::boxes::BoxPairs<Real> pairs{
        a.size(0), b.size(0), pointers.as<Real>(a), pointers.as<Real>(b), aligned, kIsBev<Op>};
    launch(Op::kName, a.device(),
           [&](auto backend) { kernels::boxes::box_iou(backend, pairs, data_as<Real>(out)); });
  });
  return out;
}

std::tuple<Tensor, Tensor> backward_host(const Tensor& grad, const Tensor& a, const Tensor& b, bool aligned,
                                         bool bev, int64_t wanted) {
  const Check check{Backward::kName};
  check_pairs(check, a, b, aligned);
  if (aligned) {
    check.shape({"grad", grad}, {{"N", a.sym_size(0)}});
  } else {
    check.shape({"grad", grad}, {{"N", a.sym_size(0)}, {"M", b.sym_size(0)}});
  }
  check.floating({"grad", grad});
  check.same_device({"grad", grad}, {"a", a});

  std::tuple<Tensor, Tensor> results;
  dispatch_real(working_type(a, b), [&]<class Real>() {
    Pointers pointers;
    const Real* grads = has_elements(grad) ? pointers.as<Real>(grad) : nullptr;
    const auto gradient = [&](Input input, const Tensor& own, const Tensor& other) {
      if (own.is_meta() || !is_wanted(wanted, input)) return new_gradient(own, is_wanted(wanted, input), own);
      const Tensor out = new_output(own.sym_sizes(), own.options().dtype(working_type(a, b)));
      if (grads == nullptr) return out.zero_().to(own.scalar_type());
      const kernels::boxes::BoxPairs<Real> pairs{
          own.size(0), other.size(0), pointers.as<Real>(own), pointers.as<Real>(other), aligned, bev};
      launch(check.op, own.device(), [&](auto backend) {
        kernels::boxes::box_iou_backward(backend, pairs, grads, /*transposed=*/input == kB,
                                         data_as<Real>(out));
      });
      return out.to(own.scalar_type());
    };
    results = {gradient(kA, a, b), gradient(kB, b, a)};
  });
  return results;
}

template <class Op>
struct IouGradient : Gradient<IouGradient<Op>> {
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b, bool aligned) {
    context->save_for_backward({a, b});
    context->saved_data["aligned"] = aligned;
    return Op::call_below_autograd(a, b, aligned);
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const int64_t wanted = wanted_gradients(context, saved);
    auto [to_a, to_b] = Backward::call(grads[0], saved[kA], saved[kB],
                                       context->saved_data["aligned"].toBool(), kIsBev<Op>, wanted);
    return only_wanted({to_a, to_b, Tensor()}, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  const char* schema = "(Tensor a, Tensor b, bool aligned=False) -> Tensor";
  IouBev::define<host<IouBev>, IouGradient<IouBev>>(library, schema);
  Iou3d::define<host<Iou3d>, IouGradient<Iou3d>>(library, schema);
  Backward::define_without_gradient<backward_host>(
      library, "(Tensor grad, Tensor a, Tensor b, bool aligned, bool bev, int wanted) -> (Tensor, Tensor)");
}

}  // namespace myop::boxes::iou

namespace myop {

Tensor box_iou_bev(const Tensor& a, const Tensor& b, bool aligned) {
  return boxes::iou::IouBev::call(a, b, aligned);
}

Tensor box_iou3d(const Tensor& a, const Tensor& b, bool aligned) {
  return boxes::iou::Iou3d::call(a, b, aligned);
}

}  // namespace myop
