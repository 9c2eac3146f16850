// CPU loops over the channels of a row. Rows are often so short that deciding how to cover one would cost
// more than covering it, so dispatch_row decides once for many rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/common/cpu/simd.h"

namespace myop::kernels {
inline namespace CPU_CAPABILITY {

// Each kind of row has a size, and covers it with calls of body(lanes, offset).

template <class T>
struct OneElementRow {
  static constexpr int64_t size = 1;

  template <class Body>
  MYOP_INLINE void for_each_lanes(const Body& body) const {
    body(OneLane<Acc<T>>{}, int64_t{0});
  }
};

template <class T>
struct OneVectorRow {
  int64_t size;
  SomeLanes<Acc<T>> lanes{static_cast<int>(size)};

  template <class Body>
  MYOP_INLINE void for_each_lanes(const Body& body) const {
    body(lanes, int64_t{0});
  }
};

template <class T>
struct FullVectorRow {
  static constexpr int64_t size = Vec<Acc<T>>::size();

  template <class Body>
  MYOP_INLINE void for_each_lanes(const Body& body) const {
    body(AllLanes<Acc<T>>{}, int64_t{0});
  }
};

template <class T>
struct AnyRow {
  int64_t size;

  template <class Body>
  MYOP_INLINE void for_each_lanes(const Body& body) const {
    using A = Acc<T>;
    int64_t offset = 0;
    for (; offset + Vec<A>::size() <= size; offset += Vec<A>::size()) body(AllLanes<A>{}, offset);
    if constexpr (kHasMaskedAccess<T>) {
      if (offset < size) body(SomeLanes<A>(static_cast<int>(size - offset)), offset);
    } else {
      for (; offset < size; ++offset) body(OneLane<A>{}, offset);
    }
  }
};

// Calls body(row) with the kind of row that suits `size` elements of T.
template <class T, class Body>
MYOP_INLINE void dispatch_row(int64_t size, const Body& body) {
  if (size == 1) return body(OneElementRow<T>{});
  if constexpr (kHasMaskedAccess<T>) {
    if (size <= Vec<Acc<T>>::size()) return body(OneVectorRow<T>{size});
  }
  body(AnyRow<T>{size});
}

template <class Row, class To, class From, class A>
MYOP_INLINE void copy_row(const Row& row, To* to, const From* from, A factor) {
  row.for_each_lanes([=](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
    lanes.store(to + c, lanes.load(from + c) * typename decltype(lanes)::Value(factor));
  });
}

// Adds neighbouring lanes and packs two vectors into one, until each kSpan lanes have become a single one.
// For several sums at once that takes a third of the instructions of one vector at a time.
template <int kSpan, class A, size_t kCount>
MYOP_INLINE auto fold_lanes(const std::array<Vec<A>, kCount>& vectors) {
  if constexpr (kSpan == 1) {
    std::array<A, kCount * Vec<A>::size()> lanes;
    MYOP_UNROLL
    for (size_t i = 0; i < kCount; ++i) vectors[i].store(lanes.data() + i * Vec<A>::size());
    return lanes;
  } else {
    std::array<Vec<A>, (kCount + 1) / 2> folded;
    MYOP_UNROLL
    for (size_t i = 0; i < kCount; i += 2) {
      const auto [even, odd] = at::vec::deinterleave2(vectors[i], vectors[std::min(i + 1, kCount - 1)]);
      folded[i / 2] = even + odd;
    }
    return fold_lanes<kSpan / 2>(folded);
  }
}

template <class A>
MYOP_INLINE A sum_of_lanes(const Vec<A>& vector) {
  return fold_lanes<Vec<A>::size()>(std::array{vector})[0];
}

// The dot product of each of `rows` with `other`.
template <class Row, class T, size_t kCount>
MYOP_INLINE std::array<Acc<T>, kCount> dot_rows(const Row& row, const std::array<const T*, kCount>& rows,
                                                const T* other) {
  using A = Acc<T>;
  std::array<A, kCount> dots{};
  std::array<Vec<A>, kCount> vectors;
  MYOP_UNROLL
  for (size_t r = 0; r < kCount; ++r) vectors[r] = Vec<A>(0);
  bool vectors_used = false;
  row.for_each_lanes([&](auto lanes, int64_t offset) MYOP_INLINE_LAMBDA {
    const auto factor = lanes.load(other + offset);
    MYOP_UNROLL
    for (size_t r = 0; r < kCount; ++r) {
      if constexpr (std::is_same_v<decltype(lanes), OneLane<A>>) {
        dots[r] = multiply_add(lanes.load(rows[r] + offset), factor, dots[r]);
      } else {
        vectors[r] = multiply_add(lanes.load(rows[r] + offset), factor, vectors[r]);
        vectors_used = true;
      }
    }
  });
  if (!vectors_used) return dots;
  const auto sums = fold_lanes<Vec<A>::size()>(vectors);
  MYOP_UNROLL
  for (size_t r = 0; r < kCount; ++r) dots[r] += sums[r];
  return dots;
}

// Asks for the cache lines of `bytes` bytes. The address need not be valid.
MYOP_INLINE void prefetch([[maybe_unused]] const void* start, [[maybe_unused]] int64_t bytes) {
#ifdef __GNUC__
  constexpr int64_t kLineBytes = 64;
  for (int64_t offset = 0; offset < bytes; offset += kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(start) + offset);
    // Without this, GCC finds that a function which only prefetches has no effect, and drops the calls to it.
    asm volatile("");
  }
#endif
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels
