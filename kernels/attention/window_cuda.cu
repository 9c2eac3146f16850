// Window attention on CUDA: checks the indices, lays out the windows, and gives each pass to a kernel.

#include <numbers>

#include "kernels/attention/tables_packing.cuh"
#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/pack.cuh"

namespace myop::kernels::attention {
namespace {

// Tiles count positions in 32 bits. The pairs of a larger window would take years.
constexpr int64_t kMaxWindowPoints = int64_t{1} << 30;

__device__ __forceinline__ void mark_window(Slot* slots, int64_t begin, int size, int first, int step) {
  for (int i = first; i < size; i += step) {
    *reinterpret_cast<int2*>(&slots[begin + i].before) = make_int2(i, size - i);
  }
}

__device__ __forceinline__ void mark_windows(const WindowAttentionArgs& args, Slot* slots, int64_t window) {
  int64_t begin = 0;
  int size = 0;
  if (window <= args.windows && !offset_is_valid(args.offsets, window, args.windows + 1, args.points)) {
    fail("myop::window_attention: offsets must rise from 0 to the number of points");
  } else if (window < args.windows) {
    begin = args.offsets[window];
    const int64_t end = min(args.offsets[window + 1], args.points);
    if (end - begin > kMaxWindowPoints) fail("myop::window_attention: a window has more than 2^30 points");
    size = static_cast<int>(end - begin);
  }
  // A thread marks a small window by itself, and the whole warp a larger one.
  constexpr int kSmall = 8;
  if (size <= kSmall) mark_window(slots, begin, size, 0, 1);
  for (unsigned large = __ballot_sync(kFullMask, size > kSmall); large != 0; large &= large - 1) {
    const int lane = __ffs(large) - 1;
    mark_window(slots, __shfl_sync(kFullMask, begin, lane), __shfl_sync(kFullMask, size, lane),
                threadIdx.x % kWarpSize, kWarpSize);
  }
}

__device__ __forceinline__ Place place_of(const WindowAttentionArgs& args, int64_t point) {
  const auto bin = [&](int axis) {
    const int64_t value = args.bins[3 * point + axis];
    if (value < INT32_MIN || value > INT32_MAX) fail("myop::window_attention: bins must fit in int32");
    return static_cast<int32_t>(value);
  };
  Place place{.x = bin(0), .y = bin(1), .wide_radius = 0};
  place.z = bin(2);
  if (args.radius != nullptr && args.wide_radius) {
    place.wide_radius = static_cast<const double*>(args.radius)[point];
  } else if (args.radius != nullptr) {
    place.radius = static_cast<const float*>(args.radius)[point];
  }
  return place;
}

struct Preparation {
  Slot* slots;
  Place* places;
  float4* packed_tables;
  int64_t packed_size;
  unsigned packing_blocks;
  unsigned window_blocks;
};

// Three small jobs in one launch. A thread takes a value of the packed tables, a window, or a point.
__global__ void prepare_kernel(WindowAttentionArgs args, Preparation work) {
  int64_t job = global_thread();
  if (blockIdx.x < work.packing_blocks) {
    if (job < work.packed_size) work.packed_tables[job] = tables::packed_value(args, job);
    return;
  }
  job -= int64_t{work.packing_blocks} * kBlockSize;
  const int64_t window_threads = int64_t{work.window_blocks} * kBlockSize;
  if (job < window_threads) {
    // A warp's windows lie far apart, so that the large ones are spread over the warps.
    return mark_windows(args, work.slots, job % kWarpSize * (window_threads / kWarpSize) + job / kWarpSize);
  }
  const int64_t position = job - window_threads;
  if (position >= args.points) return;
  const int64_t point = args.order ? args.order[position] : position;
  if (point < 0 || point >= args.points) return fail("myop::window_attention: order must lie in [0, N)");
  work.slots[position].point = point;
  if (work.places != nullptr) work.places[position] = place_of(args, point);
}

template <class T, int kWidth>
__global__ void describe_softmaxes_kernel(WindowAttentionArgs args, HeadRows grad_out, const Slot* slots,
                                          Softmax<Acc<T>>* softmaxes, int lanes_log2) {
  const int lanes = 1 << lanes_log2;
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t position = (global_thread() >> lanes_log2) / args.heads;
  const int64_t head = (global_thread() >> lanes_log2) % args.heads;
  std::array<Acc<T>, 1> dot{};
  const bool needed = position < args.points && !is_done(slots, static_cast<int>(position), args.done_window);
  if (needed) {
    const int64_t point = args.order ? slots[position].point : position;
    const T* out = static_cast<const T*>(args.out) + (point * args.heads + head) * args.channels;
    for (int64_t c = lane * kWidth; c < args.channels; c += lanes * kWidth) {
      add_dot(dot[0], load_pack<kWidth>(out + c), load_pack<kWidth>(grad_out.row<T>(point, head) + c));
    }
  }
  sum_over_lanes(dot, lanes);
  if (!needed || lane != 0) return;
  const int64_t index = head * args.points + position;
  softmaxes[index] = {static_cast<const Acc<T>*>(args.lse)[index], dot[0]};
}

// A GPU that has them may still be running code that was compiled for an older one.
bool has_tensor_cores() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, prepare_kernel));
  return attributes.ptxVersion >= 80;
}

