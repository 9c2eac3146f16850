// What the two tensor-core kernels share. Both cut the points, in window order, into tiles of a fixed size
// whatever the windows, and mask the pairs that span two windows.
#pragma once

#include <numbers>

#include "kernels/attention/window_pass.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/gemm/fragment.cuh"

namespace myop::kernels::attention {

using gemm::Fragment;
using gemm::fragment_column;
using gemm::fragment_row;
using gemm::kFragmentSize;
using gemm::MmaAccumulator;
using gemm::narrow;
using gemm::Quad;
using gemm::Tf32x3;

// Scores are kept in base 2, whose exponential is one instruction.
constexpr float kLog2E = std::numbers::log2e_v<float>;
constexpr float kLn2 = std::numbers::ln2_v<float>;

// Tells the compiler that all lanes agree, so that it can use uniform registers and branches.
__device__ __forceinline__ int uniform(int value) {
  return __shfl_sync(kFullMask, value, 0);
}

// Positions are relative to the tile's first.
struct alignas(8) Range {
  int begin;
  int end;

  __device__ __forceinline__ bool holds(int position) const {
    return static_cast<unsigned>(position - begin) < static_cast<unsigned>(end - begin);
  }
};

// Some consecutive points of a tile, and all the points of their windows.
struct Part {
  int first;  // the tile's position
  Range owners;
  Range others;
  bool may_refuse;
};

// Calls attend(part) until every owner of a tile is done. A masked pair has weight 0, but 0 times NaN would
// still carry one window's NaN into the next. So where windows share a tile, `attend` refuses results that
// are not finite by returning false, and then gets the windows one at a time.
template <int kSize, class Attend>
__device__ __forceinline__ void attend_to_tile(const PassArgs& args, int first, const Attend& attend) {
  constexpr int kWholeTile = -1;
  for (int next = kWholeTile; next < kSize;) {
    // Whatever the compiler moved out of this loop, which hardly ever repeats, would take registers.
    ptx::opaque(first);
    ptx::opaque(next);
    const int count = min(static_cast<int>(args.points) - first, kSize);
    const int begin = max(next, 0);
    // One load serves both ends of the tile, and brings the owners' points into L1.
    const int own = min(static_cast<int>(threadIdx.x % kSize), count - 1);
    const int2 window = __ldg(reinterpret_cast<const int2*>(&args.slots[first + own].before));
    const int window_end = __shfl_sync(kFullMask, own + window.y, begin);
    const int tile_end = __shfl_sync(kFullMask, own + window.y, kSize - 1);
    const Range others{__shfl_sync(kFullMask, own - window.x, begin),
                       next == kWholeTile ? tile_end : window_end};
    const Range owners{begin, min(count, others.end)};
    const bool done = attend(Part{first, owners, others, window_end < owners.end});
    next = !done ? 0 : first + owners.end == args.points ? kSize : owners.end;
  }
}

// Reads one head of an input: a lane's four channels of every sixteen, and zeros past a row's end.
template <class T, int kHeadTiles>
class RowReader {
  using Word = Bits<sizeof(Quad<T>)>;

 public:
  __device__ __forceinline__ RowReader(const PassArgs& args, const HeadRows& input, int head)
      : start_(reinterpret_cast<const std::byte*>(input.row<T>(0, head) + fragment_column())),
        stride_(static_cast<uint32_t>(input.point_stride * sizeof(T))),
        channels_left_(static_cast<int>(args.channels) - fragment_column()) {
    // Keeps the compiler from working out the start again for every row.
    ptx::opaque(start_);
  }

  __device__ __forceinline__ std::array<Quad<T>, kHeadTiles> row(uint32_t point) const {
    const auto* words = reinterpret_cast<const Word*>(start_ + uint64_t{point} * stride_);
    std::array<Quad<T>, kHeadTiles> quads;
    MYOP_UNROLL
    for (int d = 0; d < kHeadTiles; ++d) {
      Word word{};
      if (d * kFragmentSize < channels_left_) word = __ldg(words + d * kFragmentSize / 4);
      memcpy(&quads[d], &word, sizeof(word));
    }
    return quads;
  }

  // Sixteen rows, of which the lane has those of `points`.
  __device__ __forceinline__ std::array<Fragment<T>, kHeadTiles> fragments(
      const std::array<uint32_t, 2>& points) const {
    const std::array rows{row(points[0]), row(points[1])};
    std::array<Fragment<T>, kHeadTiles> fragments;
    MYOP_UNROLL
    for (int d = 0; d < kHeadTiles; ++d) fragments[d] = {rows[0][d], rows[1][d]};
    return fragments;
  }

 private:
  const std::byte* start_;
  uint32_t stride_;
  int channels_left_;
};

__device__ __forceinline__ uint32_t point_at(const PassArgs& args, int position) {
  return __ldg(reinterpret_cast<const uint32_t*>(&args.slots[position].point));
}

template <class T>
__device__ __forceinline__ void store_quad(const PassArgs& args, void* result, uint32_t point, int head,
                                           int channel, const Quad<float>& quad) {
  const int channels = static_cast<int>(args.channels);
  T* row = static_cast<T*>(result) + (uint64_t{point} * static_cast<uint32_t>(args.heads) + head) * channels;
  if (channels % 4 == 0) {
    if (channel < channels) store_pack(row + channel, std::array{quad[0], quad[1], quad[2], quad[3]});
  } else {
    MYOP_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (channel + i < channels) row[channel + i] = cast<T>(quad[i]);
    }
  }
}

// How many fragments cover a row: a power of two.
constexpr int head_tiles(int64_t channels) {
  return static_cast<int>(std::bit_ceil(static_cast<uint32_t>(ceil_div<int64_t>(channels, kFragmentSize))));
}

// Calls `body`, a lambda of the form []<class T, int kDepth, Pass kPass>() {...}.
template <class Body>
void dispatch_tiled(const PassArgs& args, const Body& body) {
  dispatch_floating(args.dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      dispatch_pass(args.pass, [&]<Pass kPass>() {
        dispatch_width<head_tiles(kMaxTiledChannels)>(head_tiles(args.channels), [&]<int kHeadTiles>() {
          body.template operator()<T, kHeadTiles, kPass>();
        });
      });
    }
  });
}

}  // namespace myop::kernels::attention
