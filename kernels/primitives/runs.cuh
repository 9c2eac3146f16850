// The CUDA form of find_runs in runs.h, for any kind of key.
#pragma once

#include "kernels/primitives/cub.cuh"

namespace myop::kernels::primitives {

template <class Key, class Same>
struct StartsRun {
  const Key* keys;
  Same same;

  __device__ bool operator()(int64_t i) const { return i == 0 || !same(keys[i - 1], keys[i]); }
};

template <class Key, class Same>
void find_runs(Cuda cuda, const Key* keys, int64_t count, Same same, int64_t* starts, int64_t* runs) {
  cub_select(cuda, count, StartsRun<Key, Same>{keys, same}, starts, runs);
}

}  // namespace myop::kernels::primitives
