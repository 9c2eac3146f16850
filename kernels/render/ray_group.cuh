// Which samples a warp takes. As a rule it owns a few consecutive rays, one to a lane. Two cases would leave
// one warp with far more than its share:
//
// - Long rays lie together among many short ones. A helper warp for each window of samples then takes over
//   the rays of such a group that start in its window.
// - There are few rays. Each is then cut into pieces, and the kernel runs once more for each of its scans
//   along a ray: pass i finds what each piece adds to scan i, and later passes start from the sum.
#pragma once

#include "kernels/common/cuda/fail.cuh"
#include "kernels/primitives/find_segments.cuh"
#include "kernels/render/composite.h"

namespace myop::kernels::render {

constexpr int kPerLane = 4;
constexpr int kPerStep = kPerLane * kWarpSize;
constexpr int kPackedWarps = 4;
constexpr int kPackedThreads = kPackedWarps * kWarpSize;

// What a kernel hands from one piece of a ray to the others.
struct Carries {
  int scans;
  int sums;  // over a whole ray
};

struct Schedule {
  int rays_per_warp = 1;
  int helpers = 0;  // they come first in the grid
  int window_shift = 0;
  int pieces = 1;  // of each ray
  int pass = 0;
  int scans = 0;
  double* carries = nullptr;  // [rays, scans + sums, pieces]
  int slots = 0;              // the middle size
};

// Calls kernel(args..., Schedule), or its variant for rays that are cut, which takes more registers.
template <class A, class Kernel, class... Args>
void launch_on_rays(Cuda cuda, const PackedRays<A>& packed, Carries carries, Kernel kernel, Kernel of_pieces,
                    const Args&... args) {
  constexpr int64_t kMaxShares = 1024;  // windows, or pieces of a ray
  constexpr int64_t kMinSamplesToCut = 1 << 17;
  constexpr int64_t kMinPieces = 8;
  constexpr int64_t kMinWindow = 4096;
  constexpr int kMinRaysToShare = 4;
  // A warp's last step is half empty, so it should have several; but few rays should fill the GPU.
  constexpr int64_t kSamplesPerWarp = 4 * kPerStep;
  const int64_t all_warps = 32 * multiprocessors();
  const auto launch = [&](Kernel chosen, int64_t warps, const Schedule& schedule) {
    chosen<<<blocks_for(warps, kPackedWarps), kPackedThreads, 0, cuda.stream>>>(args..., schedule);
  };

  Schedule schedule;
  const int64_t pieces = std::min({all_warps / packed.rays, packed.samples / kMinWindow, kMaxShares});
  if (packed.samples >= kMinSamplesToCut && pieces >= kMinPieces) {
    schedule = {
        .pieces = static_cast<int>(pieces), .scans = carries.scans, .slots = carries.scans + carries.sums};
    schedule.carries = cuda.workspace.take<double>(packed.rays * schedule.slots * pieces);
    for (; schedule.pass <= carries.scans + (carries.sums > 0 ? 1 : 0); ++schedule.pass)
      launch(of_pieces, packed.rays * pieces, schedule);
    return;
  }
  schedule.rays_per_warp = static_cast<int>(std::clamp<int64_t>(
      std::min(kSamplesPerWarp * packed.rays / (packed.samples + 1), ceil_div(packed.rays, all_warps)), 1,
      kWarpSize));
  if (schedule.rays_per_warp >= kMinRaysToShare && packed.samples > 2 * kMinWindow) {
    schedule.window_shift = std::bit_width<uint64_t>(std::max(packed.samples / kMaxShares, kMinWindow - 1));
    schedule.helpers = static_cast<int>((packed.samples - 1) >> schedule.window_shift);
  }
  launch(kernel, schedule.helpers + ceil_div<int64_t>(packed.rays, schedule.rays_per_warp), schedule);
}

class RayGroup {
 public:
  int lane;
  int64_t ray;
  bool owns;        // whether this lane has a ray
  int64_t first;    // of its samples
  int64_t last;     // one past them
  int64_t begin;    // of the warp's samples
  int64_t end;      // one past them
  int64_t samples;  // of all rays
  bool is_cut;      // whether this is a piece of a ray, which the compiler knows

