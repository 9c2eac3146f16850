// Where a block keeps, for each point of its cloud, the squared distance to the nearest pick so far.
//
// A store's start() and update(round) return the Lead among the points of the calling warp.
#pragma once

#include "kernels/points/curve.cuh"
#include "kernels/points/rank.cuh"

namespace myop::kernels {

// The distance of a point that has been picked, or is not usable.
constexpr int kSpent = -1;

// The farthest of some points, and the distance of the next.
template <class Real>
struct Lead {
  Position<Real> at;
  int32_t index;
  Real best;
  Real second;

  static __device__ __forceinline__ Lead none() { return {{}, kNoPoint, kSpent, kSpent}; }
  __device__ __forceinline__ DistanceRank<Real> rank() const { return farthest_first(best, index); }

  __device__ __forceinline__ void add(const Lead& other) {
    const Real next = max(max(second, other.second), min(best, other.best));
    if (other.rank() < rank()) *this = other;
    second = next;
  }
  __device__ __forceinline__ void add(const CloudPoint<Real>& point, Real distance) {
    add(Lead{point.at, point.index, distance, kSpent});
  }
};

// The greatest of distances that are kSpent or at least 0.
template <class Real>
__device__ __forceinline__ Real warp_farthest(Real distance) {
  if constexpr (std::is_same_v<Real, float>) {
    return __uint_as_float(warp_min(__float_as_uint(distance) ^ INT32_MAX) ^ INT32_MAX);
  } else {
    return warp_reduce(distance, [](Real a, Real b) { return max(a, b); });
  }
}

template <class Real>
__device__ __forceinline__ Lead<Real> warp_lead(const Lead<Real>& own) {
  Lead<Real> lead;
  lead.best = warp_farthest(own.best);
  lead.index = static_cast<int32_t>(warp_min(own.best == lead.best ? own.index : kNoPoint));
  const bool here = own.index == lead.index;
  lead.at = from_lane(own.at, lowest_bit(lanes_where(here)));
  lead.second = warp_farthest(here ? own.second : own.best);
  return lead;
}

// The picks that were made together.
template <class Real>
struct Round {
  const CloudPoint<Real>* picks;
  int count;
  int32_t taken;  // the one that was this warp's lead, or -1
};

template <class Real>
__device__ __forceinline__ Real first_distance(const CloudPoint<Real>& point) {
  return point.index == kNoPoint ? kSpent : kFarAway<Real>;
}

// A small cloud lies in registers, and every pick meets every point.
template <class Real, int kPerThread>
class RegisterStore {
 public:
  using Args = Clouds<Real>;

  __device__ RegisterStore(const Args& clouds, int64_t cloud) {
    MYOP_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      points_[i] =
          CloudPoint<Real>::read(clouds.points(cloud), i * blockDim.x + threadIdx.x, clouds.length(cloud));
      distances_[i] = first_distance(points_[i]);
    }
  }

  __device__ __forceinline__ Lead<Real> start() const {
    Lead<Real> lead{points_[0].at, points_[0].index, distances_[0], kSpent};
    MYOP_UNROLL
    for (int i = 1; i < kPerThread; ++i) lead.add(points_[i], distances_[i]);
    return warp_lead(lead);
  }

