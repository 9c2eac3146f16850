// A thread takes one pack of channels of one segment. So that a long segment is not one thread's work, the
// aligned spans of 32 and of 1,024 positions that lie within one are reduced first.
#include "kernels/primitives/ordered_scatter.cuh"
#include "kernels/primitives/partial.cuh"

namespace myop::kernels::primitives {
namespace {

constexpr int kSpanBits = 5;
constexpr int kLevels = 2;

MYOP_INLINE constexpr int span_length(int level) {
  return 1 << kSpanBits * level;
}

template <class T, int kWidth, bool kSelects>
struct Reduction {
  using State = Partial<T, kWidth, kSelects>;

  Segments segments;
  const T* values;
  AnyDivisor packs;
  std::array<State*, kLevels> spans;  // each [whole spans, packs], or null

  __device__ __forceinline__ Acc<T> sign() const {
    return kSelects && segments.op == SegmentOp::kMin ? -1 : 1;
  }

  // `start` is the segment's. The spans up to kLevel are ready.
  template <int kLevel>
  __device__ __forceinline__ void append(State& state, int64_t start, int64_t begin, int64_t end,
                                         int64_t pack) const {
    if constexpr (kLevel == 0) {
#pragma unroll 4
      for (int64_t position = begin; position < end; ++position) {
        const int64_t row = segments.row(position);
        State next{load_pack_if<kWidth>(row >= 0, values, (row * packs.value + pack) * kWidth), {}, row >= 0};
        MYOP_UNROLL
        for (int c = 0; kSelects && c < kWidth; ++c)
          next.values[c] *= sign(), next.marks[c] = static_cast<int32_t>(position - start);
        state.append(next);
      }
    } else {
      const int64_t first = ceil_div<int64_t>(begin, span_length(kLevel));
      const int64_t last = end / span_length(kLevel);
      const bool any = spans[kLevel - 1] != nullptr && first < last;
      MYOP_KEEP_LOOP
      for (int side = 0; side < (any ? 2 : 1); ++side) {
        if (side == 1) append_spans<kLevel>(state, first, last, pack);
        append<kLevel - 1>(state, start, side == 0 ? begin : last * span_length(kLevel),
                           side == 0 && any ? first * span_length(kLevel) : end, pack);
      }
    }
  }

