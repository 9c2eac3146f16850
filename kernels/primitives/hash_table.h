// From a key to the lowest of the rows that have it, by open addressing, on both devices.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "kernels/common/inline.h"

namespace myop::kernels::primitives {

// Its upper bits are the well mixed ones.
MYOP_INLINE uint32_t hash(uint64_t key) {
  const uint32_t folded =
      static_cast<uint32_t>(key) * 0x9e3779b1 + static_cast<uint32_t>(key >> 32) * 0x85ebca77;
  return (folded ^ folded >> 15) * 0xc2b2ae3d;
}

// A slot is one word: the row in its low bits, and above them as much of the key as fits. Where that is not
// all, a match is confirmed through key_of(row).
class HashTable {
 public:
  static constexpr uint64_t kEmpty = UINT64_MAX;

  // For rows below `rows` and keys below `key_limit`.
  HashTable(int64_t rows, uint64_t key_limit)
      : slot_bits_(static_cast<int>(std::bit_width(std::clamp<uint64_t>(4 * rows, 4, UINT32_MAX)))),
        row_bits_(static_cast<int>(std::bit_width(static_cast<uint64_t>(rows)))),
        whole_keys_(std::bit_width(key_limit) + row_bits_ <= 64) {}

  MYOP_INLINE int64_t size() const { return int64_t{1} << slot_bits_; }

  // As many, which the caller sets to kEmpty.
  void use(uint64_t* slots) { slots_ = slots; }

  // On the CPU it takes one thread. It returns the slot, which row_at() reads once all rows are in.
  template <class KeyOf>
  MYOP_INLINE uint32_t insert(uint64_t key, int32_t row, const KeyOf& key_of) const {
    const uint64_t own = key << row_bits_ | static_cast<uint64_t>(row);
    for (uint32_t slot = first_slot(key);; slot = next_slot(slot)) {
#ifdef __CUDA_ARCH__
      auto* word = reinterpret_cast<unsigned long long*>(slots_ + slot);
      const uint64_t found = atomicCAS(word, kEmpty, own);
      if (found != kEmpty && !holds(found, key, key_of)) continue;
      if (found != kEmpty && own < found) atomicMin(word, own);
#else
      if (slots_[slot] != kEmpty && !holds(slots_[slot], key, key_of)) continue;
      slots_[slot] = std::min(slots_[slot], own);
#endif
      return slot;
    }
  }

  // Or -1.
  template <class KeyOf>
  MYOP_INLINE int32_t find(uint64_t key, const KeyOf& key_of) const {
    for (uint32_t slot = first_slot(key);; slot = next_slot(slot)) {
      const uint64_t found = slots_[slot];
      if (found == kEmpty) return -1;
      if (holds(found, key, key_of)) return row_in(found);
    }
  }

  // The same for several keys, whose probes overlap. It sets rows[i] if bit i of `pending` is set and the key
  // is there.
  template <size_t kCount, class KeyOf>
  MYOP_INLINE void find(const std::array<uint64_t, kCount>& keys, uint32_t pending, const KeyOf& key_of,
                        std::array<int32_t, kCount>& rows) const {
    std::array<uint32_t, kCount> slots;
    MYOP_UNROLL
    for (size_t i = 0; i < kCount; ++i) slots[i] = first_slot(keys[i]);
    while (pending != 0) {
      std::array<uint64_t, kCount> found;
      MYOP_UNROLL
      for (size_t i = 0; i < kCount; ++i) found[i] = (pending >> i & 1) != 0 ? slots_[slots[i]] : kEmpty;
      MYOP_UNROLL
      for (size_t i = 0; i < kCount; ++i) {
        // No row has all of its bits set.
        const bool empty = static_cast<uint32_t>(found[i]) == UINT32_MAX;
        const bool hit = !empty && holds(found[i], keys[i], key_of);
        if (hit) rows[i] = row_in(found[i]);
        if (hit || empty) pending &= ~(1U << i);
        slots[i] = next_slot(slots[i]);
      }
    }
  }

  // Then key_of may be nullptr.
  bool has_whole_keys() const {
    return whole_keys_;
  }

  MYOP_INLINE int32_t row_at(uint32_t slot) const {
    return row_in(slots_[slot]);
  }

 private:
  // Four consecutive keys share 32 bytes, so that the neighbours along an axis cost one access.
  MYOP_INLINE uint32_t first_slot(uint64_t key) const {
    return hash(key | 3) >> (32 - slot_bits_) ^ (static_cast<uint32_t>(key) & 3);
  }
  // The step leaves those four, and is odd so as to reach every slot.
  MYOP_INLINE uint32_t next_slot(uint32_t slot) const {
    return (slot + 5) & static_cast<uint32_t>(size() - 1);
  }
  MYOP_INLINE int32_t row_in(uint64_t word) const {
    return static_cast<int32_t>(word & ((1U << row_bits_) - 1));
  }

  template <class KeyOf>
  MYOP_INLINE bool holds(uint64_t word, uint64_t key, const KeyOf& key_of) const {
    return (word ^ key << row_bits_) >> row_bits_ == 0 && confirms(row_in(word), key, key_of);
  }

  template <class KeyOf>
  MYOP_INLINE bool confirms(int32_t row, uint64_t key, const KeyOf& key_of) const {
    return whole_keys_ || key_of(row) == key;
  }
  MYOP_INLINE static bool confirms(int32_t, uint64_t, std::nullptr_t) {
    return true;
  }

  uint64_t* slots_ = nullptr;
  int slot_bits_;
  int row_bits_;
  bool whole_keys_;
};

}  // namespace myop::kernels::primitives
