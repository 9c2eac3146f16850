#include "kernels/sparse/policies.cuh"

namespace myop::kernels::sparse {
namespace {

template <class T>
__global__ void pad_rows_kernel(const T* from, int64_t lines, int width, AnyDivisor vectors, Vector* to) {
  constexpr int kVector = gemm::kVectorSize<T>;
  const int64_t line = vectors.divide(global_thread());
  if (line >= lines) return;
  const auto first = static_cast<int>(global_thread() - line * vectors.value) * kVector;
  std::array<T, kVector> elements;
  MYOP_UNROLL
  for (int i = 0; i < kVector; ++i)
    elements[i] = first + i < width ? from[line * width + first + i] : cast<T>(0.F);
  to[global_thread()] = gemm::bit_cast<Vector>(elements);
}

// Rows in which each group is a whole number of vectors, as the kernels read them.
struct PaddedRows {
  const Vector* data;
  int64_t groups;
  int vectors;  // of a group

  PaddedRows(Cuda cuda, const Layer& layer, const void* array, int64_t rows, int64_t group_size)
      : data(static_cast<const Vector*>(array)), groups(layer.is_depthwise() ? 1 : layer.channels.groups) {
    const auto width = static_cast<int>(layer.is_depthwise() ? layer.channels.groups : group_size);
    vectors = ceil_div(width, gemm::vector_size(layer.dtype));
    if (width % gemm::vector_size(layer.dtype) == 0 || rows == 0) return;
    auto* padded = cuda.workspace.take<Vector>(rows * groups * vectors);
    dispatch_floating(layer.dtype, [&]<class T>() {
      pad_rows_kernel<<<blocks_for(rows * groups * vectors, kBlockSize), kBlockSize, 0, cuda.stream>>>(
          static_cast<const T*>(array), rows * groups, width, AnyDivisor(vectors), padded);
    });
    data = padded;
  }
};

gemm::TensorCores cores_for(Cuda cuda, const Layer& layer) {
  const bool exact = layer.dtype == DType::kFloat64 || (layer.dtype == DType::kFloat32 && !layer.allow_tf32);
  return exact ? gemm::TensorCores::kNone : gemm::tensor_cores(cuda);
}

void run_pass(Cuda cuda, const Layer& layer, const Pass& pass, const Source& source, int vectors,
              const Epilogue& epilogue, void* out) {
  const Workspace::Scope scope(cuda.workspace);
  const IndexCheckArgs table{
      "myop::sparse_conv: neighbors and reverse must lie in [-2, the rows that they name)",
      {pass.table, false},
      pass.rows * pass.taps,
      kPaddingRow,
      pass.source_rows,
      false};
  const gemm::masked::Problem problem{
      layer.dtype, pass.channels, pass.rows,         pass.taps,     vectors,
      out,         epilogue.bias, epilogue.residual, epilogue.relu, cores_for(cuda, layer),
      table};
  const TableGather gather(pass, source);
  if (layer.is_depthwise()) return depthwise(cuda, problem, gather, pass.weights);
  implicit_gemm(cuda, problem, gather, pass.weights);
}

}  // namespace

template <>
void convolve(Cuda cuda, const Layer& layer, const Epilogue& epilogue, void* out) {
  const PaddedRows features(cuda, layer, layer.features, layer.source_rows(), layer.channels.inputs);
  run_pass(cuda, layer, Pass::forward(layer), {features.data, features.data, nullptr}, features.vectors,
           epilogue, out);
}

template <>
void convolve_backward(Cuda cuda, const Layer& layer, const Gradients& gradients) {
  const Pass pass = Pass::backward(layer, sizeof(Vector) / gemm::vector_size(layer.dtype));
  const PaddedRows grad(cuda, layer, gradients.grad, layer.rows(), layer.channels.outputs);
  const Source source = pass.merges ? merge_repeats(cuda, layer.dtype, layer.map, grad.data,
                                                    grad.groups * grad.vectors, gradients.deterministic)
                                    : Source{grad.data, grad.data, layer.map.repeats};
  if (gradients.features != nullptr)
    run_pass(cuda, layer, pass, source, grad.vectors, {}, gradients.features);
  if (gradients.weight == nullptr) return;

  const PaddedRows features(cuda, layer, layer.features, layer.source_rows(), layer.channels.inputs);
  const gemm::paired::Problem problem{layer.dtype,           layer.channels, pass.taps,
                                      features.vectors,      grad.vectors,   features.data,
                                      cores_for(cuda, layer)};
  const PairLists pairs{layer.map, layer.inverse, source};
  if (layer.is_depthwise())
    return depthwise_weight_gradient(cuda, problem, pairs, layer.strides_of(gradients.weight));
  weight_gradient(cuda, problem, pairs, layer.strides_of(gradients.weight));
}

}  // namespace myop::kernels::sparse
