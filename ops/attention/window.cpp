#include "ops/attention/window.h"

#include <ATen/Context.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cmath>

#include "kernels/attention/window.h"
#include "ops/attention/flash.h"
#include "ops/common/indices.h"
#include "ops/common/partials.h"
#include "ops/common/pointers.h"

namespace myop::attention {
namespace {

constexpr std::array<const char*, kWindowTensors> kNames{"q",    "k",       "v",       "offsets", "order",
                                                         "bins", "table_q", "table_k", "table_v", "radius"};
constexpr std::array kTables{kTableQ, kTableK, kTableV};
constexpr Check kCheck{kWindowAttention};

Argument argument(const WindowInputs& inputs, int index) {
  return {kNames[index], inputs.tensors[index]};
}

// Undefined if there is none.
Tensor first_table(const WindowInputs& inputs) {
  for (const int table : kTables) {
    if (inputs.tensors[table].defined()) return inputs.tensors[table];
  }
  return {};
}

void check_table(const WindowInputs& inputs, Argument table) {
  constexpr int64_t kMaxEntries = INT32_MAX / 3;
  const Tensor& q = inputs.tensors[kQ];
  kCheck.shape(table, {"L", 3, {"H", q.sym_size(1)}, {"D", q.sym_size(2)}});
  const c10::SymInt length = first_table(inputs).sym_size(0);
  kCheck.shape(table, {{"L", length}, 3, "H", "D"});
  TORCH_SYM_CHECK(length.sym_gt(0).sym_and(length.sym_le(kMaxEntries)), kCheck.op, ": ", table.name,
                  " must have from 1 to ", kMaxEntries, " entries, got ", length);
  if (table.tensor.scalar_type() != accumulator_type(q)) kCheck.same_dtype(table, argument(inputs, kQ));
  TORCH_CHECK(inputs.tensors[kBins].defined(), kCheck.op, ": ", table.name, " needs bins, got None");
}

void check_inputs(const WindowInputs& inputs) {
  const auto present = [&](int index) { return inputs.tensors[index].defined(); };
  const Argument q = argument(inputs, kQ);
  kCheck.shape(q, {"N", "H", "D"});
  kCheck.floating(q);
  kCheck.like(argument(inputs, kK), q);
  kCheck.like(argument(inputs, kV), q);
  check_offsets_shape(kCheck, argument(inputs, kOffsets));
  const Extent points{"N", q.tensor.sym_size(0)};
  if (present(kOrder)) {
    kCheck.shape(argument(inputs, kOrder), {points});
    kCheck.index(argument(inputs, kOrder));
  }
  if (present(kBins)) {
    kCheck.shape(argument(inputs, kBins), {points, 3});
    kCheck.index(argument(inputs, kBins));
  }
  for (const int table : kTables) {
    if (present(table)) check_table(inputs, argument(inputs, table));
  }
  if (present(kRadius)) {
    kCheck.shape(argument(inputs, kRadius), {points});
    kCheck.floating(argument(inputs, kRadius));
    TORCH_CHECK(inputs.radial_step > 0 && std::isfinite(inputs.radial_step), kCheck.op,
                ": radial_step must be positive when radius is given, got ", inputs.radial_step);
  }
  TORCH_CHECK(std::isfinite(inputs.scale.value_or(1)), kCheck.op, ": scale must be finite, got ",
              *inputs.scale);
  for (int index = kOffsets; index < kWindowTensors; ++index) {
    if (present(index)) kCheck.same_device(argument(inputs, index), q);
  }
}

void check_bins_on_cpu(const Tensor& bins) {
  if (!bins.defined() || bins.scalar_type() == at::kInt) return;
  const auto [minimum, maximum] = at::aminmax(bins);
  for (const int64_t bin : {minimum.item<int64_t>(), maximum.item<int64_t>()}) {
    TORCH_CHECK_INDEX(bin >= INT32_MIN && bin <= INT32_MAX, kCheck.op, ": bins must fit in int32, got ", bin);
  }
}

// The features themselves if a kernel can read them, as it can a view of a packed qkv; or else a copy.
Tensor readable(const Tensor& features) {
  const int64_t group = features.is_cuda() ? kernels::attention::kChannelGroup : 1;
  const int64_t padding = (group - features.size(2) % group) % group;
  if (padding > 0) return at::constant_pad_nd(features, {0, padding}).contiguous();
  const bool aligned =
      reinterpret_cast<uintptr_t>(features.const_data_ptr()) % (group * features.itemsize()) == 0 &&
      features.stride(0) % group == 0 && features.stride(1) % group == 0;
  return aligned && features.stride(2) == 1 ? features : features.clone(at::MemoryFormat::Contiguous);
}

kernels::attention::HeadRows head_rows(Pointers& pointers, const Tensor& features) {
  const Tensor rows = readable(features);
  return {.data = pointers.hold(rows), .point_stride = rows.stride(0), .head_stride = rows.stride(1)};
}

kernels::attention::WindowAttentionArgs attention_args(Pointers& pointers, const WindowInputs& inputs,
                                                       const Tensor& out, const Tensor& lse,
                                                       int64_t done_window) {
  const auto& tensors = inputs.tensors;
  const Tensor table = first_table(inputs);
  const Tensor bins = table.defined() ? tensors[kBins] : Tensor();
  const Tensor radius = table.defined() ? tensors[kRadius] : Tensor();
  // On CUDA the first kernel checks these as it reads them.
  if (out.is_cpu()) {
    check_offsets(kCheck.op, argument(inputs, kOffsets), out.size(0));
    check_range(kCheck.op, argument(inputs, kOrder), out.size(0));
    check_bins_on_cpu(bins);
  }
  const bool wide_radius = radius.defined() && working_type(radius, out) == at::kDouble;
  return {.dtype = kernel_dtype(out),
          .points = out.size(0),
          .heads = out.size(1),
          .channels = out.size(2),
          .windows = tensors[kOffsets].size(0) - 1,
          .table_length = table.defined() ? static_cast<int32_t>(table.size(0)) : 0,
          .q = head_rows(pointers, tensors[kQ]),
          .k = head_rows(pointers, tensors[kK]),
          .v = head_rows(pointers, tensors[kV]),
          .offsets = pointers.indices(tensors[kOffsets]),
          .order = pointers.indices(tensors[kOrder]),
          .bins = pointers.indices(bins),
          .table_q = pointers.dense(tensors[kTableQ], accumulator_type(out)),
          .table_k = pointers.dense(tensors[kTableK], accumulator_type(out)),
          .table_v = pointers.dense(tensors[kTableV], accumulator_type(out)),
          .radius = pointers.dense(radius, wide_radius ? at::kDouble : at::kFloat),
          .wide_radius = wide_radius,
          .radial_step = radius.defined() ? inputs.radial_step : 1,
          .scale = inputs.scale.value_or(1 / std::sqrt(out.size(2))),
          // Forward, both are dense already, and are written.
          .out = const_cast<void*>(pointers.dense(out)),
          .lse = const_cast<void*>(pointers.dense(lse)),
          .done_window = static_cast<int32_t>(done_window)};
}

// On the CPU a partial is also a task. On CUDA a few spread the atomics, and in deterministic mode there is
// one for each block.
int64_t table_partials(const kernels::attention::WindowAttentionArgs& args, at::Device device,
                       bool deterministic) {
  constexpr int64_t kPointsPerPartial = 256;
  const int64_t maximum = device.is_cpu() ? 64 / args.heads : deterministic ? 512 : 32;
  return affordable_partials(std::min(args.points / kPointsPerPartial, maximum),
                             3 * args.heads * args.channels * args.table_length);
}

// For each table whose gradient is wanted. They are cleared together, since each launch shows in a layer.
std::array<Tensor, kWindowTensors> new_table_partials(int64_t count,
                                                      const std::array<Tensor, kWindowTensors>& grads) {
  const auto is_needed = [&](int table) { return grads[table].numel() > 0; };
  const int64_t tables = std::count_if(kTables.begin(), kTables.end(), is_needed);
  std::array<Tensor, kWindowTensors> partials;
  Tensor all;
  int64_t taken = 0;
  for (const int table : kTables) {
    if (!is_needed(table)) continue;
    if (taken == 0) all = new_partials(tables * count, grads[table]);
    partials[table] = all.narrow(0, count * taken++, count);
  }
  return partials;
}

}  // namespace

std::tuple<Tensor, Tensor> attend(const WindowInputs& inputs) {
  check_inputs(inputs);
  const Tensor& q = inputs.tensors[kQ];
  const int64_t window = flash_window(inputs);
  const auto [out, lse] =
      window > 0
          ? flash_attend(inputs, window)
          : std::tuple(new_output(q.sym_sizes(), q.options()),
                       new_output({q.sym_size(1), q.sym_size(0)}, q.options().dtype(accumulator_type(q))));
  if (!has_elements(out)) {
    if (!out.is_meta()) check_offsets(kCheck.op, argument(inputs, kOffsets), out.size(0));
    return {out, lse};
  }
  Pointers pointers;
  const auto args = attention_args(pointers, inputs, out, lse, window);
  launch(kCheck.op, q.device(), [&](auto backend) { kernels::attention::window_attention(backend, args); });
  return {out, lse};
}

WindowGradients attend_backward(const Tensor& grad, const Tensor& out, const Tensor& lse,
                                const WindowInputs& inputs, int64_t wanted) {
  check_inputs(inputs);
  const Tensor& q = inputs.tensors[kQ];
  kCheck.like({"grad", grad}, {"q", q});
  kCheck.like({"out", out}, {"q", q});
  kCheck.shape({"lse", lse}, {{"H", q.sym_size(1)}, {"N", q.sym_size(0)}});
  kCheck.same_device({"lse", lse}, {"q", q});
  TORCH_CHECK(lse.scalar_type() == accumulator_type(q), kCheck.op, ": lse must be of q's accumulator type");

  std::array<Tensor, kWindowTensors> grads;
  // FlashAttention sums with atomics, even in deterministic mode if that is set only to warn.
  const bool deterministic = at::globalContext().deterministicAlgorithms();
  const int64_t window = deterministic ? 0 : flash_window(inputs);
  const auto flashed = window > 0 ? flash_backward(grad, out, lse, inputs, window) : std::array<Tensor, 3>{};
  for (const int index : {kQ, kK, kV, kTableQ, kTableK, kTableV}) {
    const bool needed = is_wanted(wanted, index);
    grads[index] =
        needed && window > 0 && index <= kV ? flashed[index] : new_gradient(inputs.tensors[index], needed, q);
  }
  if (has_elements(q)) {
    Pointers pointers;
    const auto forward = attention_args(pointers, inputs, out, lse, window);
    kernels::attention::WindowAttentionGradArgs args{
        .forward = forward,
        .grad_out = head_rows(pointers, grad),
        .grad_q = data_or_null(grads[kQ]),
        .grad_k = data_or_null(grads[kK]),
        .grad_v = data_or_null(grads[kV]),
        .partials = table_partials(forward, q.device(), deterministic),
        .deterministic = deterministic};
    const auto partials = new_table_partials(args.partials, grads);
    args.grad_table_q = data_or_null(partials[kTableQ]);
    args.grad_table_k = data_or_null(partials[kTableK]);
    args.grad_table_v = data_or_null(partials[kTableV]);
    launch(kCheck.op, q.device(),
           [&](auto backend) { kernels::attention::window_attention_backward(backend, args); });
    for (const int table : kTables) {
      if (partials[table].defined()) sum_partials(partials[table], grads[table]);
    }
  } else if (!q.is_meta()) {
    for (const int table : kTables) grads[table].zero_();
  }
  return {grads[kQ], grads[kK], grads[kV], grads[kTableQ], grads[kTableK], grads[kTableV]};
}

}  // namespace myop::attention
