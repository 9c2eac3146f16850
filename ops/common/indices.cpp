#include "ops/common/indices.h"

#include <ATen/ops/aminmax.h>

#include <atomic>

#include "kernels/common/parallel.h"
#include "ops/common/launch.h"

namespace myop {
namespace {

// A value outside makes one of two differences negative. Unlike a comparison of int64s, that vectorises with
// SSE2.
template <class Index>
bool lie_within(const at::Tensor& tensor, int64_t least, int64_t limit) {
  const auto* values = tensor.const_data_ptr<Index>();
  std::atomic<uint64_t> all_signs = 0;
  kernels::parallel_for(tensor.numel(), 1, [&](int64_t begin, int64_t end) {
    uint64_t signs = 0;
    for (int64_t i = begin; i < end; ++i) {
      const auto value = static_cast<uint64_t>(int64_t{values[i]});
      signs |= (value - least) | (limit - 1 - value);
    }
    all_signs |= signs;
  });
  return all_signs >> 63 == 0;
}

}  // namespace

IndexArray::IndexArray(const char* op, Argument argument)
    : op_(op),
      name_(argument.name),
      tensor_(argument.tensor.defined() ? argument.tensor.contiguous() : at::Tensor()) {}

kernels::Indices IndexArray::view() const {
  return {.data = data_or_null(tensor_), .wide = tensor_.defined() && tensor_.scalar_type() == at::kLong};
}

const IndexArray& IndexArray::check_range(int64_t limit, int64_t least) const {
  if (!view()) return *this;
  const auto message = [&] { return c10::str(op_, ": ", name_, " must lie in [", least, ", ", limit, ")"); };
  if (tensor_.is_cuda()) {
    check_on_cuda(message(), least, limit, /*offsets=*/false);
    return *this;
  }
  if ((view().wide ? lie_within<int64_t> : lie_within<int32_t>)(tensor_, least, limit)) return *this;
  const auto [lowest, highest] = at::aminmax(tensor_);
  for (const int64_t value : {lowest.item<int64_t>(), highest.item<int64_t>()}) {
    TORCH_CHECK_INDEX(value >= least && value < limit, message(), ", got ", value);
  }
  return *this;
}

const IndexArray& IndexArray::check_offsets(int64_t total) const {
  const auto message = [&] {
    return c10::str(op_, ": ", name_, " must rise from 0 to ", total, " and never fall");
  };
  if (tensor_.is_cuda()) {
    check_on_cuda(message(), 0, total, /*offsets=*/true);
    return *this;
  }
  const kernels::Indices offsets = view();
  for (int64_t i = 0, count = tensor_.numel(); i < count; ++i) {
    TORCH_CHECK_INDEX(kernels::offset_is_valid(offsets, i, count, total), message(), ", got ", offsets[i],
                      " at position ", i);
  }
  return *this;
}

void IndexArray::check_on_cuda(const std::string& message, int64_t least, int64_t limit, bool offsets) const {
  const kernels::IndexCheckArgs args{.message = message.c_str(),
                                     .values = view(),
                                     .count = tensor_.numel(),
                                     .least = least,
                                     .limit = limit,
                                     .offsets = offsets};
  launch_cuda(op_, tensor_.device(), [&](auto cuda) { kernels::check_indices(cuda, args); });
}

void check_offsets_shape(const Check& check, Argument offsets) {
  check.shape(offsets, {"segments + 1"});
  check.index(offsets);
  TORCH_SYM_CHECK(offsets.tensor.sym_size(0).sym_gt(0), check.op, ": ", offsets.name,
                  " must start with 0, got an empty tensor");
}

}  // namespace myop
