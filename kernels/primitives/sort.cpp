#include "kernels/primitives/sort.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/inline.h"

namespace myop::kernels::primitives {

KeysAndValues radix_sort(KeysAndValues pairs, KeysAndValues spare, int64_t count, int first_bit,
                         int end_bit) {
  constexpr int kMaxDigitBits = 12;
  if (first_bit == end_bit) return pairs;
  const int digit_bits = ceil_div(end_bit - first_bit, ceil_div(end_bit - first_bit, kMaxDigitBits));
  const size_t digits = size_t{1} << digit_bits;
  const int threads = useful_threads(count);
  const auto share = ceil_div<int64_t>(count, threads);
  std::vector<int64_t> starts;
  for (int bit = first_bit; bit < end_bit; bit += digit_bits) {
    // Calls body(i, key i, its thread's counter for its digit).
    const auto for_each_key = [&](const auto& body) {
      parallel_tasks(threads, [&](int thread) {
        // Copies, which the stores to the counters cannot alias.
        const auto visit = body;
        const uint64_t* keys = pairs.keys;
        const uint64_t mask = digits - 1;
        const int shift = bit;
        int64_t* counters = starts.data() + thread * digits;
        const int64_t end = std::min((thread + 1) * share, count);
        for (int64_t i = thread * share; i < end; ++i) visit(i, keys[i], counters[keys[i] >> shift & mask]);
      });
    };
    starts.assign(threads * digits, 0);
    for_each_key([](int64_t, uint64_t, int64_t& counter) { ++counter; });
    int64_t total = 0;
    for (size_t digit = 0; digit < digits; ++digit) {
      for (size_t i = digit; i < starts.size(); i += digits) total += std::exchange(starts[i], total);
    }
    for_each_key([values = pairs.values, spare](int64_t i, uint64_t key, int64_t& start) {
      const int64_t to = start++;
      spare.keys[to] = key;
      if (values != nullptr) spare.values[to] = values[i];
    });
    std::swap(pairs, spare);
  }
  return pairs;
}

KeysAndValues sort_by_key(AnyCpu cpu, KeysAndValues pairs, int64_t count, int key_bits) {
  // Fewer keys are compared in less time than the counters take to clear and to scan.
  constexpr int64_t kMinRadixCount = 512;
  if (count >= kMinRadixCount) {
    const KeysAndValues spare{cpu.workspace.take<uint64_t>(count), cpu.workspace.take<int32_t>(count)};
    return radix_sort(pairs, spare, count, 0, key_bits);
  }
  std::vector<std::pair<uint64_t, int32_t>> zipped(count);
  for (int64_t i = 0; i < count; ++i) zipped[i] = {pairs.keys[i], pairs.values[i]};
  std::stable_sort(zipped.begin(), zipped.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  for (int64_t i = 0; i < count; ++i) std::tie(pairs.keys[i], pairs.values[i]) = zipped[i];
  return pairs;
}

}  // namespace myop::kernels::primitives
