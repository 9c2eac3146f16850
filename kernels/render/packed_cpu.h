// The CPU's way through packed rays: in batches of whole rays that fit in the cache, whatever their lengths.
#pragma once

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/render/composite.h"

namespace myop::kernels::render {
inline namespace CPU_CAPABILITY {

struct RayBatch {
  Indices offsets;
  int64_t first_ray;
  int64_t end_ray;
  int64_t first;  // of its samples
  int64_t count;

  // Calls body(ray, from, to), with the ray's samples counted from the batch's first.
  template <class Body>
  MYOP_INLINE void for_each_ray(const Body& body) const {
    int64_t to = 0;
    for (int64_t ray = first_ray; ray < end_ray; ++ray) {
      const int64_t from = std::exchange(to, offsets[ray + 1] - first);
      body(ray, from, to);
    }
  }
};

// Calls body(batch, scratch), with a Scratch that lasts over many batches. The threads' shares are equal in
// samples plus rays.
template <class Scratch, class A, class Body>
void for_each_batch(const PackedRays<A>& packed, int64_t elements_per_sample, const Body& body) {
  constexpr int64_t kBatchSamples = 512;
  const auto first_ray_from = [&](int64_t work) {
    int64_t low = 0;
    for (int64_t high = packed.rays; low < high;) {
      const int64_t middle = low + (high - low) / 2;
      packed.offsets[middle] + middle < work ? low = middle + 1 : high = middle;
    }
    return low;
  };
  parallel_for(packed.samples + packed.rays, elements_per_sample, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    const int64_t end_ray = first_ray_from(end);
    for (int64_t ray = first_ray_from(begin); ray < end_ray;) {
      RayBatch batch{packed.offsets, ray, ray, packed.offsets[ray], 0};
      while (batch.end_ray < end_ray && batch.count < kBatchSamples)
        batch.count = packed.offsets[++batch.end_ray] - batch.first;
      body(batch, scratch);
      ray = batch.end_ray;
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::render
