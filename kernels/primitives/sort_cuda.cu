#include "kernels/primitives/cub.cuh"
#include "kernels/primitives/sort.h"

namespace myop::kernels::primitives {

KeysAndValues sort_by_key(Cuda cuda, KeysAndValues pairs, int64_t count, int key_bits) {
  const auto [keys, values] = cub_radix_sort(cuda, pairs.keys, pairs.values, count, key_bits);
  return {keys, values};
}

}  // namespace myop::kernels::primitives
