#include "ops/primitives/segments.h"

#include "ops/common/indices.h"
#include "ops/common/pointers.h"
#include "ops/myop.h"

namespace myop::voxels::segments {
namespace {

using primitives::SegmentOp;

using Reduce = Operator<"myop::segment_reduce",
                        Tensor(const Tensor&, const Tensor&, std::string_view, const OptionalTensor&)>;
// A maximum or minimum, and where in its segment each lies.
using Select =
    Operator<"myop::_segment_select", std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&,
                                                                 std::string_view, const OptionalTensor&)>;
using ReduceBackward = Operator<"myop::_segment_reduce_backward",
                                Tensor(const Tensor&, const Tensor&, const Tensor&, std::string_view,
                                       const OptionalTensor&, const OptionalTensor&)>;
using Pad =
    Operator<"myop::segment_pad", Tensor(const Tensor&, const Tensor&, int64_t, const OptionalTensor&)>;
using PadBackward =
    Operator<"myop::_segment_pad_backward",
             Tensor(const Tensor&, const Tensor&, const Tensor&, int64_t, const OptionalTensor&)>;

// One call of either operator.
class Call {
 public:
  Call(const Tensor& values, const primitives::Segments& segments) : values_(values), segments_(segments) {
    const Check check{segments.op};
    check.shape({"values", values}, {"N", "C"});
    check.floating({"values", values});
    check.countable({"values", values}, 0, "rows");
    check_offsets_shape(check, {"offsets", segments.offsets});
    check.same_device({"offsets", segments.offsets}, {"values", values});
    if (segments.order.defined()) {
      check.shape({"order", segments.order}, {"P"});
      check.index({"order", segments.order});
      check.countable({"order", segments.order}, 0, "entries");
      check.same_device({"order", segments.order}, {"values", values});
    }
    TORCH_CHECK(segments.size >= 0, check.op, ": size must not be negative, got ", segments.size);
    sizes_ = {segments.offsets.sym_size(0) - 1, values.sym_size(1)};
    if (segments.kind == SegmentOp::kPad) sizes_.insert(sizes_.begin() + 1, segments.size);
  }

  Tensor new_marks() const { return new_output(sizes_, values_.options().dtype(at::kInt)); }

  Tensor forward(const Tensor& marks = {}) {
    Tensor out = new_output(sizes_, values_.options());
    if (!out.is_meta()) check_values();
    if (has_elements(out)) primitives::apply_segments(segments_, values_, out, marks);
    return out;
  }

  Tensor backward(const Tensor& grad, const Tensor& marks = {}) {
    const Check check{segments_.op};
    if (segments_.kind == SegmentOp::kPad) {
      check.shape({"grad", grad}, {{"S", sizes_[0]}, {"size", sizes_[1]}, {"C", sizes_[2]}});
    } else {
      check.shape({"grad", grad}, {{"S", sizes_[0]}, {"C", sizes_[1]}});
    }
    check.same_dtype({"grad", grad}, {"values", values_});
    check.same_device({"grad", grad}, {"values", values_});
    if (marks.defined()) {
      check.shape({"marks", marks}, {{"S", sizes_[0]}, {"C", sizes_[1]}});
      TORCH_CHECK(marks.scalar_type() == at::kInt, check.op, ": marks must be int32");
      check.same_device({"marks", marks}, {"values", values_});
    }
    if (!has_elements(values_)) return new_output(values_.sym_sizes(), values_.options());
    check_values();
    return primitives::segments_gradient(segments_, values_, grad, marks);
  }

 private:
  void check_values() {
    std::tie(segments_.offsets, segments_.order) = check_offsets_and_order(
        segments_.op, {"offsets", segments_.offsets}, {"order", segments_.order}, values_.size(0));
  }