  template <int kLevel>
  __device__ __forceinline__ void append_spans(State& state, int64_t first, int64_t last,
                                               int64_t pack) const {
#pragma unroll 4
    for (int64_t span = first; span < last; ++span)
      state.append(spans[kLevel - 1][span * packs.value + pack]);
  }
};

template <int kLevel, class Job>
__global__ void reduce_spans_kernel(const Job job) {
  const int64_t span = job.packs.divide(global_thread());
  const int64_t begin = span * span_length(kLevel);
  const int64_t end = begin + span_length(kLevel);
  if (end > job.segments.positions) return;
  const int64_t segment = job.segments.segment_of(begin);
  if (end > job.segments.begin(segment + 1)) return;
  typename Job::State state;
  job.template append<kLevel - 1>(state, job.segments.begin(segment), begin, end,
                                  global_thread() - span * job.packs.value);
  job.spans[kLevel - 1][global_thread()] = state;
}

template <class T, int kWidth, bool kSelects>
__global__ void segment_reduce_kernel(const Reduction<T, kWidth, kSelects> job, T* out, int32_t* marks) {
  const int64_t segment = job.packs.divide(global_thread());
  if (segment >= job.segments.count) return;
  const int64_t begin = job.segments.begin(segment);
  Partial<T, kWidth, kSelects> state;
  job.template append<kLevels>(state, begin, begin, job.segments.begin(segment + 1),
                               global_thread() - segment * job.packs.value);
  MYOP_UNROLL
  for (int c = 0; c < kWidth; ++c) {
    if (state.rows > 0) state.values[c] *= job.sign();
    if (state.rows > 0 && job.segments.op == SegmentOp::kMean) state.values[c] /= state.rows;
    if (marks != nullptr)
      marks[global_thread() * kWidth + c] = kSelects ? state.marks[kSelects ? c : 0] : state.rows;
  }
  if (out != nullptr) store_pack(out + global_thread() * kWidth, state.values);
}

template <class T, int kWidth, bool kSelects>
void launch_reduce(Cuda cuda, const Segments& segments, const T* values, T* out, int32_t* marks) {
  using Job = Reduction<T, kWidth, kSelects>;
  Job job{segments, values, AnyDivisor(segments.channels / kWidth), {}};
  const auto blocks = [&](int64_t items) { return blocks_for(items * job.packs.value, kBlockSize); };
  const auto reduce_spans = [&](int level, auto kernel) {
    constexpr int64_t kMinSpans = 4;  // that repay a launch
    const int64_t spans = segments.positions / span_length(level);
    if (!segments.offsets || spans < kMinSpans) return;
    job.spans[level - 1] = cuda.workspace.take<typename Job::State>(spans * job.packs.value);
    kernel<<<blocks(spans), kBlockSize, 0, cuda.stream>>>(job);
  };
  reduce_spans(1, reduce_spans_kernel<1, Job>);
  reduce_spans(2, reduce_spans_kernel<2, Job>);
  segment_reduce_kernel<<<blocks(segments.count), kBlockSize, 0, cuda.stream>>>(job, out, marks);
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

// Each position's share of the gradient, as the terms of an ordered_scatter.
template <class T>
struct GradientTerms {
  Segments segments;
  const T* grad;
  const int32_t* marks;

  __device__ __forceinline__ int64_t target(int64_t position) const { return segments.row(position); }

  template <int kWidth>
  __device__ __forceinline__ Pack<T, kWidth> term(int64_t position, int64_t column) const {
    const int64_t segment = segments.segment_of(position);
    const int64_t rank = position - segments.begin(segment);
    const bool pads = segments.op == SegmentOp::kPad;
    const int64_t first = (pads ? segment * segments.size + rank : segment) * segments.channels + column;
    Pack<T, kWidth> pack = load_pack_if<kWidth>(!pads || rank < segments.size, grad, first);
    if (segments.selects()) {
      MYOP_UNROLL
      for (int c = 0; c < kWidth; ++c) pack[c] = marks[first + c] == rank ? pack[c] : 0;
    } else if (segments.op == SegmentOp::kMean) {
      const auto rows = static_cast<Acc<T>>(
          marks != nullptr ? marks[first] : segments.begin(segment + 1) - segments.begin(segment));
      MYOP_UNROLL
      for (int c = 0; c < kWidth; ++c) pack[c] /= rows;
    }
    return pack;
  }

  template <int kWidth>
  __device__ __forceinline__ auto adder(int64_t column) const {
    return [this, column](Pack<T, kWidth>& sum, int64_t position) {
      add_scaled(sum, Acc<T>{1}, term<kWidth>(position, column));
    };
  }
};

template <class T, int kWidth>
__global__ void segment_gradient_kernel(const GradientTerms<T> terms, AnyDivisor packs, void* out) {
  const int64_t position = packs.divide(global_thread());
  if (position >= terms.segments.positions) return;
  const int64_t row = terms.target(position);
  if (row < 0) return;
  const int64_t column = (global_thread() - position * packs.value) * kWidth;
  const Pack<T, kWidth> term = terms.template term<kWidth>(position, column);
  const int64_t offset = row * terms.segments.channels + column;
  if (!terms.segments.order) return store_pack(static_cast<T*>(out) + offset, term);
  bool any = false;
  MYOP_UNROLL
  for (int c = 0; c < kWidth; ++c) any |= term[c] != 0;
  if (any) atomic_add_pack(static_cast<Acc<T>*>(out) + offset, term);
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

template <>
void segment_gradient(Cuda cuda, const Segments& segments, const void* grad, const int32_t* marks, void* out,
                      bool deterministic) {
  dispatch_floating(segments.dtype, [&]<class T>() {
    const GradientTerms<T> terms{segments, static_cast<const T*>(grad), marks};
    dispatch_four_or_single<T>(segments.channels, [&]<int kWidth>() {
      if (deterministic && segments.order) {
        return ordered_scatter<kWidth>(cuda, terms, segments.positions, segments.rows, segments.channels,
                                       static_cast<Acc<T>*>(out));
      }
      const AnyDivisor packs(segments.channels / kWidth);
      segment_gradient_kernel<T, kWidth>
          <<<blocks_for(segments.positions * packs.value, kBlockSize), kBlockSize, 0, cuda.stream>>>(
              terms, packs, out);
    });
  });
}

}  // namespace myop::kernels::primitives
