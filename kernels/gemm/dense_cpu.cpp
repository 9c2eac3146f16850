#include "kernels/gemm/dense.h"
#include "kernels/gemm/tiles_cpu.h"

namespace myop::kernels::gemm {
namespace {

// The gather policy in which each row reads its own.
template <class T>
class DenseGather {
  using A = Acc<T>;

 public:
  DenseGather(const DenseProblem& problem, const void* bias)
      : problem_(problem), bias_(static_cast<const T*>(bias)) {}

  void load(int64_t tile, int64_t size) {
    first_ = tile * size;
    rows_ = std::min(size, problem_.rows - first_);
  }
  int64_t rows() const { return rows_; }
  int64_t padded_rows() const { return ceil_div<int64_t>(rows_, Vec<A>::size()) * Vec<A>::size(); }
  TapRange live_taps() const { return {0, 1}; }

  void im2col(Matrix<A>& columns, TapRange, int64_t first, int64_t inputs) const {
    const int64_t stride = problem_.channels.groups * problem_.channels.inputs;
    columns.resize(padded_rows(), inputs);
    for (int64_t row = 0; row < rows_; ++row)
      columns.load_row(row, static_cast<const T*>(problem_.source) + (first_ + row) * stride + first, inputs);
    std::fill(columns[rows_], columns[padded_rows()], A{0});
  }

  void epilogue(const Matrix<A>& acc, int64_t first, int64_t outputs) const {
    for (int64_t row = 0; row < rows_; ++row)
      store_with_bias(target(row) + first, acc[row], bias_ == nullptr ? nullptr : bias_ + first, outputs);
  }

  void load_gradient(Matrix<A>& grads, int64_t first, int64_t outputs) const {
    grads.resize(rows_, outputs);
    for (int64_t row = 0; row < rows_; ++row) grads.load_row(row, target(row) + first, outputs);
  }

 private:
  T* target(int64_t row) const {
    return static_cast<T*>(problem_.target) +
           (first_ + row) * problem_.channels.groups * problem_.channels.outputs;
  }

  const DenseProblem& problem_;
  const T* bias_;
  int64_t first_ = 0;
  int64_t rows_ = 0;
};

TiledProblem tiled(const DenseProblem& problem) {
  return {problem.channels, problem.rows, /*taps=*/1, /*channels_last=*/true};
}

}  // namespace

template <>
void dense_gemm(ThisCpu, const DenseProblem& problem, const Weights& weights, const void* bias) {
  dispatch_floating(problem.dtype, [&]<class T>() {
    TiledGemm<T>(tiled(problem)).convolve(weights, [&] { return DenseGather<T>(problem, bias); });
  });
}

template <>
void add_dense_wgrad(ThisCpu, const DenseProblem& problem, void* partials, int64_t splits) {
  dispatch_floating(problem.dtype, [&]<class T>() {
    TiledGemm<T>(tiled(problem)).weight_gradient(static_cast<Acc<T>*>(partials), splits, [&] {
      return DenseGather<T>(problem, nullptr);
    });
  });
}

}  // namespace myop::kernels::gemm
