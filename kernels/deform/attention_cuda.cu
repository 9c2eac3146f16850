#include "kernels/common/cuda/fail.cuh"
#include "kernels/deform/attention_math.h"
#include "kernels/deform/backward.cuh"

namespace myop::kernels::deform {
namespace {

// A job is some vectors of one head of one query, one in each of its lanes. A block takes consecutive queries
// of one head, since neighbouring queries mostly read the same pixels. Where a head is shorter than a cache
// line, it takes those that share the line, or else all its reads would meet in the same banks of L1.
struct Jobs {
  static constexpr int kManySamples = 256;  // from which a job takes a whole warp

  int lanes_log2;
  int shares_log2;     // of a job's samples, each with lanes of its own
  int heads_log2 = 0;  // that go together
  AnyDivisor queries;
  AnyDivisor slices;  // of a head, for more vectors than a warp has lanes
  AnyDivisor head_groups;
  Divisor<int32_t> points;
  int64_t count;

  Jobs(const AttentionArgs& args, int64_t vectors, int64_t head_bytes)
      : lanes_log2(group_size_log2(vectors)),
        shares_log2(args.levels * args.points < kManySamples ? 0 : group_size_log2(kWarpSize) - lanes_log2),
        queries(args.queries),
        slices(ceil_div<int64_t>(vectors, kWarpSize)),
        head_groups(1),
        points(args.points),
        count(args.batch * args.queries * args.heads * slices.value) {
    constexpr int64_t kLineBytes = 128;
    while (head_bytes << heads_log2 < kLineBytes && args.heads % (2 << heads_log2) == 0) ++heads_log2;
    head_groups = AnyDivisor(args.heads >> heads_log2);
  }
};

constexpr int kThreads = 128;

// In each round every lane of a job works out one sample, and then all of them gather each of those.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 8)
    attention_kernel(const __grid_constant__ AttentionArgs args, const __grid_constant__ Jobs jobs) {
  using A = Acc<T>;
  // Walking to a level would cost each thread as much as several samples.
  __shared__ Level first_levels[kWarpSize];
  if (threadIdx.x < min(args.levels, int64_t{kWarpSize})) {
    Level level{};
    level.advance_to(threadIdx.x, args);
    first_levels[threadIdx.x] = level;
  }
  const int lanes = 1 << jobs.lanes_log2;
  const int lane = threadIdx.x & lanes - 1;
  // Apart and swizzled, so that neither the stores nor the loads meet in a bank.
  __shared__ alignas(16) CornerPixels pixels[kThreads];
  __shared__ alignas(16) std::array<A, kCorners> weights[kThreads];
  const int first_slot = threadIdx.x - lane + (threadIdx.x >> jobs.lanes_log2 & lanes - 1);

  const int64_t job = global_thread() >> jobs.lanes_log2 + jobs.shares_log2;
  const bool real = job < jobs.count;
  int64_t rest = (real ? job : 0) >> jobs.heads_log2;
  const auto split_off = [&](const AnyDivisor& size) {
    const int64_t whole = std::exchange(rest, size.divide(rest));
    return whole - rest * size.value;
  };
  const int64_t query = split_off(jobs.queries);
  const int64_t channel = (split_off(jobs.slices) * kWarpSize + lane) * kWidth;
  const int64_t head = (split_off(jobs.head_groups) << jobs.heads_log2) + (job & (1 << jobs.heads_log2) - 1);
  const int64_t row = (rest * args.queries + query) * args.heads + head;
  const bool active = real && channel < args.head_size;
  const int64_t pixel_stride = args.heads * args.head_size;
  const Rows<const T> value(static_cast<const T*>(args.value) + rest * args.pixels * pixel_stride +
                                head * args.head_size + (active ? channel : 0),
                            pixel_stride);
  const int samples = static_cast<int>(args.levels * args.points);
  __syncthreads();

  Level level{};
  Pack<T, kWidth> sum{};
  const int job_lanes = lanes << jobs.shares_log2;
  for (int round = 0; round < samples; round += job_lanes) {
    const int first = round + (threadIdx.x & job_lanes - lanes);
    if (first + lane < samples) {
      const int index = jobs.points.divide(first + lane);
      if (index < kWarpSize) level = first_levels[index];
      level.advance_to(index, args);
      const auto entry = Entry<A>::of(read_sample<A>(args, level, row * samples + first + lane), level.width);
      pixels[first_slot ^ lane] = entry.pixels, weights[first_slot ^ lane] = entry.weights;
    }
    __syncwarp();
    const int count = min(samples - first, lanes);
#pragma unroll 2
    for (int i = 0; i < count; ++i)
      Entry<A>{pixels[first_slot ^ i], weights[first_slot ^ i]}.template add_to<Vectors<T, kWidth, false>>(
          sum, value, 1);
    __syncwarp();
  }
  for (int distance = lanes; distance < job_lanes; distance *= 2)
    add_scaled(sum, A{1}, shuffle(sum, lane_id() ^ distance));
  if (active && (threadIdx.x & job_lanes - lanes) == 0)
    store_pack(static_cast<T*>(args.out) + row * args.head_size + channel, sum);
  // The other threads go on, since a Level never leads them out of bounds.
  if (global_thread() == 0 && !has_valid_shapes(args)) fail(MYOP_BAD_SHAPES);
}

// A tile has consecutive samples of one Plane.
struct Tiles {
  AttentionBackwardArgs args;
  int64_t samples;  // of a plane
  int size;
  AnyDivisor points;
  int64_t plane_tiles;
  int64_t count;