  const Tensor& values_;
  primitives::Segments segments_;
  c10::SmallVector<c10::SymInt, 3> sizes_;
};

Call reduce_call(const Tensor& values, const Tensor& offsets, std::string_view reduce,
                 const OptionalTensor& order) {
  return {values,
          {Reduce::kName, primitives::reduction_named(Reduce::kName, reduce), offsets, or_undefined(order)}};
}

Tensor reduce_host(const Tensor& values, const Tensor& offsets, std::string_view reduce,
                   const OptionalTensor& order) {
  return reduce_call(values, offsets, reduce, order).forward();
}

std::tuple<Tensor, Tensor> select_host(const Tensor& values, const Tensor& offsets, std::string_view reduce,
                                       const OptionalTensor& order) {
  Call call = reduce_call(values, offsets, reduce, order);
  const Tensor marks = call.new_marks();
  return {call.forward(marks), marks};
}

Tensor reduce_backward_host(const Tensor& grad, const Tensor& values, const Tensor& offsets,
                            std::string_view reduce, const OptionalTensor& order,
                            const OptionalTensor& marks) {
  return reduce_call(values, offsets, reduce, order).backward(grad, or_undefined(marks));
}

Tensor pad_host(const Tensor& values, const Tensor& offsets, int64_t size, const OptionalTensor& order) {
  return Call(values, {Pad::kName, SegmentOp::kPad, offsets, or_undefined(order), size}).forward();
}

Tensor pad_backward_host(const Tensor& grad, const Tensor& values, const Tensor& offsets, int64_t size,
                         const OptionalTensor& order) {
  return Call(values, {Pad::kName, SegmentOp::kPad, offsets, or_undefined(order), size}).backward(grad);
}

struct ReduceGradient : Gradient<ReduceGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& offsets,
                        std::string_view reduce, const OptionalTensor& order) {
    const auto [out, marks] =
        reduce == "max" || reduce == "min"
            ? Select::call_below_autograd(values, offsets, reduce, order)
            : std::tuple(Reduce::call_below_autograd(values, offsets, reduce, order), Tensor());
    context->save_for_backward({shape_of(values), offsets, or_undefined(order), marks});
    context->saved_data["reduce"] = std::string(reduce);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    const variable_list saved = context->get_saved_variables();
    const std::string& reduce = context->saved_data["reduce"].toStringRef();
    return {
        ReduceBackward::call(grad[0], saved[0], saved[1], reduce, if_defined(saved[2]), if_defined(saved[3])),
        {},
        {},
        {}};
  }
};

struct PadGradient : Gradient<PadGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& offsets, int64_t size,
                        const OptionalTensor& order) {
    Tensor out = Pad::call_below_autograd(values, offsets, size, order);
    context->save_for_backward({shape_of(values), offsets, or_undefined(order)});
    context->saved_data["size"] = size;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad) {
    const variable_list saved = context->get_saved_variables();
    return {PadBackward::call(grad[0], saved[0], saved[1], context->saved_data["size"].toInt(),
                              if_defined(saved[2])),
            {},
            {},
            {}};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(myop, library) {
  Reduce::define<reduce_host, ReduceGradient>(
      library, "(Tensor values, Tensor offsets, str reduce, Tensor? order=None) -> Tensor");
  Select::define_without_gradient<select_host>(
      library, "(Tensor values, Tensor offsets, str reduce, Tensor? order) -> (Tensor, Tensor)");
  ReduceBackward::define_without_gradient<reduce_backward_host>(
      library,
      "(Tensor grad, Tensor values, Tensor offsets, str reduce, Tensor? order, Tensor? marks) -> Tensor");
  Pad::define<pad_host, PadGradient>(
      library, "(Tensor values, Tensor offsets, int size, Tensor? order=None) -> Tensor");
  PadBackward::define_without_gradient<pad_backward_host>(
      library, "(Tensor grad, Tensor values, Tensor offsets, int size, Tensor? order) -> Tensor");
}

}  // namespace myop::voxels::segments

namespace myop {

Tensor segment_reduce(const Tensor& values, const Tensor& offsets, std::string_view reduce,
                      const OptionalTensor& order) {
  return voxels::segments::Reduce::call(values, offsets, reduce, order);
}

Tensor segment_pad(const Tensor& values, const Tensor& offsets, int64_t size, const OptionalTensor& order) {
  return voxels::segments::Pad::call(values, offsets, size, order);
}

}  // namespace myop
