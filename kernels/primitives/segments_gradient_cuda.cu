// The gradient of a reduction or a padding of segments: each position has a share, which goes to its row.
#include "kernels/primitives/find_segments.cuh"
#include "kernels/primitives/ordered_scatter.cuh"
#include "kernels/primitives/segments.h"

namespace myop::kernels::primitives {
namespace {

// Where a position lies. All zeros means nowhere.
struct alignas(16) Place {
  int64_t segment;
  int32_t rank;
  int32_t length;  // of the segment
};

__device__ __forceinline__ Place place_of(const Segments& segments, int64_t position, int64_t segment) {
  const int64_t begin = segments.begin(segment);
  return {segment, static_cast<int32_t>(position - begin),
          static_cast<int32_t>(segments.begin(segment + 1) - begin)};
}

__device__ __forceinline__ Place place_of(const Segments& segments, int64_t position) {
  return place_of(segments, position, segments.segment_of(position));
}

// The shares, as the terms of an ordered_scatter.
template <class T>
struct GradientTerms {
  Segments segments;
  const T* grad;
  const int32_t* marks;

  __device__ __forceinline__ int64_t target(int64_t position) const { return segments.row(position); }

  template <int kWidth>
  __device__ __forceinline__ Pack<T, kWidth> term(const Place& place, int64_t column) const {
    const bool pads = segments.op == SegmentOp::kPad;
    const int64_t first =
        (pads ? place.segment * segments.size + place.rank : place.segment) * segments.channels + column;
    Pack<T, kWidth> pack = load_pack_if<kWidth>(!pads || place.rank < segments.size, grad, first);
    if (segments.selects()) {
      MYOP_UNROLL
      for (int c = 0; c < kWidth; ++c) pack[c] = marks[first + c] == place.rank ? pack[c] : 0;
    } else if (segments.op == SegmentOp::kMean) {
      const auto share = 1 / static_cast<Acc<T>>(marks != nullptr ? marks[first] : place.length);
      MYOP_UNROLL
      for (int c = 0; c < kWidth; ++c) pack[c] *= share;
    }
    return pack;
  }