  Tiles(const AttentionBackwardArgs& args, int min_size, int max_size)
      : args(args), samples(args.forward.queries * args.forward.points), points(args.forward.points) {
    const int64_t planes = args.forward.batch * args.forward.heads * args.forward.levels;
    size = items_in_tile(samples, planes, min_size, max_size);
    plane_tiles = ceil_div<int64_t>(samples, size);
    count = planes * plane_tiles;
  }

  struct Tile {
    const Tiles& all;
    Plane plane;
    int64_t first;

    __device__ __forceinline__ bool has(int slot) const {
      return slot < all.size && first + slot < all.samples;
    }

    template <class A>
    __device__ __forceinline__ Sample<A> read(int slot) const {
      const int64_t query = all.points.divide(first + slot);
      return plane.read<A>(all.args.forward, query, first + slot - query * all.points.value);
    }

    template <class A>
    __device__ __forceinline__ void write(int slot, SampleGradient<A> gradient) const {
      const int64_t query = all.points.divide(first + slot);
      plane.write(all.args, query, first + slot - query * all.points.value, gradient);
    }

    __device__ __forceinline__ uint32_t target(int slot) const { return all.points.divide(first + slot); }
    __device__ __forceinline__ int64_t source_offset() const { return plane.value_offset(all.args.forward); }
    __device__ __forceinline__ int64_t target_offset() const {
      return plane.row(all.args.forward, 0) * all.args.forward.head_size;
    }
    __device__ __forceinline__ int width() const { return plane.level.width; }
    __device__ __forceinline__ int pitch() const { return plane.level.width + 1; }
  };

  // The tiles of the same queries run together, since their samples share cache lines. There are fewer than
  // 2^31 of them.
  __device__ __forceinline__ Tile at(int64_t index) const {
    auto rest = static_cast<uint32_t>(index);
    const auto split_off = [&](int64_t size) {
      return std::exchange(rest, rest / static_cast<uint32_t>(size)) % static_cast<uint32_t>(size);
    };
    Level level{};
    level.advance_to(split_off(args.forward.levels), args.forward);
    const int64_t head = split_off(args.forward.heads);
    const int64_t first = int64_t{split_off(plane_tiles)} * size;
    return {*this, {rest, head, level}, first};
  }
};

}  // namespace

template <>
void attention(Cuda cuda, const AttentionArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    dispatch_full_or_single<T>(widest_pack<T>(args.head_size, {}), [&]<int kWidth>() {
      const Jobs jobs(args, args.head_size / kWidth, args.head_size * sizeof(T));
      attention_kernel<T, kWidth><<<blocks_for(jobs.count << jobs.lanes_log2 + jobs.shares_log2, kThreads),
                                    kThreads, 0, cuda.stream>>>(args, jobs);
    });
  });
}

template <>
void attention_backward(Cuda cuda, const AttentionBackwardArgs& args) {
  const AttentionArgs& forward = args.forward;
  const bool wants_gradients = SampleArrays{args.grad_locations, args.grad_weights}.has_data();
  const int64_t pixel_stride = forward.heads * forward.head_size;
  const Features features{.channels = static_cast<int>(forward.head_size),
                          .source = {wants_gradients ? forward.value : nullptr, pixel_stride, 1},
                          .sums = args.sums,
                          .targets = forward.out,
                          .row_stride = pixel_stride,
                          .slice = static_cast<int>(forward.head_size),
                          .wants_gradients = wants_gradients};
  backward_of_samples(cuda, forward.dtype, features, forward.batch * forward.pixels * forward.heads,
                      args.deterministic,
                      [&](int min_size, int max_size) { return Tiles(args, min_size, max_size); });
}

}  // namespace myop::kernels::deform