  __device__ __forceinline__ Lead<Real> update(const Round<Real>& round) {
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

// A run of points along the curve. A pick that is no nearer to it than its lead's distance changes nothing.
template <class Real>
struct Cell {
  Region<Real> region;
  Lead<Real> lead;

  static __device__ __forceinline__ Cell empty() { return {Region<Real>::empty(), Lead<Real>::none()}; }

  // Each lane has a cell. For those that the picks in the mask `among` reach, the whole warp calls
  // refresh(lane, mask of picks), which returns the new lead. True if any has changed.
  template <class Refresh>
  __device__ __forceinline__ bool update(const Round<Real>& round, uint32_t among, const Refresh& refresh) {
    uint32_t reaching = 0;
#pragma unroll 2
    for (int pick = 0; pick < round.count; ++pick) {
      if (region.gap2(CloudPoint<Real>(round.picks[pick]).at) < lead.best) reaching |= 1U << pick;
    }
    reaching &= among;
    const uint32_t stale = lanes_where(reaching != 0 || lead.index == round.taken);
    for (uint32_t left = stale; left != 0; left &= left - 1) {
      const int lane = lowest_bit(left);
      const Lead<Real> fresh = refresh(lane, from_lane(reaching, lane));
      if (lane == this_lane()) lead = fresh;
    }
    return stale != 0;
  }
};

template <class Real>
struct SortedClouds {
  int32_t buckets;                 // of each cloud
  const CloudPoint<Real>* points;  // [batch, buckets * the size of one]
  Real* distances;                 // likewise
  Cell<Real>* cells;               // [batch, buckets], for NestedCells only
};

// Cells that are buckets of kRows * 32 points, which a warp handles at once.
template <class Real, int kRows>
class Buckets {
 public:
  static constexpr int kSize = kRows * kWarpSize;

  __device__ Buckets(const SortedClouds<Real>& clouds, int64_t cloud)
      : count_(clouds.buckets),
        points_(clouds.points + cloud * count_ * kSize + this_lane()),
        distances_(clouds.distances + cloud * count_ * kSize + this_lane()) {}

  __device__ int32_t count() const { return count_; }

  __device__ __forceinline__ Cell<Real> start(int32_t bucket) const {
    Cell<Real> cell = Cell<Real>::empty();
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int32_t slot = bucket * kSize + row * kWarpSize;
      const CloudPoint<Real> point = points_[slot];
      distances_[slot] = first_distance(point);
      cell.region.add(point);
      cell.lead.add(point, first_distance(point));
    }
    return {warp_region(cell.region), warp_lead(cell.lead)};
  }

  __device__ __forceinline__ Lead<Real> refresh(int32_t bucket, const Round<Real>& round,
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
    Lead<Real> lead;
    MYOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (points[row].index == round.taken) distances[row] = kSpent;
      distances_[bucket * kSize + row * kWarpSize] = distances[row];
      if (row == 0) {
        lead = {points[0].at, points[0].index, distances[0], kSpent};
      } else {
        lead.add(points[row], distances[row]);
      }
    }
    return warp_lead(lead);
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
  __device__ NestedCells(const SortedClouds<Real>& clouds, int64_t cloud)
      : buckets_(clouds, cloud),
        run_(ceil_div<int32_t>(clouds.buckets, blockDim.x)),
        cells_(clouds.cells + cloud * clouds.buckets) {}

  __device__ int32_t count() const { return ceil_div(buckets_.count(), run_); }

  __device__ Cell<Real> start(int32_t cell) const {
    Cell<Real> whole = Cell<Real>::empty();
    for (int32_t bucket = cell * run_; bucket < end_of(cell); ++bucket) {
      const Cell<Real> part = buckets_.start(bucket);
      // The lane that will read it.
      if (this_lane() == (bucket - cell * run_) % kWarpSize) cells_[bucket] = part;
      whole.region.add(part.region);
      whole.lead.add(part.lead);
    }
    return whole;
  }

  __device__ __forceinline__ Lead<Real> refresh(int32_t cell, const Round<Real>& round,
                                                uint32_t picks) const {
    Lead<Real> lead = Lead<Real>::none();
    for (int32_t first = cell * run_; first < end_of(cell); first += kWarpSize) {
      const int32_t bucket = first + this_lane();
      Cell<Real> part = bucket < end_of(cell) ? cells_[bucket] : Cell<Real>::empty();
      const bool changed = part.update(round, picks, [&](int lane, uint32_t reaching) {
        return buckets_.refresh(first + lane, round, reaching);
      });
      if (changed && bucket < end_of(cell)) cells_[bucket].lead = part.lead;
      lead.add(part.lead);
    }
    return warp_lead(lead);
  }

 private:
  __device__ int32_t end_of(int32_t cell) const { return min((cell + 1) * run_, buckets_.count()); }

  Buckets<Real, kRows> buckets_;
  int32_t run_;
  Cell<Real>* cells_;
};

// Each thread holds a cell in its registers. Neighbours go to different warps, which so share a pick's work.
template <class Real, class Cells>
class CellStore {
 public:
  using Args = SortedClouds<Real>;

  __device__ CellStore(const Args& clouds, int64_t cloud) : cells_(clouds, cloud) {}

  __device__ __forceinline__ Lead<Real> start() {
    for (int lane = 0; lane < kWarpSize && cell_of(lane) < cells_.count(); ++lane) {
      const Cell<Real> cell = cells_.start(cell_of(lane));
      if (lane == this_lane()) own_ = cell;
    }
    return warp_lead(own_.lead);
  }

  __device__ __forceinline__ Lead<Real> update(const Round<Real>& round) {
    own_.update(round, UINT32_MAX,
                [&](int lane, uint32_t picks) { return cells_.refresh(cell_of(lane), round, picks); });
    return warp_lead(own_.lead);
  }

 private:
  static __device__ int32_t cell_of(int lane) { return lane * (blockDim.x / kWarpSize) + this_warp(); }

  Cells cells_;
  Cell<Real> own_ = Cell<Real>::empty();
};

}  // namespace myop::kernels
