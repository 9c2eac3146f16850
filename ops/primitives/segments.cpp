#include "ops/primitives/segments.h"

#include <ATen/Context.h>

#include "ops/common/pointers.h"

namespace myop::primitives {
namespace {

kernels::primitives::Segments kernel_segments(Pointers& pointers, const Segments& segments,
                                              const Tensor& values) {
  const bool is_table = !segments.offsets.defined();
  return {.op = segments.kind,
          .dtype = kernel_dtype(values),
          .rows = values.size(0),
          .channels = values.size(1),
          .count = is_table ? segments.order.size(0) : segments.offsets.size(0) - 1,
          .positions = segments.order.defined() ? segments.order.numel() : values.size(0),
          .offsets = pointers.indices(segments.offsets),
          .order = pointers.indices(segments.order),
          .size = is_table ? segments.order.size(1) : segments.size};
}

}  // namespace

SegmentOp reduction_named(const char* op, std::string_view reduce) {
  if (reduce == "sum") return SegmentOp::kSum;
  if (reduce == "mean") return SegmentOp::kMean;
  if (reduce == "max") return SegmentOp::kMax;
  TORCH_CHECK(reduce == "min", op, R"(: reduce must be "sum", "mean", "max" or "min", got ")", reduce, '"');
  return SegmentOp::kMin;
}

void apply_segments(const Segments& segments, const Tensor& values, const Tensor& out, const Tensor& marks) {
  Pointers pointers;
  const auto args = kernel_segments(pointers, segments, values);
  const void* from = pointers.dense(values);
  launch(segments.op, values.device(), [&](auto backend) {
    if (args.op == SegmentOp::kPad)
      return kernels::primitives::segment_pad(backend, args, from, out.mutable_data_ptr());
    kernels::primitives::segment_reduce(backend, args, from, out.mutable_data_ptr(),
                                        marks.defined() ? marks.mutable_data_ptr<int32_t>() : nullptr);
  });
}

Tensor segments_gradient(const Segments& segments, const Tensor& values, const Tensor& grad,
                         const Tensor& marks) {
  Pointers pointers;
  const auto args = kernel_segments(pointers, segments, values);
  const bool sums = segments.order.defined();
  Tensor out = new_output(values.sym_sizes(),
                          values.options().dtype(sums ? accumulator_type(values) : values.scalar_type()));
  if (args.positions == 0 || !has_elements(grad)) return out.zero_().to(values.scalar_type());
  const bool deterministic = at::globalContext().deterministicAlgorithms();
  launch(segments.op, values.device(), [&](auto backend) {
    if (marks.defined()) {
      kernels::primitives::segment_gradient(backend, args, pointers.dense(grad),
                                            static_cast<const int32_t*>(pointers.dense(marks)),
                                            out.mutable_data_ptr(), deterministic);
    } else {
      kernels::primitives::segment_backward(backend, args,
                                            args.needs_marks() ? pointers.dense(values) : nullptr,
                                            pointers.dense(grad), out.mutable_data_ptr(), deterministic);
    }
  });
  return out.to(values.scalar_type());
}

}  // namespace myop::primitives
