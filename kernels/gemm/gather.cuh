// How the kernels on tensor cores (sm_80 and later) read their source: straight into registers, through L1,
// which catches the overlap of neighbouring taps. They take the 16-bit types, and float32 as TF32.
//
// A gather policy is a plain struct that is passed to the kernels by value, with these members:
//
//   static constexpr bool kScaled;           whether each gathered row is multiplied by its entry's scale
//   using Element = ...;                     optionally, the only type that it is compiled for
//   Row row(int64_t m);                      whatever describes row m of the result
//   Row next(Row row);                       the same for m + 1
//   int64_t target_offset(Row row);          of its first channel, in elements
//   for_each_entry(row, body, part, parts);  calls body(tap, source row or -1, scale), such that the threads
//                                            with `part` from 0 to `parts` - 1 cover each tap once
//
// All but the last are also called for a few rows past the end, and what they give there is not used.
#pragma once

#include "kernels/common/cuda/pack.cuh"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/mainloop.cuh"

namespace myop::kernels::gemm {

constexpr int kQuad = 4;  // the lanes that share a row of an MMA

// 16 bytes of consecutive channels of one row.
struct alignas(16) Vector {
  uint32_t words[4];
};

template <class T>
constexpr int kVectorSize = kMaxWidth<T>;

inline int vector_size(DType dtype) {
  if (dtype == DType::kFloat64) return kVectorSize<double>;
  return dtype == DType::kFloat32 ? kVectorSize<float> : kVectorSize<Half>;
}

// A source spans less than this, 64 GiB, and so has fewer than 2^31 rows.
constexpr int64_t kMaxSourceBytes = int64_t{1} << 36;

struct Problem {
  DType dtype;
  Channels channels;
  int64_t rows;  // of the result
  int taps;
  const Vector* source;  // [source rows, groups, group_vectors()], with zeros after each group's inputs
  void* target;          // the result, or for the weights' gradient the result's gradient
  int64_t target_channel_stride;

  // Whole sectors of 32 bytes.
  int group_vectors() const {
    return 2 * static_cast<int>(ceil_div<int64_t>(channels.inputs, 2 * vector_size(dtype)));
  }
  uint32_t row_bytes() const { return channels.groups * group_vectors() * sizeof(Vector); }

  // Whether the target has to be read or written an element at a time.
  bool has_strided_target() const {
    return target_channel_stride != 1 || channels.outputs % vector_size(dtype) != 0;
  }

  template <class T>
  __device__ __forceinline__ T* target_channel(int64_t channel) const {
    return static_cast<T*>(target) + channel * target_channel_stride;
  }
};

__device__ __forceinline__ Vector load_vector_if(bool wanted, const void* first) {
  uint4 bits{};
  if (wanted) bits = __ldg(static_cast<const uint4*>(first));
  return {bits.x, bits.y, bits.z, bits.w};
}

// Reads the first `channels` channels of a vector one by one, and gives zeros for the rest.
template <class T>
__device__ __forceinline__ Vector load_strided(const T* first, int channels, int64_t channel_stride) {
  Vector vector{};
  MYOP_UNROLL
  for (int i = 0; i < kVectorSize<T>; ++i) {
    Bits<sizeof(T)> bits = 0;
    if (i < channels) bits = __ldg(reinterpret_cast<const decltype(bits)*>(first + i * channel_stride));
    vector.words[i * sizeof(T) / 4] |= uint32_t{bits} << (i * sizeof(T) % 4 * 8);
  }
  return vector;
}

template <class T>
using Half2 = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

// The row's index becomes a byte offset here, once: one 64-bit multiplication for each load would cost the
// mainloop 3%. Rows start at multiples of 32 bytes, so the offset's last five bits hold its upper word.
struct alignas(8) GatherEntry {
  static constexpr uint32_t kNone = UINT32_MAX;
  static constexpr uint32_t kHighBits = 31;

  uint32_t offset;
  uint32_t scale;  // repeated to fill the word

  __device__ __forceinline__ static GatherEntry none() { return {kNone, 0}; }

  template <class T>
  __device__ __forceinline__ static GatherEntry of(int32_t row, uint32_t row_bytes, float scale) {
    const uint64_t bytes = uint64_t{static_cast<uint32_t>(row)} * row_bytes;
    const uint32_t offset = row < 0 ? kNone : static_cast<uint32_t>(bytes | bytes >> 32);
    if constexpr (std::is_same_v<T, float>) {
      // The tensor cores cut a float down to TF32. This adds half a last place on average, which rounds for
      // free, and never a whole one, so that a number that fits stays as it is.
      return {offset, __float_as_uint(scale * (1 + 0x1.6p-12F))};
    } else {
      return {offset, bit_cast<uint32_t>(Half2<T>(cast<T>(scale), cast<T>(scale)))};
    }
  }

  // `first` points into row 0 of the source. This reads the entry's row, `own_bytes` further on.
  __device__ __forceinline__ Vector load(const Vector* first, uint32_t own_bytes = 0) const {
    const uint64_t bytes = bit_cast<uint64_t>(uint2{offset & ~kHighBits, offset & kHighBits});
    return load_vector_if(offset != kNone, reinterpret_cast<const char*>(first) + bytes + own_bytes);
  }
};

// The tensor cores would cut off a float's last bits, and so shrink every product.
template <class T>
__device__ __forceinline__ uint32_t rounded_word(uint32_t word) {
  return std::is_same_v<T, float> ? ptx::round_to_tf32(__uint_as_float(word)) : word;
}

// A gathered word on its way to the tensor cores.
template <class T, bool kScaled>
__device__ __forceinline__ uint32_t operand_word(uint32_t word, uint32_t scale) {
  if constexpr (!kScaled) {
    return rounded_word<T>(word);
  } else if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(__uint_as_float(word) * __uint_as_float(scale));
  } else {
    return bit_cast<uint32_t>(__hmul2(bit_cast<Half2<T>>(word), bit_cast<Half2<T>>(scale)));
  }
}

// The outputs are shuffled among the columns so that a lane ends up with `width` consecutive ones.
__device__ __forceinline__ int output_in_column(int column, int width) {
  const int span = kQuad * width;
  return column / span * span + column % 8 / 2 * width + column % span / 8 * 2 + column % 2;
}

// Calls `body`, a lambda of the form []<class T>() {...}.
template <class Body>
void dispatch_tensor_core_type(DType dtype, const Body& body) {
  dispatch_floating(dtype, [&]<class T>() {
    if constexpr (std::is_same_v<T, double>) {
      throw std::logic_error("myop: the implicit GEMM on tensor cores does not take float64");
    } else {
      body.template operator()<T>();
    }
  });
}

// The same for a gather policy, which may serve one type alone.
template <class Gather, class Body>
void dispatch_gather_type(DType dtype, const Body& body) {
  if constexpr (requires { typename Gather::Element; }) {
    body.template operator()<typename Gather::Element>();
  } else {
    dispatch_tensor_core_type(dtype, body);
  }
}

}  // namespace myop::kernels::gemm