bool can_tile(const WindowAttentionArgs& args, const HeadRows& grad_out = {}) {
  const int64_t stride =
      std::max({args.q.point_stride, args.k.point_stride, args.v.point_stride, grad_out.point_stride});
  const int64_t tiles = ceil_div<int64_t>(args.points, kFragmentSize) * args.heads;
  return args.dtype != DType::kFloat64 && args.channels <= kMaxTiledChannels &&
         std::max({args.points, tiles, stride}) < kMaxTiledCount && has_tensor_cores();
}

// Byte offsets in one block, since each allocation shows in a small call. The slots come first.
struct ScratchLayout {
  int64_t places;
  int64_t packed_tables;
  int64_t softmaxes;
  int64_t size;

  ScratchLayout(const WindowAttentionArgs& args, bool backward) {
    constexpr int64_t kLineBytes = 128;
    const bool has_tables = args.table_length > 0;
    const int64_t softmax_bytes =
        args.dtype == DType::kFloat64 ? sizeof(Softmax<double>) : sizeof(Softmax<float>);
    places = args.points * sizeof(Slot);
    packed_tables =
        ceil_div<int64_t>(places + (has_tables ? args.points * sizeof(Place) : 0), kLineBytes) * kLineBytes;
    softmaxes = packed_tables + tables::packed_size(args) * sizeof(float4);
    size = softmaxes + (backward ? args.points * args.heads * softmax_bytes : 0);
  }
};

// Fills the workspace, and returns the arguments of the forward pass.
PassArgs prepare(Cuda cuda, const WindowAttentionArgs& args, bool tiled, bool backward) {
  const ScratchLayout layout(args, backward);
  auto* workspace = cuda.workspace.take<std::byte>(layout.size);
  const int64_t packed_size = tiled ? tables::packed_size(args) : 0;
  const Preparation work{
      .slots = reinterpret_cast<Slot*>(workspace),
      .places = args.table_length > 0 ? reinterpret_cast<Place*>(workspace + layout.places) : nullptr,
      .packed_tables = reinterpret_cast<float4*>(workspace + layout.packed_tables),
      .packed_size = packed_size,
      .packing_blocks = blocks_for(packed_size, kBlockSize),
      .window_blocks = blocks_for(std::max(args.windows + 1, args.points / 4), kBlockSize)};
  const int64_t threads = (int64_t{work.packing_blocks} + work.window_blocks) * kBlockSize + args.points;
  prepare_kernel<<<blocks_for(threads, kBlockSize), kBlockSize, 0, cuda.stream>>>(args, work);

  const ThirdAxis radial = args.wide_radius ? ThirdAxis::kWideRadial : ThirdAxis::kRadial;
  return {.pass = Pass::kForward,
          .dtype = args.dtype,
          .points = args.points,
          .heads = args.heads,
          .channels = args.channels,
          .reordered = static_cast<bool>(args.order),
          .scale = args.scale,
          .scale_in_base_2 = static_cast<float>(args.scale * std::numbers::log2e),
          .slots = work.slots,
          .places = work.places,
          .geometry = {.length = args.table_length,
                       .third_axis = args.radius != nullptr ? radial : ThirdAxis::kLinear,
                       .steps_per_unit = steps_per_unit<float>(args.radial_step),
                       .wide_steps_per_unit = steps_per_unit<double>(args.radial_step)},
          .own = {args.q},
          .other = {args.k, args.v},
          .own_tables = {args.table_q, args.table_v},
          .other_tables = {args.table_k},
          .results = {args.out},
          .partials = 1,
          .lse = args.lse,
          .softmaxes = workspace + layout.softmaxes,
          .packed_tables = work.packed_tables,
          .done_window = args.done_window};
}

