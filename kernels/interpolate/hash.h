// The multiresolution hash grid (Müller et al. 2022). Its sample, splat and point_grad are those of
// interpolate.h, with the levels side by side in a row of the result and of its gradient.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/common/inline.h"

namespace myop::kernels::interpolate {

struct HashLevel {
  int64_t first_row;
  float scale;
  uint32_t rows;  // at most 2^31
  uint32_t mask;  // rows - 1 if that is a power of two, or else all ones
  uint32_t y_factor;
  uint32_t z_factor;
  bool hashed;

  // Counted from first_row. Only a dense level can pass its end, and by less than its length.
  MYOP_INLINE uint32_t row(uint32_t x, uint32_t y, uint32_t z) const {
    const uint32_t index =
        (hashed ? x ^ (y * y_factor) ^ (z * z_factor) : x + y * y_factor + z * z_factor) & mask;
    return index < index - rows ? index : index - rows;
  }
};

// Every array is aligned to 16 bytes.
struct HashArgs {
  DType dtype;       // of table and grad
  bool wide;         // whether the geometry is float64, as it is for such a table, or else float32
  int64_t count;     // N
  int64_t channels;  // F
  int64_t columns;   // levels x F, which is below 2^31

  const void* points;     // [N, 3]
  const void* direction;  // [N, 3] or null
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

// What hash_splat would add where on one level: rows [N, 8], -1 for none, and weights [N, 8] in args.out.
void hash_list_corners(Cuda cuda, const HashArgs& args, const HashLevel& level, int64_t* rows);

}  // namespace myop::kernels::interpolate
