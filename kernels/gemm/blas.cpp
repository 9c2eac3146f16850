// brgemm is the GEMM behind torch's own attention and compiled kernels on the CPU. Unlike at::mm it
// neither packs its operands nor depends on MKL, which is several times slower on AMD's processors.
#include "kernels/gemm/blas.h"

#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>

#include <array>

namespace myop::kernels::gemm {
namespace {

bool has_bfloat16_instructions() {
#if defined(__GNUC__) && defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// torch has no query for whether it was built with oneDNN's kernels, but raises if not.
bool vnni_works() {
  std::array<float, 3> cells{};
  try {
    block_gemm_vnni(false, {cells.data(), 1}, {&cells[1], 1}, {&cells[2], 1}, {1, 1, 1});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void block_gemm(bool add, MatrixView<float> out, MatrixView<float> left, MatrixView<float> right,
                GemmSize size) {
  at::native::cpublas::brgemm(size.rows, size.columns, size.inner, left.stride, right.stride, out.stride, add,
                              left.data, right.data, out.data, /*is_vnni=*/false);
}

void block_gemm(bool add, MatrixView<double> out, MatrixView<double> left, MatrixView<double> right,
                GemmSize size) {
  const auto wrap = [](MatrixView<double> block, int64_t rows, int64_t columns) {
    return at::from_blob(block.data, {rows, columns}, {block.stride, 1}, at::kDouble);
  };
  at::Tensor result = wrap(out, size.rows, size.columns);
  at::cpu::addmm_(result, wrap(left, size.rows, size.inner), wrap(right, size.inner, size.columns),
                  add ? 1 : 0);
}

void block_gemm_vnni(bool add, MatrixView<float> out, MatrixView<float> left, MatrixView<float> right,
                     GemmSize size) {
  at::native::cpublas::brgemm(size.rows, size.columns, 2 * size.inner, 2 * left.stride, right.stride,
                              out.stride, add, reinterpret_cast<const at::BFloat16*>(left.data),
                              reinterpret_cast<const at::BFloat16*>(right.data), out.data, /*is_vnni=*/true);
  at::native::cpublas::brgemm_release();
}

bool has_vnni_gemm() {
  if (!has_bfloat16_instructions() || !at::globalContext().userEnabledMkldnn()) return false;
  static const bool works = vnni_works();
  return works;
}

}  // namespace myop::kernels::gemm
