// A thread takes one pack of channels of one segment. So that a long segment is not one thread's work, the
// positions are cut at every multiple of 32, and the pieces of a segment that is cut are merged afterwards.
#include "kernels/common/cuda/launch.cuh"
#include "kernels/primitives/find_segments.cuh"
#include "kernels/primitives/partial.cuh"

namespace myop::kernels::primitives {
namespace {

constexpr int kPiece = 32;  // positions
constexpr int kGroup = 32;  // pieces
constexpr int kInFlight = 8;
// Segments differ in their length, and a block holds its registers until its longest is done.
constexpr int kThreads = 64;

template <class T, int kWidth, bool kSelects>
struct Reduction {
  using State = Partial<T, kWidth, kSelects>;
  static constexpr int kMinBlocks = 56 / sizeof(Acc<T>);  // which leaves registers for the loads in flight

  Segments segments;
  const T* values;
  T* out;
  int32_t* marks;
  AnyDivisor packs;
  int64_t cuts;     // cut i comes before position (i + 1) * kPiece
  int64_t* owners;  // [cuts]: the segment that each divides, or -1
  State* heads;     // [cuts, packs]: what lies before a segment's first cut
  State* pieces;    // likewise, what follows each cut
  State* groups;    // [cuts / kGroup, packs]: merged pieces of one segment, or null

  __device__ __forceinline__ Acc<T> sign() const {
    return kSelects && segments.op == SegmentOp::kMin ? -1 : 1;
  }

  // `start` is the segment's.
  __device__ __forceinline__ State reduce(int64_t start, int64_t begin, int64_t end, int64_t pack) const {
    // A row fits the low word of either width. A branch on that would make each load wait for the last.
    const auto* order = static_cast<const int32_t*>(segments.order.data);
    State state;
    MYOP_KEEP_LOOP
    for (int64_t first = begin; first < end; first += kInFlight) {
      const auto count = static_cast<int>(min(end - first, int64_t{kInFlight}));
      int32_t rows[kInFlight];
      MYOP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        rows[i] = i < count ? static_cast<int32_t>(first) + i : -1;
        if (i < count && order != nullptr) rows[i] = __ldg(order + ((first + i) << segments.order.wide));
      }
      Pack<T, kWidth> loaded[kInFlight];
      MYOP_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = load_pack_if<kWidth, /*kOnce=*/true>(rows[i] >= 0, values,
                                                         (rows[i] * packs.value + pack) * kWidth);
      MYOP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        State next{loaded[i], {}, rows[i] >= 0};
        MYOP_UNROLL
        for (int c = 0; kSelects && c < kWidth; ++c)
          next.values[c] *= sign(), next.marks[c] = static_cast<int32_t>(first - start) + i;
        state.append(next);
      }
    }
    return state;
  }

  __device__ __forceinline__ void merge(State& state, const State* states, int64_t first, int64_t end,
                                        int64_t pack) const {
    MYOP_KEEP_LOOP
    for (; first < end; first += kInFlight) {
      State loaded[kInFlight];
      MYOP_UNROLL
      for (int i = 0; i < kInFlight; ++i) loaded[i] = states[min(first + i, end - 1) * packs.value + pack];
      MYOP_UNROLL
      for (int i = 0; i < kInFlight; ++i) state.append(first + i < end ? loaded[i] : State{});
    }
  }

  __device__ __forceinline__ void finish(State state, int64_t segment, int64_t pack) const {
    const int64_t first = (segment * packs.value + pack) * kWidth;
    MYOP_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      if (state.rows > 0) state.values[c] *= sign();
      if (state.rows > 0 && segments.op == SegmentOp::kMean) state.values[c] /= state.rows;
      if (marks != nullptr) marks[first + c] = kSelects ? state.marks[kSelects ? c : 0] : state.rows;
    }
    if (out != nullptr) store_pack(out + first, state.values);
  }
};

// The pieces come first in the grid, since they must search for their segments.
template <class Job>
__global__ void __launch_bounds__(kThreads, Job::kMinBlocks) segment_reduce_kernel(const Job job) {
  const Segments& segments = job.segments;
  const int64_t item = job.packs.divide(global_thread());
  const int64_t pack = global_thread() - item * job.packs.value;
  const bool is_piece = item < job.cuts;
  int64_t segment = item - job.cuts;
  if (ballot(is_piece) != 0) {
    const int64_t owner =
        warp_find_segment(segments.offsets, segments.count, min(item + 1, job.cuts) * kPiece);
    if (is_piece) segment = owner;
  }
  if (segment >= segments.count) return;
  const int64_t start = segments.begin(segment);
  const int64_t end = segments.begin(segment + 1);
  const int64_t begin = is_piece ? (item + 1) * kPiece : start;
  if (is_piece && pack == 0) job.owners[item] = start < begin ? segment : -1;
  if (is_piece && start == begin) return;

  const int64_t stop = job.cuts > 0 ? min(end, (begin / kPiece + 1) * kPiece) : end;
  const auto state = job.reduce(start, begin, stop, pack);
  if (is_piece) {
    job.pieces[global_thread()] = state;
  } else if (stop < end) {
    job.heads[start / kPiece * job.packs.value + pack] = state;
  } else {
    job.finish(state, segment, pack);
  }
}

