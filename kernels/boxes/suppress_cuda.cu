// One kernel runs the whole greedy pass, in rounds. A round takes the next 1,024 boxes that are still alive,
// settles which of them stay, and lets those remove all later boxes that they overlap. So a box that has gone
// costs nothing more, and the only mask is that of one round.
#include <cooperative_groups.h>

#include "kernels/boxes/overlap_math.h"
#include "kernels/boxes/shapes.cuh"
#include "kernels/boxes/suppress.h"
#include "kernels/primitives/sort.h"

namespace myop::kernels::boxes {
namespace {

constexpr int kMembers = kWarpSize * kWarpSize;  // of a round, and the threads of a block
constexpr int kFlagsPerWord = 8;

// Boxes are named by their place in the order of the scores.
template <class Shape>
struct Pass {
  using Real = typename Shape::Scalar;

  SuppressArgs<Real> args;
  const int32_t* order;
  PreparedBoxes<Shape> boxes;
  uint8_t* alive;  // [count], padded with zeros to whole words
  uint32_t* mask;  // [kMembers, 32]: bit s of word w says whether member 32 s + w would remove this one

  __device__ int64_t label(int32_t box) const { return args.labels[order[box]]; }
};

// A block's copy of the members of a round, or of those that stay.
template <class Shape>
struct Members {
  using Real = typename Shape::Scalar;

  std::array<int32_t, kMembers> boxes;
  std::array<Rectangle<Real>, kMembers> aabbs;

  // The warp compares a box with the first `count`, 32 near ones at a time. It calls stop(pair, whether that
  // member removes the box), where the member is 32 * pair.bit + pair.lane.
  template <class Stop>
  __device__ __forceinline__ bool compare(const Pass<Shape>& pass, int32_t box, int count,
                                          const Stop& stop) const {
    const Shape own = pass.boxes.shapes[box];
    uint32_t near =
        near_among(Rectangle<Real>(pass.boxes.aabbs[box]), aabbs.data(), lane_id(), kWarpSize, count);
    if (pass.args.labels) {
      const int64_t label = pass.label(box);
      for (uint32_t left = near; left != 0; left &= left - 1) {
        if (pass.label(boxes[lowest_bit(left) * kWarpSize + lane_id()]) != label)
          near ^= 1U << lowest_bit(left);
      }
    }
    return deal_out(near, [&](const NearPair& pair) {
      return stop(pair, pair.exists && iou(Shape(pass.boxes.shapes[boxes[pair.bit * kWarpSize + pair.lane]]),
                                           own) > pass.args.threshold);
    });
  }

  __device__ __forceinline__ bool any_removes(const Pass<Shape>& pass, int32_t box, int count) const {
    return compare(pass, box, count, [](const NearPair&, bool removes) { return ballot(removes) != 0; });
  }

  // This lane's word of a member's row of the mask.
  __device__ __forceinline__ uint32_t mask_of(const Pass<Shape>& pass, int member) const {
    uint32_t mask = 0;
    compare(pass, boxes[member], member, [&](const NearPair& pair, bool removes) {
      for (uint32_t left = ballot(removes); left != 0; left &= left - 1) {
        const int suppressor = shuffle(pair.bit * kWarpSize + pair.lane, lowest_bit(left));
        if (suppressor % kWarpSize == lane_id()) mask |= 1U << suppressor / kWarpSize;
      }
      return false;
    });
    return mask;
  }

  // Takes the boxes that are alive from `first` on, and returns how many.
  __device__ __forceinline__ int gather(const Pass<Shape>& pass, int32_t first) {
    int count = 0;
    const int32_t words = ceil_div(pass.args.count, kFlagsPerWord);
    for (int32_t start = first / kFlagsPerWord; start < words && count < kMembers; start += kMembers) {
      const int32_t word = start + threadIdx.x;
      uint64_t flags = word < words ? reinterpret_cast<const uint64_t*>(pass.alive)[word] : 0;
      if (word == first / kFlagsPerWord) flags &= UINT64_MAX << first % kFlagsPerWord * 8;
      const auto scan = primitives::block_scan(__popcll(flags));
      for (int place = count + scan.start; flags != 0 && place < kMembers; flags &= flags - 1) {
        boxes[place++] = word * kFlagsPerWord + (__ffsll(static_cast<int64_t>(flags)) - 1) / 8;
      }
      count += scan.total;
    }
    count = min(count, kMembers);
    __syncthreads();
    if (threadIdx.x < count) aabbs[threadIdx.x] = pass.boxes.aabbs[boxes[threadIdx.x]];
    __syncthreads();
    return count;
  }

