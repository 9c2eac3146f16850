// Where a block keeps, for each point of its cloud, the squared distance to the nearest pick so far.
//
// A store's start() and update(round) return the Candidate among the points of the calling warp.
#pragma once

#include "kernels/points/curve.cuh"
#include "kernels/points/rank.cuh"

namespace myop::kernels::points {

// The distance of a point that has been picked, or is not usable.
constexpr int kSpent = -1;

// The farthest of some points, and the distance of the next.
template <class Real>
struct Candidate {
  Position<Real> at;
  int32_t index;
  Real best;
  Real second;

  static __device__ __forceinline__ Candidate none() { return {{}, kNoPoint, kSpent, kSpent}; }
  __device__ __forceinline__ DistanceRank<Real> rank() const { return farthest_first(best, index); }

  __device__ __forceinline__ void add(const Candidate& other) {
    const Real next = max(max(second, other.second), min(best, other.best));
    if (other.rank() < rank()) *this = other;
    second = next;
  }
  __device__ __forceinline__ void add(const CloudPoint<Real>& point, Real distance) {
    add(Candidate{point.at, point.index, distance, kSpent});
  }
};

// The maximum of distances that are kSpent or at least 0.
template <class Real>
__device__ __forceinline__ Real warp_farthest(Real distance) {
  if constexpr (std::is_same_v<Real, float>) {
    return __uint_as_float(warp_min(__float_as_uint(distance) ^ INT32_MAX) ^ INT32_MAX);
  } else {
    return warp_reduce(distance, [](Real a, Real b) { return max(a, b); });
  }
}

template <class Real>
__device__ __forceinline__ Candidate<Real> warp_candidate(const Candidate<Real>& own) {
  Candidate<Real> candidate;
  candidate.best = warp_farthest(own.best);
  candidate.index = static_cast<int32_t>(warp_min(own.best == candidate.best ? own.index : kNoPoint));
  const bool here = own.index == candidate.index;
  candidate.at = shuffle(own.at, lowest_bit(ballot(here)));
  candidate.second = warp_farthest(here ? own.second : own.best);
  return candidate;
}

// The picks that were made together.
template <class Real>
struct Round {
  const CloudPoint<Real>* picks;
  int count;
  int32_t taken;  // the one that was this warp's candidate, or -1
};

template <class Real>
__device__ __forceinline__ Real first_distance(const CloudPoint<Real>& point) {
  return point.index == kNoPoint ? kSpent : kInfinity<Real>;
}

// A small cloud lies in registers, and every pick meets every point.
template <class Real, int kPerThread>
class RegisterStore {
 public:
  __device__ RegisterStore(const Real* xyz, int32_t length, int warps) {
    MYOP_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      points_[i] = CloudPoint<Real>::read(xyz, i * warps * kWarpSize + threadIdx.x, length);
      distances_[i] = first_distance(points_[i]);
    }
  }

  __device__ __forceinline__ Candidate<Real> start() const {
    Candidate<Real> candidate{points_[0].at, points_[0].index, distances_[0], kSpent};
    MYOP_UNROLL
    for (int i = 1; i < kPerThread; ++i) candidate.add(points_[i], distances_[i]);
    return warp_candidate(candidate);
  }

  __device__ __forceinline__ Candidate<Real> update(const Round<Real>& round) {
#pragma unroll 2
    for (int pick = 0; pick < round.count; ++pick) {
      const CloudPoint<Real> centre = round.picks[pick];
      MYOP_UNROLL
      for (int i = 0; i < kPerThread; ++i)
        distances_[i] = min(distances_[i], distance2(points_[i].at, centre.at));
    }
    MYOP_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      if (points_[i].index == round.taken) distances_[i] = kSpent;
    }
    return start();
  }

 private:
  std::array<CloudPoint<Real>, kPerThread> points_;
  std::array<Real, kPerThread> distances_;
};

// A run of points along the curve. A pick that is no nearer to it than its candidate's distance changes
// nothing.
template <class Real>
struct Cell {
  BoundingBox<Real> box;
  Candidate<Real> candidate;

  static __device__ __forceinline__ Cell empty() {
    return {BoundingBox<Real>::empty(), Candidate<Real>::none()};
  }

  // Each lane has a cell. For those that the picks in the mask `among` reach, the whole warp calls
  // refresh(lane, mask of picks), which returns the new candidate. True if any has changed.
  template <class Refresh>
  __device__ __forceinline__ bool update(const Round<Real>& round, uint32_t among, const Refresh& refresh) {
    uint32_t reaching = 0;
#pragma unroll 2
    for (int pick = 0; pick < round.count; ++pick) {
      if (box.gap2(CloudPoint<Real>(round.picks[pick]).at) < candidate.best) reaching |= 1U << pick;
    }
    reaching &= among;
    const uint32_t stale = ballot(reaching != 0 || candidate.index == round.taken);
    for (uint32_t left = stale; left != 0; left &= left - 1) {
      const int lane = lowest_bit(left);
      const Candidate<Real> fresh = refresh(lane, shuffle(reaching, lane));
      if (lane == lane_id()) candidate = fresh;
    }
    return stale != 0;
  }
};

// One cloud along its curve, padded to whole buckets.
template <class Real>
struct SortedCloud {
  int32_t size;
  const CloudPoint<Real>* points;
  Real* distances;
  Cell<Real>* cells;  // one for each bucket, for NestedCells only
};

