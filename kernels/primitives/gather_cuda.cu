#include "kernels/common/cuda/fail.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/primitives/gather.h"
#include "kernels/primitives/ordered_scatter.cuh"

namespace myop::kernels::primitives {
namespace {

// The packs of all rows, counted in the order of memory.
template <int kWidth>
struct RowPacks {
  AnyDivisor per_row;
  AnyDivisor rows;
  int64_t count;

  explicit RowPacks(const Taps& taps)
      : per_row(taps.channels / kWidth), rows(taps.rows), count(taps.batch * taps.rows * per_row.value) {}

  struct Place {
    int64_t row;
    int64_t channel;
    int64_t first_point;  // of the row's cloud
  };

  __device__ __forceinline__ Place locate(const Taps& taps, int64_t pack) const {
    const int64_t row = per_row.divide(pack);
    return {row, (pack - row * per_row.value) * kWidth, rows.divide(row) * taps.points};
  }
};

__device__ __forceinline__ bool is_valid(const Taps& taps, int64_t index) {
  return index >= -1 && index < taps.points;
}

// Narrow packs need more loads in flight to keep the memory busy.
constexpr int copies_per_thread(int width) {
  return width == 1 ? 8 : 4;
}

// Each stage is done for all of a thread's packs before the next, so that their loads overlap.
template <class T, int kWidth>
__global__ void copy_rows_kernel(Taps taps, RowPacks<kWidth> packs, const T* features, T* rows,
                                 const __grid_constant__ Message bad_index) {
  using Word = Bits<sizeof(T) * kWidth>;
  constexpr int kCopies = copies_per_thread(kWidth);
  const int64_t first = int64_t{blockIdx.x} * kCopies * kBlockSize + threadIdx.x;
  std::array<int64_t, kCopies> indices;
  std::array<int64_t, kCopies> starts;
  MYOP_UNROLL
  for (int i = 0; i < kCopies; ++i) {
    const auto place = packs.locate(taps, min(first + i * kBlockSize, packs.count - 1));
    indices[i] = taps.index[place.row];
    starts[i] = place.first_point * taps.channels + place.channel;
  }
  bool valid = true;
  MYOP_UNROLL
  for (int i = 0; i < kCopies; ++i) valid &= is_valid(taps, indices[i]);
  if (!valid) return fail(bad_index);
  std::array<Word, kCopies> words{};
  MYOP_UNROLL
  for (int i = 0; i < kCopies; ++i) {
    if (indices[i] >= 0)
      words[i] = __ldg(reinterpret_cast<const Word*>(features + starts[i] + indices[i] * taps.channels));
  }
  MYOP_UNROLL
  for (int i = 0; i < kCopies; ++i) {
    if (first + i * kBlockSize < packs.count)
      reinterpret_cast<Word*>(rows)[first + i * kBlockSize] = words[i];
  }
}

template <class T, int kWidth>
__global__ void blend_rows_kernel(Taps taps, RowPacks<kWidth> packs, const T* features, T* rows,
                                  const __grid_constant__ Message bad_index) {
  constexpr int kTapsAtOnce = 4;
  if (global_thread() >= packs.count) return;
  const auto place = packs.locate(taps, global_thread());
  const T* cloud = features + place.first_point * taps.channels + place.channel;
  Pack<T, kWidth> sum{};
  for (int64_t first = place.row * taps.taps, end = first + taps.taps; first < end; first += kTapsAtOnce) {
    std::array<int64_t, kTapsAtOnce> indices;
    std::array<Acc<T>, kTapsAtOnce> weights;
    bool valid = true;
    MYOP_UNROLL
    for (int i = 0; i < kTapsAtOnce; ++i) {
      indices[i] = first + i < end ? taps.index[first + i] : -1;
      weights[i] = first + i < end ? static_cast<const Acc<T>*>(taps.weights)[first + i] : 0;
      valid &= is_valid(taps, indices[i]);
    }
    if (!valid) return fail(bad_index);
    MYOP_UNROLL
    for (int i = 0; i < kTapsAtOnce; ++i) {
      const bool used = indices[i] >= 0;
      add_scaled(sum, used ? weights[i] : 0, load_pack_if<kWidth>(used, cloud, indices[i] * taps.channels));
    }
  }
  store_pack(rows + global_thread() * kWidth, sum);
}

template <class T, int kWidth>
__global__ void scatter_add_kernel(Taps taps, RowPacks<kWidth> packs, const T* rows, int64_t stride,
                                   Acc<T>* sums) {
  if (global_thread() >= packs.count) return;
  const auto place = packs.locate(taps, global_thread());
  const auto* weights = static_cast<const Acc<T>*>(taps.weights);
  const Pack<T, kWidth> values = load_pack<kWidth>(rows + place.row * stride + place.channel);
  for (int64_t tap = place.row * taps.taps; tap < (place.row + 1) * taps.taps; ++tap) {
    const int64_t index = taps.index[tap];
    if (index < 0) continue;
    Pack<T, kWidth> term{};
    add_scaled(term, weights == nullptr ? 1 : weights[tap], values);
    atomic_add_pack(sums + (place.first_point + index) * taps.channels + place.channel, term);
  }
}

// The same terms, for ordered_scatter.
template <class T>
struct WeightedRows {
  Taps taps;
  AnyDivisor per_row;
  AnyDivisor per_cloud;
  const T* rows;
  int64_t stride;