  template <class A>
  __device__ RayGroup(const PackedRays<A>& packed, const Schedule& schedule, bool cut,
                      const char* bad_offsets)
      : lane(lane_id()), samples(packed.samples), is_cut(cut), schedule_(schedule), rays_(packed.rays) {
    const int64_t window = !is_cut && warp() < schedule.helpers ? warp() + 1 : 0;
    int64_t group = is_cut ? cut_ray() : warp() - schedule.helpers;
    if (window > 0) {
      group = primitives::warp_find_segment(packed.offsets, packed.rays, window << schedule.window_shift) /
              schedule.rays_per_warp;
    }
    const int64_t first_ray = min(group * schedule.rays_per_warp, packed.rays);
    const int64_t end_ray = min(first_ray + schedule.rays_per_warp, packed.rays);
    ray = first_ray + lane;
    owns = ray < end_ray;
    first = packed.offsets[min(ray, end_ray)];
    last = packed.offsets[min(ray + 1, end_ray)];
    const bool valid = 0 <= first && first <= last && last <= samples && (ray > 0 || first == 0) &&
                       (ray + 1 < packed.rays || !owns || last == samples);
    if (!__all_sync(kFullMask, valid)) {
      if (!valid) fail(bad_offsets);
      first = last = 0;
    }
    begin = __shfl_sync(kFullMask, first, 0);
    end = __shfl_sync(kFullMask, last, kWarpSize - 1);
    if (is_cut) {
      keep_piece();
    } else if (window > 0 || is_shared()) {
      keep_window(window);
    }
  }

  // What the earlier pieces, in the order of a scan, hand to this one. Each turns the state into state *
  // factor + term, which come from the given scans. Without one, the factor is 1 or the term 0.
  template <bool kReverse>
  __device__ double carried(int terms, int factors = -1, double state = 0) const {
    if (!is_cut || schedule_.pass <= max(terms, factors) || begin == end) return state;
    const int count = kReverse ? schedule_.pieces - 1 - piece() : piece();
    for (int i = 0; i < count; ++i) {
      const int other = kReverse ? schedule_.pieces - 1 - i : i;
      if (factors >= 0) state *= slot(factors)[other];
      if (terms >= 0) state += slot(terms)[other];
    }
    return state;
  }

  // Whether this pass ends with that scan, whose result it then gives to hand_on().
  __device__ bool stops_at(int scan) const { return is_cut && schedule_.pass == scan; }

  __device__ void hand_on(int scan, double result) const {
    if (owns) slot(scan)[piece()] = result;
  }

  // Stores sum number `which` of the lane's ray, given that over the warp's samples.
  template <class A>
  __device__ void store_sum(int which, A* array, int64_t index, A sum) const {
    if (is_cut) {
      if (schedule_.pass == schedule_.scans) return hand_on(schedule_.scans + which, sum);
      if (piece() > 0 || cut_ray() >= rays_) return;
      double total = 0;
      for (int i = lane; i < schedule_.pieces; i += kWarpSize) total += slot(schedule_.scans + which)[i];
      sum = static_cast<A>(warp_reduce(total, [](double a, double b) { return a + b; }));
    }
    if (owns) array[index] = sum;
  }

 private:
  __device__ static int64_t warp() { return global_thread() / kWarpSize; }
  __device__ int cut_ray() const { return static_cast<int>(warp()) / schedule_.pieces; }
  __device__ int piece() const { return static_cast<int>(warp()) % schedule_.pieces; }
  __device__ double* slot(int which) const {
    return schedule_.carries + (cut_ray() * schedule_.slots + which) * schedule_.pieces;
  }

  // Pieces are whole steps, so that a scan ends exactly where the next begins.
  __device__ void keep_piece() {
    const int64_t lowest = begin & -kPerLane;
    const int64_t size = ceil_div<int64_t>(end - lowest, schedule_.pieces * kPerStep) * kPerStep;
    const int64_t stop = min(lowest + (piece() + 1) * size, end);
    begin = max(lowest + piece() * size, begin);
    end = schedule_.pass > schedule_.scans ? begin : max(stop, begin);
  }

  __device__ bool is_shared() const {
    return schedule_.helpers > 0 && end - begin > int64_t{2} << schedule_.window_shift;
  }

  // The group's own warp, which gives 0, keeps the rays of its first window.
  __device__ void keep_window(int64_t window) {
    const int64_t start = min(first, end - 1) >> schedule_.window_shift;
    owns = owns && is_shared() && window == (start == begin >> schedule_.window_shift ? 0 : start);
    const uint32_t kept = ballot(owns);
    if (!owns) last = first;
    begin = __shfl_sync(kFullMask, first, kept == 0 ? 0 : lowest_bit(kept));
    end = __shfl_sync(kFullMask, last, kept == 0 ? 0 : kWarpSize - 1 - __clz(kept));
  }

  const Schedule& schedule_;
  int64_t rays_;
};

}  // namespace myop::kernels::render