void run_pass(Cuda cuda, const PassArgs& args, bool tiled) {
  if (!args.results[0] && !args.results[1] && !args.table_grads[0] && !args.table_grads[1]) return;
  if (!tiled) return run_general_pass(cuda, args);
  if (args.geometry.length == 0) return run_plain_pass(cuda, args);
  if (tables_pass_fits(args)) return run_tables_pass(cuda, args);

  // The value table's gradient has a histogram of its own, and so may fit in a pass of its own.
  PassArgs values = args;
  values.results = {};
  values.table_grads[0] = nullptr;
  PassArgs rest = args;
  rest.table_grads[1] = nullptr;
  if (!tables_pass_fits(values) || !tables_pass_fits(rest)) return run_general_pass(cuda, args);
  run_tables_pass(cuda, values);
  run_tables_pass(cuda, rest);
}

void describe_softmaxes(Cuda cuda, const WindowAttentionGradArgs& args, const PassArgs& pass, bool tiled) {
  WindowAttentionArgs forward = args.forward;
  // A window that is done is still read by the general kernel, or by a tile that it shares with another.
  if (!tiled || forward.done_window % kFragmentSize != 0) forward.done_window = 0;
  dispatch_floating(forward.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(forward.channels, [&]<int kWidth>() {
      const int lanes_log2 = group_size_log2(ceil_div<int64_t>(forward.channels, 2 * kWidth));
      const unsigned blocks = blocks_for(forward.points * forward.heads, kBlockSize >> lanes_log2);
      auto* softmaxes = static_cast<Softmax<Acc<T>>*>(const_cast<void*>(pass.softmaxes));
      describe_softmaxes_kernel<T, kWidth>
          <<<blocks, kBlockSize, 0, cuda.stream>>>(forward, args.grad_out, pass.slots, softmaxes, lanes_log2);
    });
  });
}

}  // namespace

template <>
void window_attention(Cuda cuda, const WindowAttentionArgs& args) {
  const bool tiled = can_tile(args);
  run_pass(cuda, prepare(cuda, args, tiled, /*backward=*/false), tiled);
}

template <>
void window_attention_backward(Cuda cuda, const WindowAttentionGradArgs& args) {
  const WindowAttentionArgs& forward = args.forward;
  const bool tiled = can_tile(forward, args.grad_out);
  PassArgs pass = prepare(cuda, forward, tiled, /*backward=*/true);
  describe_softmaxes(cuda, args, pass, tiled);
  pass.partials = args.partials;
  pass.deterministic = args.deterministic;

  pass.pass = Pass::kQuery;
  pass.own[1] = args.grad_out;
  pass.results = {args.grad_q};
  pass.table_grads = {args.grad_table_q, args.grad_table_v};
  run_pass(cuda, pass, tiled);

  pass.pass = Pass::kKey;
  std::swap(pass.own, pass.other);
  std::swap(pass.own_tables, pass.other_tables);
  pass.results = {args.grad_k, args.grad_v};
  pass.table_grads = {args.grad_table_k};
  run_pass(cuda, pass, tiled);
}

}  // namespace myop::kernels::attention
