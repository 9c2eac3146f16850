// A block's square tile of the weights' gradient: the transpose of one matrix in shared memory times another,
// both [pairs, channels]. Rows are outputs and columns inputs.
#pragma once

#include "kernels/common/cuda/warp.cuh"
#include "kernels/gemm/gather.cuh"

namespace myop::kernels::gemm::paired {

constexpr int kThreads = 128;

template <class A>
struct alignas(2 * sizeof(A)) TwoColumns {
  A first;
  A second;
};

// For accumulators whose matrices lie row by row, and whose add() is done when it returns.
template <int kStride>
struct PlainMatrices {
  static constexpr int kRowVectors = kStride;
  static constexpr int kAlignment = sizeof(Vector);

  template <int kPairs>
  __device__ __forceinline__ static int place(unsigned pair, unsigned vector) {
    return pair * kRowVectors + vector;
  }
  __device__ __forceinline__ static void publish() {}
  __device__ __forceinline__ static void wait() {}
};

// Each warp has a quarter. The rows are padded against bank conflicts.
template <class T, int kSide>
class MmaAccumulators : public PlainMatrices<kSide / kVectorSize<T> + sizeof(T) / 2> {
  static constexpr bool kFloat = std::is_same_v<T, float>;
  static constexpr int kBlocks = kSide / 32;  // of 16 channels, along a warp's side

 public:
  using MmaAccumulators::PlainMatrices::kRowVectors;

  template <int kPairs>
  __device__ __forceinline__ void add(const Vector* grads, const Vector* sources) {
#if __CUDA_ARCH__ >= 800
    MYOP_UNROLL
    for (int pair = 0; pair < kPairs; pair += 2 * kVectorSize<T>) {
      uint4 b[kBlocks];
      MYOP_UNROLL
      for (int j = 0; j < kBlocks; ++j)
        b[j] = fragment(sources + pair * kRowVectors, first_column() + 16 * j);
      MYOP_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        const uint4 a = fragment(grads + pair * kRowVectors, first_row() + 16 * i);
        MYOP_UNROLL
        for (int j = 0; j < kBlocks; ++j) {
          float* d = values_[i][j];
          ptx::mma<T>(d[0], d[1], d[2], d[3], a, {b[j].x, b[j].z});
          ptx::mma<T>(d[4], d[5], d[6], d[7], a, {b[j].y, b[j].w});
        }
      }
    }
#else
    __trap();
#endif
  }

  // Calls body(row, column, TwoColumns).
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    const int g = lane_id() / kQuad;
    const int t = lane_id() % kQuad;
    MYOP_UNROLL
    for (int n = 0; n < 4 * kBlocks * kBlocks; ++n) {
      const int i = n / 4 / kBlocks;
      const int j = n / 4 % kBlocks;
      const int half = n / 2 % 2;
      const int part = n % 2;
      const float* d = values_[i][j] + 2 * half;
      body(
          first_row() + 16 * i + (kFloat ? 2 * g + half : g + 8 * half),
          first_column() + 16 * j + (kFloat ? 4 * t + 2 * part : 2 * t + 8 * part),
          kFloat ? TwoColumns<float>{d[part], d[part + 4]} : TwoColumns<float>{d[4 * part], d[4 * part + 1]});
    }
  }

 private:
  __device__ __forceinline__ static int first_row() {
    return warp_id() / 2 * (kSide / 2);
  }
  __device__ __forceinline__ static int first_column() {
    return warp_id() % 2 * (kSide / 2);
  }

  // 16 channels of 32 bytes of pairs. ldmatrix cannot transpose floats, so their two halves are the even and
  // the odd channels, which a lane reads together.
  __device__ __forceinline__ static uint4 fragment(const Vector* matrix, int channel) {
    const int lane = lane_id();
    if constexpr (kFloat) {
      const auto* own =
          reinterpret_cast<const uint2*>(matrix + lane % kQuad * kRowVectors) + channel / 2 + lane / kQuad;
      const uint2 low = own[0];
      const uint2 high = own[kQuad * kRowVectors * 2];
      return {rounded_word<T>(low.x), rounded_word<T>(low.y), rounded_word<T>(high.x),
              rounded_word<T>(high.y)};
    } else {
      return ptx::ldmatrix_x4_trans(ptx::shared_address(matrix + (lane / 16 * 8 + lane % 8) * kRowVectors +
                                                        channel / 8 + lane / 8 % 2));
    }
  }

  float values_[kBlocks][kBlocks][8] = {};
};

