// Several channels of a pixel, in channels-last or in NCHW.
#pragma once

#include "kernels/common/cuda/pack.cuh"

namespace myop::kernels {

// kSize consecutive channels of a pixel. Unless kStrided, they are adjacent and aligned.
template <class T, int kSize, bool kStrided>
struct Vectors {
  static constexpr int kWidth = kSize;
  static constexpr bool kIsStrided = kStrided;
  using Values = Pack<T, kWidth>;

  // Zeros unless `wanted`.
  __device__ __forceinline__ static Values load_if(bool wanted, const T* first, int64_t channel_stride) {
    if constexpr (kStrided) {
      Values values;
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = load_pack_if<1>(wanted, first, i * channel_stride)[0];
      return values;
    } else {
      return load_pack_if<kWidth>(wanted, first, 0);
    }
  }

  // As they lie in memory, so that the load need not have ended before they are used.
  using Raw = Bits<sizeof(T) * kWidth>;

  __device__ __forceinline__ static Raw load_raw(const T* first, int64_t channel_stride) {
    if constexpr (kStrided) {
      Bits<sizeof(T)> elements[kWidth];
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i)
        elements[i] = __ldg(reinterpret_cast<const Bits<sizeof(T)>*>(first + i * channel_stride));
      Raw raw;
      memcpy(&raw, elements, sizeof(raw));
      return raw;
    } else {
      return __ldg(reinterpret_cast<const Raw*>(first));
    }
  }

  // Zeros for an offset of -1.
  __device__ __forceinline__ static Values load(const T* plane, int64_t offset, int64_t channel_stride) {
    return load_if(offset >= 0, plane + offset, channel_stride);
  }

  __device__ __forceinline__ static void store(T* first, int64_t channel_stride, const Values& values) {
    if constexpr (kStrided) {
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i) first[i * channel_stride] = cast<T>(values[i]);
    } else {
      store_pack(first, values);
    }
  }

  __device__ __forceinline__ static void atomic_add(Acc<T>* first, int64_t channel_stride,
                                                    const Values& values) {
    if constexpr (kStrided) {
      MYOP_UNROLL
      for (int i = 0; i < kWidth; ++i) atomicAdd(first + i * channel_stride, values[i]);
    } else {
      atomic_add_pack(first, values);
    }
  }
};

}  // namespace myop::kernels
