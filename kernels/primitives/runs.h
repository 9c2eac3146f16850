// Where each run of equal keys starts.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"

namespace myop::kernels::primitives {

// Writes the starts, and nothing after the last, and their number to `runs` on the device.
void find_runs(Cuda cuda, const uint64_t* keys, int64_t count, int64_t* starts, int64_t* runs);

// Returns the number of runs. `starts` has room for `count`, and is undefined after the last run. key_at(i)
// is called once for each i in order, before starts[i] can be written, so the keys may lie in `starts`.
template <class KeyAt, class Same>
int64_t find_runs(AnyCpu, const KeyAt& key_at, int64_t count, const Same& same, int64_t* starts) {
  int64_t runs = 0;
  decltype(key_at(0)) previous{};
  for (int64_t i = 0; i < count; ++i) {
    const auto key = key_at(i);
    starts[runs] = i;
    runs += i == 0 || !same(previous, key) ? 1 : 0;
    previous = key;
  }
  return runs;
}

}  // namespace myop::kernels::primitives
