// The shared CUDA code, without torch. The GEMM gets a gather policy that is no image's: a table of rows.
#include <gtest/gtest.h>

#include <random>

#include "kernels/gemm/implicit_gemm.cuh"
#include "kernels/gemm/wgrad.cuh"
#include "test/cpp/workspaces.h"

namespace myop::kernels::gemm {
namespace {

bool has_gpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

TEST(CudaError, AnOldDriverComesWithItsCure) {
  try {
    check(cudaErrorInsufficientDriver);
    FAIL();
  } catch (const CudaError& error) {
    const std::string major = std::to_string(CUDART_VERSION / 1000);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "myop was built with CUDA " + major, error.what());
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "Install a driver for CUDA " + major, error.what());
  }
}

TestWorkspace::Block device_block(int64_t bytes) {
  void* block = nullptr;
  check(cudaMalloc(&block, bytes));
  return {block, cudaFree};
}

struct TableGather {
  static constexpr bool kScaled = false;

  const int32_t* table;  // [rows, taps]
  int taps;
  int64_t channels;

  __device__ int64_t row(int64_t index) const { return index; }
  __device__ int64_t next(int64_t row) const { return row + 1; }
  __device__ int64_t target_offset(int64_t row) const { return row * channels; }

  template <class Body>
  __device__ void for_each_entry(int64_t row, const Body& body, int part, int parts) const {
    for (int tap = part; tap < taps; tap += parts) body(tap, table[row * taps + tap], 1.F);
  }
};

struct Layer {
  int rows;
  int taps;
  Channels channels;
};

// Every number is -1, 0 or 1, so that all sums are exact until they are stored.
template <class T>
void expect_exact_results(Layer layer, DType dtype) {
  constexpr int kSourceRows = 101;
  const auto [groups, inputs, outputs] = layer.channels;
  TestWorkspace workspace(device_block);
  const Cuda cuda{nullptr, workspace};
  std::mt19937 random(layer.rows);
  const auto draw = [&](int64_t count, int limit) {
    std::vector<int32_t> numbers(count);
    for (int32_t& number : numbers) number = static_cast<int32_t>(random() % (limit + 1)) - 1;
    return numbers;
  };
  const auto upload = [&]<class To>(const std::vector<int32_t>& numbers, To) {
    const std::vector<To> converted(numbers.begin(), numbers.end());
    To* array = workspace.take<To>(std::ssize(numbers));
    check(cudaMemcpy(array, converted.data(), numbers.size() * sizeof(To), cudaMemcpyDefault));
    return array;
  };
  const auto mismatches = [](const T* array, const std::vector<int32_t>& expected) {
    std::vector<T> found(expected.size());
    check(cudaMemcpy(found.data(), array, found.size() * sizeof(T), cudaMemcpyDefault));
    int64_t count = 0;
    for (size_t i = 0; i < found.size(); ++i)
      count += cast<float>(found[i]) != cast<float>(cast<T>(expected[i]));
    return count;
  };

  const auto table = draw(layer.rows * layer.taps, kSourceRows);
  const auto source = draw(kSourceRows * groups * inputs, 2);
  const auto filter = draw(groups * outputs * layer.taps * inputs, 2);
  const auto grad = draw(layer.rows * groups * outputs, 2);
  std::vector<int32_t> result(grad.size());
  std::vector<int32_t> grad_filter(filter.size());
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    const int64_t channel = i % (groups * outputs);
    for (int tap = 0; tap < layer.taps; ++tap) {
      const int32_t from = table[i / (groups * outputs) * layer.taps + tap];
      for (int64_t input = 0; from >= 0 && input < inputs; ++input) {
        const int32_t value = source[(from * groups + channel / outputs) * inputs + input];
        const int64_t weight = (channel * layer.taps + tap) * inputs + input;
        result[i] += value * filter[weight];
        grad_filter[weight] += value * grad[i];
      }
    }
  }

  const TableGather gather{upload(table, int32_t{}), layer.taps, groups * outputs};
  const Weights weights{upload(filter, T{}), outputs * layer.taps * inputs, layer.taps * inputs, 1, 0, inputs,
                        layer.taps};
  T* target = upload(grad, T{});
  const Problem problem{
      dtype, layer.channels, layer.rows, layer.taps, reinterpret_cast<Vector*>(upload(source, T{})), target,
      1};
  const PackedWeights packed = pack_weights(cuda, problem, weights);
  wgrad::Partials partials = wgrad::take_partials(cuda, problem);
  wgrad::accumulate(cuda, problem, gather, partials);
  wgrad::reduce(cuda, problem, partials, weights);
  implicit_gemm(cuda, problem, gather, packed, nullptr);
  check_launches();
  EXPECT_EQ(mismatches(target, result), 0) << layer.rows << " rows";
  EXPECT_EQ(mismatches(static_cast<T*>(weights.data), grad_filter), 0) << layer.rows << " rows";
}

TEST(ImplicitGemm, GathersRowsFromATable) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  TestWorkspace unused(device_block);
  if (tensor_cores({nullptr, unused}) == TensorCores::kNone) GTEST_SKIP() << "needs code for sm_80 or later";
  // Narrow tiles, split-K, groups with odd outputs, and wide tiles.
  for (const Layer layer : {Layer{300, 27, {1, 16, 16}}, Layer{70, 27, {1, 256, 64}},
                            Layer{1000, 8, {2, 48, 21}}, Layer{16'001, 3, {1, 32, 128}}}) {
    expect_exact_results<float>(layer, DType::kFloat32);
    expect_exact_results<Half>(layer, DType::kFloat16);
    expect_exact_results<BFloat16>(layer, DType::kBFloat16);
  }
}

}  // namespace
}  // namespace myop::kernels::gemm
