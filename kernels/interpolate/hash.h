// The multiresolution hash grid (Müller et al. 2022). Its sample, splat and point_grad are those of
// interpolate.h, with the levels side by side in a row of the result and of its gradient.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/common/inline.h"

namespace myop::kernels::interpolate {

constexpr int kMaxHashDims = 4;

struct HashLevel {
  int64_t first_row;
  float scale;
  uint32_t rows;                                   // at most 2^31
  uint32_t mask;                                   // rows - 1 if that is a power of two, or else all ones
  std::array<uint32_t, kMaxHashDims - 1> factors;  // of the axes after x
  bool hashed;

  // Counted from first_row. Only a dense level can pass its end, and by less than its length.
  template <size_t kDims>
  MYOP_INLINE uint32_t row(const std::array<uint32_t, kDims>& vertex) const {
    uint32_t hash = vertex[0];
    uint32_t sum = vertex[0];
    MYOP_UNROLL
    for (size_t a = 1; a < kDims; ++a) {
      hash ^= vertex[a] * factors[a - 1];
      sum += vertex[a] * factors[a - 1];
    }
    const uint32_t index = (hashed ? hash : sum) & mask;
    return index < index - rows ? index : index - rows;
  }
};

// These grids have kernels of their own, for more widths and without the registers that smoothstep takes.
constexpr bool is_usual(int64_t dims, bool smoothstep) {
  return dims == 3 && !smoothstep;
}

// Every array is aligned to 16 bytes.
struct HashArgs {
  DType dtype;  // of table and grad
  bool wide;    // whether the geometry is float64, as it is for such a table, or else float32
  bool smoothstep;
  int dims;          // D, from 2 to 4. Unless the grid is usual, an odd F needs `wide`.
  int64_t count;     // N
  int64_t channels;  // F
  int64_t columns;   // levels x F, which is below 2^31

  const void* points;     // [N, D]
  const void* direction;  // [N, D] or null
  const void* table;      // [rows, F]; not read by splat
  const void* grad;       // [N, columns]; not read by sample
  void* out;
};

using HashLevels = std::span<const HashLevel>;

template <class Backend>
void hash_sample(Backend backend, const HashArgs& args, HashLevels levels);
// Adds to out, which has the accumulator type of dtype. Only on the CPU is the order of the sums fixed.
template <class Backend>
void hash_splat(Backend backend, const HashArgs& args, HashLevels levels);
// out has the type of the geometry.
template <class Backend>
void hash_point_grad(Backend backend, const HashArgs& args, HashLevels levels);

// What hash_splat would add where on one level: rows [N, 2^D], -1 for none, and weights [N, 2^D] in args.out.
void hash_list_corners(Cuda cuda, const HashArgs& args, const HashLevel& level, int64_t* rows);

}  // namespace myop::kernels::interpolate
