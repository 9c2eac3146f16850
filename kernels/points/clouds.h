// Sampling and searching in batches of point clouds.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/indices.h"

namespace myop::kernels::points {

// The rows that each cloud of a batch has in a flat array. Without offsets all have as many.
struct Ranges {
  int64_t batch;
  int64_t total;
  int64_t size;     // of each cloud, or with offsets a bound on the largest
  Indices offsets;  // [batch + 1], or none

  MYOP_INLINE int64_t start(int64_t cloud) const { return offsets ? offsets[cloud] : cloud * size; }
  MYOP_INLINE int64_t count(int64_t cloud) const {
    return offsets ? offsets[cloud + 1] - offsets[cloud] : size;
  }
  MYOP_INLINE int64_t cloud_of(int64_t row) const {
    return offsets ? find_segment(offsets, batch, row) : row / size;
  }
};

// Kernels count a point within its cloud. Only their results count through a ragged batch.
template <class Real>
struct Clouds {
  Ranges rows;      // at most 2^30 to a cloud, and at least one in all
  const Real* xyz;  // [total, 3]
  Indices lengths;  // [batch]: how many rows of each padded cloud are real, or none

  MYOP_INLINE const Real* points(int64_t cloud) const { return xyz + rows.start(cloud) * 3; }
  MYOP_INLINE int32_t length(int64_t cloud) const {
    return static_cast<int32_t>(lengths ? lengths[cloud] : rows.count(cloud));
  }
  MYOP_INLINE int32_t first_index(int64_t cloud) const {
    return rows.offsets ? static_cast<int32_t>(rows.offsets[cloud]) : 0;
  }
};

// Each query's k best points.
template <class Real>
struct SearchArgs {
  Clouds<Real> clouds;
  Ranges queries;
  int64_t k;
  const Real* xyz;  // [queries.total, 3]
  int64_t* index;   // [queries.total, k]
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

// `picks` is [samples.total].
template <class Backend, class Real>
void farthest_points(Backend backend, const Clouds<Real>& clouds, const Ranges& samples, int64_t* picks);

// `dist2` is like the index.
template <class Backend, class Real>
void nearest_points(Backend backend, const SearchArgs<Real>& args, Real* dist2);

template <class Backend, class Real>
void points_in_balls(Backend backend, const SearchArgs<Real>& args, Real radius2);

template <class Backend, class Real>
void knn_backward(Backend backend, const KnnBackwardArgs<Real>& args);

}  // namespace myop::kernels::points