  // Keeps the members that no staying member removes, and returns how many. Asked of all at once, again and
  // again, this settles one more link of each chain a time, on the greedy result (Zheng et al. 2021).
  __device__ __forceinline__ int settle(const Pass<Shape>& pass, int count) {
    __shared__ __align__(16) uint32_t staying[kWarpSize];  // laid out like a row of the mask
    const int member = lane_id() * kWarpSize + warp_id();
    std::array<uint4, kWarpSize / 4> mask{};
    MYOP_UNROLL
    for (int i = 0; i < mask.size(); ++i) {
      if (member < count) mask[i] = reinterpret_cast<const uint4*>(pass.mask + member * kWarpSize)[i];
    }
    bool stays = member < count;
    for (bool changed = true; changed;) {
      const uint32_t word = ballot(stays);
      if (lane_id() == 0) staying[warp_id()] = word;
      __syncthreads();
      uint32_t removed = 0;
      MYOP_UNROLL
      for (int i = 0; i < mask.size(); ++i) {
        const uint4 words = reinterpret_cast<const uint4*>(staying)[i];
        removed |=
            (mask[i].x & words.x) | (mask[i].y & words.y) | (mask[i].z & words.z) | (mask[i].w & words.w);
      }
      const bool before = stays;
      stays = member < count && removed == 0;
      changed = __syncthreads_or(stays != before);
    }

    stays = staying[lane_id()] >> warp_id() & 1;  // now of member threadIdx.x
    const int32_t box = stays ? boxes[threadIdx.x] : 0;
    const Rectangle<Real> aabb = stays ? aabbs[threadIdx.x] : Rectangle<Real>{};
    const auto scan = primitives::block_scan(stays);
    if (stays) {
      boxes[scan.start] = box;
      aabbs[scan.start] = aabb;
    }
    __syncthreads();
    return scan.total;
  }
};

// Every block gathers and settles for itself, which is quicker than waiting for one to do so.
template <class Shape>
__global__ void __launch_bounds__(kMembers) suppress_kernel(const __grid_constant__ Pass<Shape> pass) {
  __shared__ Members<Shape> members;
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  const int warps = gridDim.x * kWarpSize;
  const int warp = warp_id() * gridDim.x + blockIdx.x;
  const int32_t count = pass.args.count;
  int32_t kept = 0;
  for (int32_t next = 0;;) {
    const int entered = members.gather(pass, next);
    if (entered == 0) break;
    next = entered < kMembers ? count : members.boxes[kMembers - 1] + 1;
    for (int member = warp; member < entered; member += warps) {
      pass.mask[member * kWarpSize + lane_id()] = members.mask_of(pass, member);
    }
    grid.sync();

    const int stayed = members.settle(pass, entered);
    if (blockIdx.x == 0 && threadIdx.x < stayed)
      pass.args.kept[kept + threadIdx.x] = pass.order[members.boxes[threadIdx.x]];
    kept += stayed;
    if (next == count) break;
    for (int32_t first = next + warp; first < count; first += kWarpSize * warps) {
      const int32_t own = first + lane_id() * warps;
      for (uint32_t left = ballot(own < count && pass.alive[own]); left != 0; left &= left - 1) {
        const int32_t box = first + lowest_bit(left) * warps;
        if (members.any_removes(pass, box, stayed) && box == own) pass.alive[box] = 0;
      }
    }
    grid.sync();
  }
  if (global_thread() == 0) pass.args.kept[count] = kept;
}

__global__ void score_keys_kernel(Scores scores, int32_t count, uint64_t* keys, int32_t* order,
                                  uint8_t* alive) {
  const auto i = static_cast<int32_t>(global_thread());
  if (i < ceil_div(count, kFlagsPerWord) * kFlagsPerWord) alive[i] = i < count;
  if (i >= count) return;
  keys[i] = scores.key(i);
  order[i] = i;
}

template <class Shape, class Real>
void suppress_shapes(Cuda cuda, const SuppressArgs<Real>& args) {
  Pass<Shape> pass{.args = args,
                   .alive = cuda.workspace.take<uint8_t>(args.count + kFlagsPerWord),
                   .mask = cuda.workspace.take<uint32_t>(kMembers * kWarpSize)};
  auto* keys = cuda.workspace.take<uint64_t>(args.count);
  auto* unsorted = cuda.workspace.take<int32_t>(args.count);
  score_keys_kernel<<<blocks_for(args.count, kBlockSize), kBlockSize, 0, cuda.stream>>>(
      args.scores, args.count, keys, unsorted, pass.alive);
  pass.order = primitives::sort_by_key(cuda, {keys, unsorted}, args.count, args.scores.key_bits()).values;
  pass.boxes = prepare_boxes<Shape>(cuda, args.boxes, pass.order, args.count, args.kind == BoxKind::kBev);

  constexpr int64_t kMinBoxesPerBlock = 8;
  const int64_t blocks = std::min(multiprocessors(), ceil_div<int64_t>(args.count, kMinBoxesPerBlock));
  launch_cooperative(cuda, suppress_kernel<Shape>, blocks, kMembers, pass);
}

}  // namespace

template <class Backend, class Real>
void suppress(Backend cuda, const SuppressArgs<Real>& args) {
  if (args.kind == BoxKind::kRectangle) return suppress_shapes<Rectangle<Real>>(cuda, args);
  suppress_shapes<Cuboid<Real>>(cuda, args);
}

template void suppress(Cuda, const SuppressArgs<float>&);
template void suppress(Cuda, const SuppressArgs<double>&);

}  // namespace myop::kernels::boxes
