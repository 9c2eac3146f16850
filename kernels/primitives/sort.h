// Stable radix sorts, whose time follows the length of the keys.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"

namespace myop::kernels::primitives {

struct KeysAndValues {
  uint64_t* keys;
  int32_t* values;
};

// For keys below 2^key_bits. The arrays are overwritten, and the result lies in them or in the workspace.
KeysAndValues sort_by_key(Cuda cuda, KeysAndValues pairs, int64_t count, int key_bits);
KeysAndValues sort_by_key(AnyCpu cpu, KeysAndValues pairs, int64_t count, int key_bits);

// The CPU's sort on the caller's memory, for keys below 2^end_bit whose bits below `first_bit` do not count.
// The values may be null. The result is `pairs` or `spare`.
KeysAndValues radix_sort(KeysAndValues pairs, KeysAndValues spare, int64_t count, int first_bit, int end_bit);

}  // namespace myop::kernels::primitives