  __device__ int64_t target(int64_t tap) const {
    const int64_t index = taps.index[tap];
    return index < 0 ? -1 : per_cloud.divide(per_row.divide(tap)) * taps.points + index;
  }
  template <int kWidth>
  __device__ __forceinline__ auto adder(int64_t column) const {
    return [this, column](Pack<T, kWidth>& sum, int64_t tap) {
      const auto* weights = static_cast<const Acc<T>*>(taps.weights);
      add_scaled(sum, weights == nullptr ? 1 : weights[tap],
                 load_pack<kWidth>(rows + per_row.divide(tap) * stride + column));
    };
  }
};

// 2^lanes_log2 lanes for each tap.
template <class T, int kWidth>
__global__ void dot_gathered_kernel(Taps taps, int lanes_log2, AnyDivisor per_row, AnyDivisor per_cloud,
                                    const T* features, const T* rows, Acc<T>* dots) {
  const int lanes = 1 << lanes_log2;
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t tap = global_thread() >> lanes_log2;
  const int64_t row = per_row.divide(tap);
  const int64_t cloud = per_cloud.divide(row);
  const int64_t index = cloud < taps.batch ? taps.index[tap] : -1;
  std::array<Acc<T>, 1> sum{};
  for (int64_t channel = lane * kWidth; index >= 0 && channel < taps.channels; channel += lanes * kWidth) {
    add_dot(sum[0], load_pack<kWidth>(features + (cloud * taps.points + index) * taps.channels + channel),
            load_pack<kWidth>(rows + row * taps.channels + channel));
  }
  sum_over_lanes(sum, lanes);
  if (lane == 0 && cloud < taps.batch) dots[tap] = sum[0];
}

}  // namespace

template <>
void gather(Cuda cuda, const Taps& taps, const void* features, void* rows, const char* bad_index) {
  dispatch_floating(taps.dtype, [&]<class T>() {
    dispatch_full_or_single<T>(widest_pack<T>(taps.channels, {features, rows}), [&]<int kWidth>() {
      const RowPacks<kWidth> packs(taps);
      const bool copies = taps.weights == nullptr && taps.taps == 1;
      const auto kernel = copies ? copy_rows_kernel<T, kWidth> : blend_rows_kernel<T, kWidth>;
      kernel<<<blocks_for(packs.count, kBlockSize * (copies ? copies_per_thread(kWidth) : 1)), kBlockSize, 0,
               cuda.stream>>>(taps, packs, static_cast<const T*>(features), static_cast<T*>(rows),
                              Message(bad_index));
    });
  });
}

template <>
void scatter_add(Cuda cuda, const Taps& taps, const void* rows, int64_t stride, void* sums,
                 bool deterministic) {
  // Atomics on one address queue. From this many for each point, sorting is faster.
  constexpr int64_t kMaxTapsPerPoint = 1 << 15;
  const bool crowded = taps.rows * taps.taps > kMaxTapsPerPoint * taps.points;
  dispatch_floating(taps.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(widest_pack<T>(taps.channels | stride, {rows}), [&]<int kWidth>() {
      if (deterministic || crowded) {
        const WeightedRows<T> terms{taps, AnyDivisor(taps.taps), AnyDivisor(taps.rows),
                                    static_cast<const T*>(rows), stride};
        return ordered_scatter<kWidth>(cuda, terms, taps.batch * taps.rows * taps.taps,
                                       taps.batch * taps.points, taps.channels, static_cast<Acc<T>*>(sums));
      }
      const RowPacks<kWidth> packs(taps);
      scatter_add_kernel<<<blocks_for(packs.count, kBlockSize), kBlockSize, 0, cuda.stream>>>(
          taps, packs, static_cast<const T*>(rows), stride, static_cast<Acc<T>*>(sums));
    });
  });
}

template <>
void dot_gathered(Cuda cuda, const Taps& taps, const void* features, const void* rows, void* dots) {
  constexpr int64_t kPacksPerLane = 4;
  dispatch_floating(taps.dtype, [&]<class T>() {
    dispatch_four_or_single<T>(taps.channels, [&]<int kWidth>() {
      const int lanes_log2 = group_size_log2(ceil_div(taps.channels / kWidth, kPacksPerLane));
      const unsigned blocks = blocks_for(taps.batch * taps.rows * taps.taps << lanes_log2, kBlockSize);
      dot_gathered_kernel<T, kWidth><<<blocks, kBlockSize, 0, cuda.stream>>>(
          taps, lanes_log2, AnyDivisor(taps.taps), AnyDivisor(taps.rows), static_cast<const T*>(features),
          static_cast<const T*>(rows), static_cast<Acc<T>*>(dots));
    });
  });
}

}  // namespace myop::kernels::primitives