template <class Job>
__global__ void __launch_bounds__(kThreads, 1) merge_groups_kernel(const Job job) {
  const int64_t group = job.packs.divide(global_thread());
  const int64_t first = group * kGroup;
  if (first + kGroup > job.cuts || job.owners[first] < 0 ||
      job.owners[first] != job.owners[first + kGroup - 1])
    return;
  typename Job::State state;
  job.merge(state, job.pieces, first, first + kGroup, global_thread() - group * job.packs.value);
  job.groups[global_thread()] = state;
}

template <class Job>
__global__ void __launch_bounds__(kThreads, 1) merge_pieces_kernel(const Job job) {
  const int64_t cut = job.packs.divide(global_thread());
  const int64_t pack = global_thread() - cut * job.packs.value;
  if (cut >= job.cuts) return;
  const int64_t segment = job.owners[cut];
  if (segment < 0 || job.segments.begin(segment) / kPiece != cut) return;
  const int64_t end = (job.segments.begin(segment + 1) - 1) / kPiece;
  const int64_t first_group = ceil_div<int64_t>(cut, kGroup);
  const bool has_groups = job.groups != nullptr && first_group < end / kGroup;
  auto state = job.heads[global_thread()];
  job.merge(state, job.pieces, cut, has_groups ? first_group * kGroup : end, pack);
  if (has_groups) {
    job.merge(state, job.groups, first_group, end / kGroup, pack);
    job.merge(state, job.pieces, end / kGroup * kGroup, end, pack);
  }
  job.finish(state, segment, pack);
}

template <class T, int kWidth, bool kSelects>
void launch_reduce(Cuda cuda, const Segments& segments, const T* values, T* out, int32_t* marks) {
  using Job = Reduction<T, kWidth, kSelects>;
  constexpr int64_t kMinParts = 4;  // that repay a launch
  const bool is_cut = segments.offsets && segments.positions > kMinParts * kPiece;
  Job job{segments,
          values,
          out,
          marks,
          AnyDivisor(segments.channels / kWidth),
          is_cut ? (segments.positions - 1) / kPiece : 0};
  const int64_t groups = job.cuts >= kMinParts * kGroup ? job.cuts / kGroup : 0;
  if (is_cut) {
    job.owners = cuda.workspace.take<int64_t>(job.cuts);
    job.heads = cuda.workspace.take<typename Job::State>((2 * job.cuts + groups) * job.packs.value);
    job.pieces = job.heads + job.cuts * job.packs.value;
    job.groups = groups > 0 ? job.pieces + job.cuts * job.packs.value : nullptr;
  }
  const auto launch = [&](auto kernel, int64_t items) {
    if (items > 0) kernel<<<blocks_for(items * job.packs.value, kThreads), kThreads, 0, cuda.stream>>>(job);
  };
  launch(segment_reduce_kernel<Job>, job.cuts + segments.count);
  launch(merge_groups_kernel<Job>, groups);
  launch(merge_pieces_kernel<Job>, job.cuts);
}

template <class Word>
__global__ void segment_pad_kernel(const Segments segments, AnyDivisor words, AnyDivisor size,
                                   const Word* values, Word* out) {
  const int64_t line = words.divide(global_thread());
  const int64_t segment = size.divide(line);
  if (segment >= segments.count) return;
  const int64_t position = segments.begin(segment) + line - segment * size.value;
  Word word{};
  if (position < segments.begin(segment + 1))
    word = values[(segments.row(position) - line) * words.value + global_thread()];
  out[global_thread()] = word;
}

}  // namespace

template <>
void segment_reduce(Cuda cuda, const Segments& segments, const void* values, void* out, int32_t* marks) {
  dispatch_floating(segments.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(segments.channels, [&]<int kWidth>() {
      const auto launch =
          segments.selects() ? launch_reduce<T, kWidth, true> : launch_reduce<T, kWidth, false>;
      launch(cuda, segments, static_cast<const T*>(values), static_cast<T*>(out), marks);
    });
  });
}

template <>
void segment_pad(Cuda cuda, const Segments& segments, const void* values, void* out) {
  dispatch_floating(segments.dtype, [&]<class T>() {
    dispatch_full_or_single<T>(widest_pack<T>(segments.channels, {}), [&]<int kWidth>() {
      using Word = Bits<sizeof(T) * kWidth>;
      const AnyDivisor words(segments.channels / kWidth);
      segment_pad_kernel<<<blocks_for(segments.count * segments.size * words.value, kBlockSize), kBlockSize,
                           0, cuda.stream>>>(segments, words, AnyDivisor(segments.size),
                                             static_cast<const Word*>(values), static_cast<Word*>(out));
    });
  });
}

}  // namespace myop::kernels::primitives
