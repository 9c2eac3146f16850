// Only matmuls with an `out` are called, since autocast leaves those alone.
#include "ops/conv/rows.h"

#include <ATen/ops/bmm.h>

#include "kernels/conv/channels_last.h"
#include "kernels/gemm/dense.h"
#include "ops/common/partials.h"
#include "ops/common/precision.h"

namespace myop::conv {
namespace {

using kernels::gemm::DenseProblem;

constexpr int64_t kVectorBytes = 16;

// ATen's transposing copy is several times slower.
bool has_transposing_kernels(const Tensor& images) {
  return images.is_cuda() && images.scalar_type() != at::kDouble && images.stride(1) != 1 &&
         images.size(1) * images.element_size() % kVectorBytes == 0 &&
         images.size(1) <= kernels::gemm::kMaxChannels;
}

[[maybe_unused]] kernels::conv::Patch patch_of(const Tensor& images) {
  return {kernel_dtype(images), 1, images.size(1), image_of(images), all_pixels(images)};
}

DenseProblem problem_of(const Tensor& source, const Tensor& target) {
  return {kernel_dtype(source),
          {source.size(1), source.size(2), target.size(2)},
          source.size(0),
          source.const_data_ptr(),
          data_or_null(target)};
}

// Or else cuBLAS, which is faster in 16 bits, but would ignore the setting for convolutions and leave TF32
// off.
bool takes_own_gemm(const char* op, const Tensor& source, const Tensor& target) {
  if (source.is_cpu()) return true;
  return source.scalar_type() == at::kFloat && convolutions_allow_tf32() &&
         source.size(2) * source.element_size() % (2 * kVectorBytes) == 0 &&
         source.size(1) * std::max(source.size(2), target.size(2)) <= kernels::gemm::kMaxChannels &&
         tensor_cores(op, source.device()) != kernels::gemm::TensorCores::kNone;
}

}  // namespace

bool lies_in_rows(const Tensor& images) {
  return images.is_contiguous(at::MemoryFormat::ChannelsLast) &&
         reinterpret_cast<uintptr_t>(images.const_data_ptr()) % kVectorBytes == 0;
}

Tensor rows_for(const Tensor& images, at::ScalarType type) {
  if (lies_in_rows(images) && type == images.scalar_type()) return images.permute({0, 2, 3, 1});
  return new_output({images.size(0), images.size(2), images.size(3), images.size(1)},
                    images.options().dtype(type));
}

Tensor to_rows(const char* op, const Tensor& images) {
  Tensor rows = rows_for(images, images.scalar_type());
  if (lies_in_rows(images)) return rows;
  if (!has_transposing_kernels(images)) return rows.copy_(images.permute({0, 2, 3, 1}));
  const auto vectors = static_cast<int>(images.size(1) * images.element_size() / kVectorBytes);
  launch_cuda(op, images.device(),
              [&](auto cuda) { to_channels_last(cuda, patch_of(images), vectors, rows.mutable_data_ptr()); });
  return rows;
}

void from_rows(const char* op, const Tensor& rows, const Tensor& images) {
  if (rows.is_alias_of(images)) return;
  if (!has_transposing_kernels(images)) {
    images.copy_(rows.permute({0, 3, 1, 2}));
    return;
  }
  launch_cuda(op, images.device(), [&](auto cuda) {
    from_channels_last(cuda, patch_of(images), kernel_dtype(rows), rows.const_data_ptr());
  });
}

void multiply_rows(const char* op, const Tensor& source, const Tensor& weights, const Tensor& bias,
                   const Tensor& target) {
  if (takes_own_gemm(op, source, target)) {
    const kernels::gemm::Weights filter{
        data_or_null(weights), weights.stride(0), weights.stride(1), weights.stride(2), 0, 0, 1};
    return launch(op, source.device(), [&](auto backend) {
      kernels::gemm::dense_gemm(backend, problem_of(source, target), filter, data_or_null(bias));
    });
  }
  const ConvolutionPrecisionGuard precision;
  Tensor by_group = target.transpose(0, 1);
  at::bmm_out(by_group, source.transpose(0, 1), weights.mT());
  if (bias.defined()) target.add_(bias.view({target.size(1), -1}));
}

int64_t WeightGradient::scratch_per_row(const Tensor& source, int64_t groups, int64_t outputs) {
  // The GEMM for TF32 packs each group's gradient into tiles.
  constexpr int64_t kTile = 128;
  const bool packs = source.is_cuda() && source.scalar_type() == at::kFloat;
  return packs ? groups * kernels::ceil_div(outputs, kTile) * kTile * source.element_size() : 0;
}

void WeightGradient::add(const char* op, const Tensor& source, const Tensor& grad) {
  const at::ScalarType wide = accumulator_type(grad);
  const auto new_sums = [&](int64_t splits) {
    return new_output({splits, source.size(1), grad.size(2), source.size(2)}, grad.options().dtype(wide));
  };
  if (takes_own_gemm(op, source, grad)) {
    const DenseProblem problem = problem_of(source, grad);
    if (!partials_.defined()) {
      // It never depends on the number of threads.
      int64_t splits =
          affordable_partials(std::min<int64_t>(problem.rows / 512, 16), source[0].numel() * grad.size(2));
      if (source.is_cuda())
        launch_cuda(op, source.device(), [&](auto cuda) { splits = dense_wgrad_splits(cuda, problem); });
      partials_ = new_sums(splits).zero_();
    }
    return launch(op, source.device(), [&](auto backend) {
      kernels::gemm::add_dense_wgrad(backend, problem, partials_.mutable_data_ptr(), partials_.size(0));
    });
  }
  const ConvolutionPrecisionGuard precision;
  const Tensor sums = new_sums(1);
  Tensor by_group = sums[0];
  if (wide == grad.scalar_type() || needs_wide_factors(op, grad)) {
    at::bmm_out(by_group, grad.to(wide).permute({1, 2, 0}), source.to(wide).transpose(0, 1));
  } else {
    at::bmm_out(by_group, grad.permute({1, 2, 0}), source.transpose(0, 1), wide);
  }
  partials_ = partials_.defined() ? partials_.add_(sums) : sums;
}

Tensor WeightGradient::sum() const {
  if (partials_.size(0) == 1) return partials_[0];
  Tensor total = new_output(partials_.sym_sizes().slice(1), partials_.options());
  sum_partials(partials_.flatten(1), total);
  return total;
}

}  // namespace myop::conv
