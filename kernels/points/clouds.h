// Sampling and searching in batches of point clouds.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/indices.h"

namespace myop::kernels::points {

template <class Real>
struct Clouds {
  int64_t batch;
  int32_t size;     // from 1 to 2^30
  const Real* xyz;  // [batch, size, 3]
  Indices lengths;  // [batch] within [0, size], or none

  MYOP_INLINE const Real* points(int64_t cloud) const { return xyz + cloud * size * 3; }
  MYOP_INLINE int32_t length(int64_t cloud) const {
    return lengths ? static_cast<int32_t>(lengths[cloud]) : size;
  }
};

// Each query's k best points.
template <class Real>
struct SearchArgs {
  Clouds<Real> clouds;
  int64_t queries;  // of each cloud
  int64_t k;
  const Real* xyz;  // [batch, queries, 3]
  int64_t* index;   // [batch, queries, k]
};

template <class Real>
struct KnnBackwardArgs {
  int64_t size;     // of each cloud
  int64_t queries;  // likewise
  int64_t k;
  int64_t batch;
  const Real* points;   // [batch, size, 3]
  const Real* xyz;      // [batch, queries, 3]
  Indices index;        // [batch, queries, k]
  const Real* grad;     // [batch, queries, k]
  Real* to_queries;     // [batch, queries, 3]
  Real* to_neighbours;  // [batch, queries, k, 3], or null
};

// `picks` is [batch, count].
template <class Backend, class Real>
void farthest_points(Backend backend, const Clouds<Real>& clouds, int64_t count, int64_t* picks);

// `dist2` is like the index.
template <class Backend, class Real>
void nearest_points(Backend backend, const SearchArgs<Real>& args, Real* dist2);

template <class Backend, class Real>
void points_in_balls(Backend backend, const SearchArgs<Real>& args, Real radius2);

template <class Backend, class Real>
void knn_backward(Backend backend, const KnnBackwardArgs<Real>& args);

}  // namespace myop::kernels::points
