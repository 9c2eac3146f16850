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

// The same in one launch, for the up to 2^30 keys of a job whose time would otherwise go to launches.
// `order`, unless null, gets where each sorted key came from. `actual`, unless null, is on the device and
// lowers the count. Key is uint32_t or uint64_t. It returns the sorted keys.
// `leading_bits`, unless null, is on the device too: lower bits may be left unsorted, and with 0 the results
// are left unwritten.
template <class Key>
Key* argsort(Cuda cuda, Key* keys, int64_t count, const uint32_t* actual, int key_bits, int32_t* order,
             const int32_t* leading_bits = nullptr);

// The CPU's sort on the caller's memory, for keys below 2^end_bit whose bits below `first_bit` do not count.
// The values may be null. The result is `pairs` or `spare`.
KeysAndValues radix_sort(KeysAndValues pairs, KeysAndValues spare, int64_t count, int first_bit, int end_bit);

}  // namespace myop::kernels::primitives