// 128 by 128 in a 16-bit type, on sm_90a. A matrix lies as two of 64 channels, each with the 128-byte
// swizzle.
template <class T>
class WgmmaAccumulators {
 public:
  static constexpr int kRowVectors = 2 * kStepChunks;
  static constexpr int kAlignment = 1024;

  template <int kPairs>
  __device__ __forceinline__ static int place(unsigned pair, unsigned vector) {
    return (vector / kStepChunks * kPairs + pair) * kStepChunks + (vector ^ pair) % kStepChunks;
  }

  // Before the barrier, for what this thread has copied.
  __device__ __forceinline__ static void publish() { ptx::fence_proxy_async(); }

  template <int kPairs>
  __device__ __forceinline__ void add(const Vector* grads, const Vector* sources) {
    // In vectors: the address, the distance between the halves, and that between groups of eight pairs.
    const auto describe = [](const Vector* matrix) {
      return (ptx::shared_address(matrix) & 0x3ffff) / 16 | uint64_t{kPairs * kStepChunks} << 16 |
             uint64_t{8 * kStepChunks} << 32 | uint64_t{1} << 62;
    };
    fence_operands();
    ptx::wgmma_fence();
    MYOP_UNROLL
    for (int pair = 0; pair < kPairs; pair += 16) {
      MYOP_UNROLL
      for (int half = 0; half < 2; ++half)
        ptx::wgmma_transposed<T>(values_[half], describe(grads) + (half * kPairs + pair) * kStepChunks,
                                 describe(sources) + pair * kStepChunks);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void wait() {
    ptx::wgmma_wait_all();
    fence_operands();
  }

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    MYOP_UNROLL
    for (int i = 0; i < 128; i += 2) {
      const float* d = values_[i / 64] + i % 64;
      body(i / 64 * 64 + 16 * warp_id() + i % 4 * 4 + lane_id() / kQuad,
           i % 64 / 4 * 8 + lane_id() % kQuad * 2, TwoColumns<float>{d[0], d[1]});
    }
  }

 private:
  __device__ __forceinline__ void fence_operands() {
    MYOP_UNROLL
    for (int i = 0; i < 128; ++i) ptx::fence_operand(values_[i / 64][i % 64]);
  }

  float values_[2][64] = {};
};

// Without tensor cores. A thread has four rows and two columns of each 32 x 32 square.
template <class T, int kSide>
class SimtAccumulators : public PlainMatrices<kSide / kVectorSize<T>> {
  using A = Acc<T>;
  static constexpr int kSpans = kSide / 32;

 public:
  using SimtAccumulators::PlainMatrices::kRowVectors;

  template <int kPairs>
  __device__ __forceinline__ void add(const Vector* grads, const Vector* sources) {
#pragma unroll 4
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto* grad = reinterpret_cast<const Elements<4>*>(grads + pair * kRowVectors) + first_row() / 4;
      const auto* source =
          reinterpret_cast<const Elements<2>*>(sources + pair * kRowVectors) + first_column() / 2;
      Elements<2> b[kSpans];
      MYOP_UNROLL
      for (int j = 0; j < kSpans; ++j) b[j] = source[16 * j];
      MYOP_UNROLL
      for (int i = 0; i < kSpans; ++i) {
        const Elements<4> a = grad[8 * i];
        MYOP_UNROLL
        for (int n = 0; n < 4 * kSpans; ++n) {
          TwoColumns<A>& to = values_[4 * i + n % 4][n / 4];
          to.first += cast<A>(a.values[n % 4]) * cast<A>(b[n / 4].values[0]);
          to.second += cast<A>(a.values[n % 4]) * cast<A>(b[n / 4].values[1]);
        }
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    MYOP_UNROLL
    for (int n = 0; n < 4 * kSpans * kSpans; ++n) {
      const int i = n / kSpans;
      body(first_row() + i / 4 * 32 + i % 4, first_column() + n % kSpans * 32, values_[i][n % kSpans]);
    }
  }

 private:
  template <int kCount>
  struct alignas(std::min<size_t>(kCount * sizeof(T), 16)) Elements {
    T values[kCount];
  };

  __device__ __forceinline__ static int first_row() {
    return threadIdx.x / 16 * 4;
  }
  __device__ __forceinline__ static int first_column() {
    return threadIdx.x % 16 * 2;
  }

  TwoColumns<A> values_[4 * kSpans][kSpans] = {};
};

}  // namespace myop::kernels::gemm::paired