  template <int kWidth>
  __device__ __forceinline__ auto adder(int64_t column) const {
    return [this, column](Pack<T, kWidth>& sum, int64_t position) {
      add_scaled(sum, Acc<T>{1}, term<kWidth>(place_of(segments, position), column));
    };
  }
};

// An order seldom repeats a row. So one position claims each row, and only the others need atomics.
struct Claims {
  Place* places;      // [rows]
  uint32_t* repeats;  // their number, and then the positions that came too late
};

__global__ void claim_rows_kernel(const Segments segments, Claims claims) {
  const int64_t position = min(global_thread(), segments.positions - 1);
  Place& claimed = claims.places[segments.row(position)];
  const Place place =
      place_of(segments, position, warp_find_segment(segments.offsets, segments.count, position));
  if (global_thread() >= segments.positions) return;
  if (!segments.order || atomicCAS(&claimed.length, 0, place.length) == 0) {
    claimed = place;
  } else {
    claims.repeats[1 + atomicAdd(claims.repeats, 1U)] = static_cast<uint32_t>(position);
  }
}

// Without `places`, each position is its own row.
template <class T, int kWidth>
__global__ void write_shares_kernel(const GradientTerms<T> terms, AnyDivisor packs, const Place* places,
                                    void* out) {
  const int64_t row = packs.divide(global_thread());
  if (row >= terms.segments.rows) return;
  const Place place = places != nullptr ? places[row] : place_of(terms.segments, row);
  Pack<T, kWidth> term{};
  if (place.length > 0)
    term = terms.template term<kWidth>(place, (global_thread() - row * packs.value) * kWidth);
  if (terms.segments.order) {
    store_pack(static_cast<Acc<T>*>(out) + global_thread() * kWidth, term);
  } else {
    store_pack(static_cast<T*>(out) + global_thread() * kWidth, term);
  }
}

// Of the repeats, or without them of all positions.
template <class T, int kWidth>
__global__ void add_shares_kernel(const GradientTerms<T> terms, AnyDivisor packs, const uint32_t* repeats,
                                  Acc<T>* out) {
  const int64_t threads = (repeats != nullptr ? repeats[0] : terms.segments.positions) * packs.value;
  for (int64_t thread = global_thread(); thread < threads; thread += int64_t{gridDim.x} * blockDim.x) {
    const int64_t item = packs.divide(thread);
    const int64_t position = repeats != nullptr ? repeats[1 + item] : item;
    const int64_t row = terms.target(position);
    if (row < 0) continue;
    const int64_t column = (thread - item * packs.value) * kWidth;
    const Pack<T, kWidth> term = terms.template term<kWidth>(place_of(terms.segments, position), column);
    bool any = false;
    MYOP_UNROLL
    for (int c = 0; c < kWidth; ++c) any |= term[c] != 0;
    if (any) atomic_add_pack(out + row * terms.segments.channels + column, term);
  }
}

Claims claim_rows(Cuda cuda, const Segments& segments) {
  constexpr int64_t kWordsInPlace = sizeof(Place) / sizeof(uint32_t);
  const int64_t spare = segments.order ? 1 + segments.positions / kWordsInPlace : 0;
  auto* places = cuda.workspace.take<Place>(segments.rows + spare);
  const Claims claims{places, reinterpret_cast<uint32_t*>(places + segments.rows)};
  if (segments.order) check(cudaMemsetAsync(places, 0, (segments.rows + 1) * sizeof(Place), cuda.stream));
  claim_rows_kernel<<<blocks_for(segments.positions, kBlockSize), kBlockSize, 0, cuda.stream>>>(segments,
                                                                                                claims);
  return claims;
}

template <class T, int kWidth>
void launch_gradient(Cuda cuda, const GradientTerms<T>& terms, void* out, bool deterministic) {
  constexpr int64_t kMinPacks = 4;          // that share the search for a position's segment
  constexpr int64_t kMinThreads = 1 << 18;  // that repay the launches
  constexpr int kBlocksPerMultiprocessor = 8;
  const Segments& segments = terms.segments;
  const AnyDivisor packs(segments.channels / kWidth);
  const bool ordered = deterministic && segments.order;
  const bool claimed = segments.offsets && !ordered && packs.value >= kMinPacks &&
                       segments.positions * packs.value >= kMinThreads;
  const Claims claims = claimed ? claim_rows(cuda, segments) : Claims{};
  auto* sums = static_cast<Acc<T>*>(out);
  if (claimed || !segments.order) {
    write_shares_kernel<T, kWidth>
        <<<blocks_for(segments.rows * packs.value, kBlockSize), kBlockSize, 0, cuda.stream>>>(
            terms, packs, claims.places, out);
  } else {
    check(cudaMemsetAsync(sums, 0, segments.rows * segments.channels * sizeof(Acc<T>), cuda.stream));
  }
  if (ordered) {
    ordered_scatter<kWidth>(cuda, terms, segments.positions, segments.rows, segments.channels, sums);
  } else if (segments.order) {
    const unsigned blocks = claimed ? multiprocessors() * kBlocksPerMultiprocessor
                                    : blocks_for(segments.positions * packs.value, kBlockSize);
    add_shares_kernel<T, kWidth><<<blocks, kBlockSize, 0, cuda.stream>>>(terms, packs, claims.repeats, sums);
  }
}

}  // namespace

template <>
void segment_gradient(Cuda cuda, const Segments& segments, const void* grad, const int32_t* marks, void* out,
                      bool deterministic) {
  dispatch_floating(segments.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(segments.channels, [&]<int kWidth>() {
      launch_gradient<T, kWidth>(cuda, {segments, static_cast<const T*>(grad), marks}, out, deterministic);
    });
  });
}

}  // namespace myop::kernels::primitives