// Cells that are buckets of kRows * 32 points, which a warp handles at once.
template <class Real, int kRows>
class Buckets {
 public:
  static constexpr int kSize = kRows * kWarpSize;

  __device__ Buckets(const SortedCloud<Real>& cloud, int)
      : count_(ceil_div(cloud.size, kSize)),
        points_(cloud.points + lane_id()),
        distances_(cloud.distances + lane_id()) {}

  __device__ int32_t count() const { return count_; }

  __device__ __forceinline__ Cell<Real> start(int32_t bucket) const {
    Cell<Real> cell = Cell<Real>::empty();
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int32_t slot = bucket * kSize + row * kWarpSize;
      const CloudPoint<Real> point = points_[slot];
      distances_[slot] = first_distance(point);
      cell.box.add(point);
      cell.candidate.add(point, first_distance(point));
    }
    return {warp_bounding_box(cell.box), warp_candidate(cell.candidate)};
  }

  __device__ __forceinline__ Candidate<Real> refresh(int32_t bucket, const Round<Real>& round,
                                                     uint32_t picks) const {
    std::array<CloudPoint<Real>, kRows> points;
    std::array<Real, kRows> distances;
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      points[row] = points_[bucket * kSize + row * kWarpSize];
      distances[row] = distances_[bucket * kSize + row * kWarpSize];
    }
    for (; picks != 0; picks &= picks - 1) {
      const CloudPoint<Real> centre = round.picks[lowest_bit(picks)];
      MYOP_UNROLL
      for (int row = 0; row < kRows; ++row)
        distances[row] = min(distances[row], distance2(points[row].at, centre.at));
    }
    Candidate<Real> candidate;
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (points[row].index == round.taken) distances[row] = kSpent;
      distances_[bucket * kSize + row * kWarpSize] = distances[row];
      if (row == 0) {
        candidate = {points[0].at, points[0].index, distances[0], kSpent};
      } else {
        candidate.add(points[row], distances[row]);
      }
    }
    return warp_candidate(candidate);
  }

 private:
  int32_t count_;
  const CloudPoint<Real>* points_;
  Real* distances_;
};

// Cells that are runs of buckets, for clouds with more of those than a block has threads.
template <class Real, int kRows>
class NestedCells {
 public:
  __device__ NestedCells(const SortedCloud<Real>& cloud, int warps)
      : buckets_(cloud, warps), run_(ceil_div(buckets_.count(), warps * kWarpSize)), cells_(cloud.cells) {}

  __device__ int32_t count() const { return ceil_div(buckets_.count(), run_); }

  __device__ Cell<Real> start(int32_t cell) const {
    Cell<Real> whole = Cell<Real>::empty();
    for (int32_t bucket = cell * run_; bucket < end_of(cell); ++bucket) {
      const Cell<Real> part = buckets_.start(bucket);
      // The lane that will read it.
      if (lane_id() == (bucket - cell * run_) % kWarpSize) cells_[bucket] = part;
      whole.box.add(part.box);
      whole.candidate.add(part.candidate);
    }
    return whole;
  }

  __device__ __forceinline__ Candidate<Real> refresh(int32_t cell, const Round<Real>& round,
                                                     uint32_t picks) const {
    Candidate<Real> candidate = Candidate<Real>::none();
    for (int32_t first = cell * run_; first < end_of(cell); first += kWarpSize) {
      const int32_t bucket = first + lane_id();
      Cell<Real> part = bucket < end_of(cell) ? cells_[bucket] : Cell<Real>::empty();
      const bool changed = part.update(round, picks, [&](int lane, uint32_t reaching) {
        return buckets_.refresh(first + lane, round, reaching);
      });
      if (changed && bucket < end_of(cell)) cells_[bucket].candidate = part.candidate;
      candidate.add(part.candidate);
    }
    return warp_candidate(candidate);
  }

 private:
  __device__ int32_t end_of(int32_t cell) const { return min((cell + 1) * run_, buckets_.count()); }

  Buckets<Real, kRows> buckets_;
  int32_t run_;
  Cell<Real>* cells_;
};

// Each thread holds a cell in its registers. Neighbours go to different warps, which so share a pick's work.
template <class Real, class Cells, int kWarps>
class CellStore {
 public:
  __device__ explicit CellStore(const SortedCloud<Real>& cloud) : cells_(cloud, kWarps) {}

  __device__ __forceinline__ Candidate<Real> start() {
    for (int lane = 0; lane < kWarpSize && cell_of(lane) < cells_.count(); ++lane) {
      const Cell<Real> cell = cells_.start(cell_of(lane));
      if (lane == lane_id()) own_ = cell;
    }
    return warp_candidate(own_.candidate);
  }

  __device__ __forceinline__ Candidate<Real> update(const Round<Real>& round) {
    own_.update(round, UINT32_MAX,
                [&](int lane, uint32_t picks) { return cells_.refresh(cell_of(lane), round, picks); });
    return warp_candidate(own_.candidate);
  }

 private:
  static __device__ int32_t cell_of(int lane) { return lane * kWarps + warp_id(); }

  Cells cells_;
  Cell<Real> own_ = Cell<Real>::empty();
};

}  // namespace myop::kernels::points
