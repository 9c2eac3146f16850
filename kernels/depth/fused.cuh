// How the fused kernels read the source: straight into registers, through L1, which catches the overlap of
// neighbouring taps. The similarity is applied there, on the way to the tensor cores.
#pragma once

#include <numbers>

#include "kernels/common/pack.cuh"
#include "kernels/common/tile_product.cuh"
#include "kernels/depth/fused.h"
#include "kernels/depth/links_math.h"

namespace myop::kernels::depth {

constexpr int kQuad = 4;  // the lanes that share a row of a product

// A run is 16 bytes of consecutive channels of one pixel.
template <class T>
constexpr int kRun = kMaxWidth<T>;

struct alignas(16) Run {
  uint32_t words[4];
};

inline int run_of(DType dtype) {
  return dtype == DType::kFloat32 ? kRun<float> : kRun<Half>;
}

// Of one group of the source.
inline int granules_of(const Pass& pass) {
  return static_cast<int>(ceil_div<int64_t>(pass.channels.inputs, 2 * run_of(pass.dtype)));
}

__device__ __forceinline__ Run load_run_if(bool wanted, const void* first) {
  uint4 bits{};
  if (wanted) bits = __ldg(static_cast<const uint4*>(first));
  return {bits.x, bits.y, bits.z, bits.w};
}

// Reads the first `channels` channels of a run one by one, and gives zeros for the rest.
template <class T>
__device__ __forceinline__ Run gather_run(const T* first, int channels, int64_t channel_stride) {
  Run run{};
  MYOP_UNROLL
  for (int i = 0; i < kRun<T>; ++i) {
    Bits<sizeof(T)> bits = 0;
    if (i < channels) bits = __ldg(reinterpret_cast<const decltype(bits)*>(first + i * channel_stride));
    run.words[i * sizeof(T) / 4] |= uint32_t{bits} << (i * sizeof(T) % 4 * 8);
  }
  return run;
}

template <class T>
using TwoOf = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;

template <class To, class From>
__device__ __forceinline__ To with_bits_of(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

struct alignas(8) PackedLink {
  int bytes;        // from the start of the source, or -1
  uint32_t factor;  // a word of similarities

  __device__ __forceinline__ static PackedLink none() { return {-1, 0}; }

  template <class T>
  __device__ __forceinline__ static PackedLink of(const Link<float>& link, const Image& source) {
    const auto low = [](int64_t number) { return static_cast<uint32_t>(number); };
    const uint32_t offset = low(link.source.image) * low(source.image_stride) - low(source.origin) +
                            link.source.y * low(source.row_stride) +
                            link.source.x * low(source.column_stride);
    const int bytes = link.exists ? static_cast<int>(offset * sizeof(T)) : -1;
    float factor;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(factor) : "f"(-std::numbers::log2e_v<float> * fabsf(link.gap)));
    if constexpr (std::is_same_v<T, float>) {
      // The tensor cores cut a float down to TF32. This adds half a last place on average, which rounds for
      // free, and never a whole one, so that a number that fits stays as it is.
      return {bytes, __float_as_uint(factor * (1 + 0x1.6p-12F))};
    } else {
      return {bytes, with_bits_of<uint32_t>(TwoOf<T>(cast<T>(factor), cast<T>(factor)))};
    }
  }

  __device__ __forceinline__ Run load(const Run* source, uint32_t own_bytes = 0) const {
    return load_run_if(bytes >= 0,
                       reinterpret_cast<const char*>(source) + (static_cast<uint32_t>(bytes) + own_bytes));
  }
};

template <class T>
__device__ __forceinline__ uint32_t scale_word(uint32_t word, uint32_t factor) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(__uint_as_float(word) * __uint_as_float(factor));
  } else {
    return with_bits_of<uint32_t>(__hmul2(with_bits_of<TwoOf<T>>(word), with_bits_of<TwoOf<T>>(factor)));
  }
}

// A word of a tile of the right factor.
template <class T>
__device__ __forceinline__ uint32_t tile_word(uint32_t word) {
  return std::is_same_v<T, float> ? round_to_tf32(__uint_as_float(word)) : word;
}

// Whether runs of the target have to be read or written an element at a time.
inline bool has_strided_target(const Pass& pass) {
  return pass.target.channel_stride != 1 || pass.channels.outputs % run_of(pass.dtype) != 0;
}

// Calls `body`, a lambda of the form []<class T>() {...}.
template <class Body>
void dispatch_fused(DType dtype, const Body& body) {
  dispatch_floating(dtype, [&]<class T>() {
    if constexpr (std::is_same_v<T, double>) {
      throw std::logic_error("myop: the fused convolution does not take float64");
    } else {
      body.template operator()<T>();
    }
  });
}

}  // namespace myop::kernels::depth
