// What the CUDA kernels of window attention share.
//
// Each pass gives every point one owner, which walks over the other points of its window and alone writes
// that point's results. The forward and query passes own queries, and the key pass owns keys.
#pragma once

#include <array>

#include "kernels/attention/relative_math.h"
#include "kernels/attention/window.h"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/scalar.h"

namespace myop::kernels::attention {

enum class Pass { kForward, kQuery, kKey };

// A position in window order. Its window starts `before` positions earlier, and ends `after` positions on.
struct alignas(16) Slot {
  int64_t point;
  int32_t before;
  int32_t after;
};

// See WindowAttentionArgs::done_window.
__device__ __forceinline__ bool is_done(const Slot* slots, int position, int done_window) {
  if (done_window == 0) return false;
  const Slot& slot = slots[position];
  return slot.before + slot.after == done_window && slot.before == position % done_window;
}

// Where a point lies, for the tables.
struct alignas(16) Place {
  int32_t x;
  int32_t y;
  union {
    int32_t z;
    float radius;
    double wide_radius;
  };
};

__device__ __forceinline__ Place load_place(const Place* from) {
  const uint4 bits = *reinterpret_cast<const uint4*>(from);
  Place place;
  memcpy(&place, &bits, sizeof(place));
  return place;
}

// What the backward passes know of a query's softmax.
template <class A>
struct alignas(2 * sizeof(A)) Softmax {
  A lse;
  A delta;  // the weighted mean of the gradients to its weights, which is grad_out . out
};

enum class ThirdAxis { kLinear, kRadial, kWideRadial };

struct TableGeometry {
  int32_t length;
  ThirdAxis third_axis;
  float steps_per_unit;
  double wide_steps_per_unit;
};

//                 forward      query            key
// own             q            q, grad_out      k, v
// other           k, v         k, v             q, grad_out
// own_tables      Tq, Tv       Tq, Tv           Tk
// other_tables    Tk           Tk               Tq, Tv
// results         out          grad_q           grad_k, grad_v
// table_grads                  of Tq, Tv        of Tk
struct PassArgs {
  Pass pass;
  DType dtype;
  int64_t points;
  int64_t heads;
  int64_t channels;
  bool reordered;  // whether a slot's point may differ from its position
  double scale;
  float scale_in_base_2;  // times log2(e)
  const Slot* slots;
  const Place* places;
  TableGeometry geometry;
  std::array<HeadRows, 2> own;
  std::array<HeadRows, 2> other;
  std::array<const void*, 2> own_tables;
  std::array<const void*, 2> other_tables;
  std::array<void*, 2> results;
  std::array<void*, 2> table_grads;
  int64_t partials;
  bool deterministic;
  void* lse;              // [heads, points], written by the forward pass
  const void* softmaxes;  // [heads, points], read by the other two
  const float4* packed_tables;
  int32_t done_window;  // see WindowAttentionArgs

  template <class A>
  __device__ __forceinline__ Softmax<A> softmax_at(int64_t head, int64_t position) const {
    using Two = std::conditional_t<std::is_same_v<A, float>, float2, double2>;
    const Two two = __ldg(static_cast<const Two*>(softmaxes) + head * points + position);
    return {two.x, two.y};
  }

  // How many blocks or groups of lanes share `jobs` jobs of one head. Worker w adds to partial w % partials.
  int64_t workers(int64_t jobs) const {
    return deterministic && (table_grads[0] || table_grads[1]) ? std::min(jobs, partials) : jobs;
  }
};

// The table entries of one owner's pairs.
template <Pass kPass>
struct Locator {
  static constexpr bool kFromQuery = kPass != Pass::kKey;
  Place own;
  std::array<LinearAxis<kFromQuery>, 3> axes;

  Locator() = default;
  __device__ __forceinline__ Locator(const Place& place, int32_t length)
      : own(place), axes{{{place.x, length}, {place.y, length}, {place.z, length}}} {}

  template <int kAxis, ThirdAxis kThird>
  __device__ __forceinline__ int32_t entry(const Place& other, const TableGeometry& geometry) const {
    const Place& query = kFromQuery ? own : other;
    const Place& key = kFromQuery ? other : own;
    if constexpr (kAxis < 2 || kThird == ThirdAxis::kLinear) {
      return axes[kAxis].entry(kAxis == 0 ? other.x : kAxis == 1 ? other.y : other.z);
    } else if constexpr (kThird == ThirdAxis::kRadial) {
      return radial_entry(query.radius - key.radius, geometry.steps_per_unit, geometry.length);
    } else {
      return radial_entry(query.wide_radius - key.wide_radius, geometry.wide_steps_per_unit, geometry.length);
    }
  }

  template <ThirdAxis kThird>
  __device__ __forceinline__ std::array<int32_t, 3> entries(const Place& other,
                                                            const TableGeometry& geometry) const {
    return {entry<0, kThird>(other, geometry), entry<1, kThird>(other, geometry),
            entry<2, kThird>(other, geometry)};
  }
};

template <class Body>
__device__ __forceinline__ void dispatch_third_axis(ThirdAxis third, const Body& body) {
  if (third == ThirdAxis::kLinear) return body.template operator()<ThirdAxis::kLinear>();
  if (third == ThirdAxis::kRadial) return body.template operator()<ThirdAxis::kRadial>();
  body.template operator()<ThirdAxis::kWideRadial>();
}

template <class Body>
void dispatch_pass(Pass pass, const Body& body) {
  if (pass == Pass::kForward) return body.template operator()<Pass::kForward>();
  if (pass == Pass::kQuery) return body.template operator()<Pass::kQuery>();
  body.template operator()<Pass::kKey>();
}

// The kernels. The first two work on tiles with tensor cores, and count points in 32 bits.
constexpr int kMaxTiledChannels = 128;
constexpr int64_t kMaxTiledCount = int64_t{1} << 30;

void run_plain_pass(Cuda cuda, const PassArgs& args);

bool tables_pass_fits(const PassArgs& args);  // in the device's shared memory
void run_tables_pass(Cuda cuda, const PassArgs& args);

void run_general_pass(Cuda cuda, const PassArgs& args);

}  // namespace myop::kernels::attention
