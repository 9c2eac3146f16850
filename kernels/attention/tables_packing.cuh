// Position tables in the order in which tensor cores take them.
//
// Row 3 r + a of a table is its entry r on axis a. Rows come in blocks of 16, padded with zeros. All tables
// are packed as [head][table][use][row block][2 * tiles][lane] float4, each of which is two operands. For a
// matmul along the channels, with the table on either side, these are 16 rows of 8 channels. For one along
// the rows, they are 8 rows of 16 channels.
#pragma once

#include "kernels/attention/window_tile.cuh"

namespace myop::kernels::attention::tables {

constexpr int kAxes = 3;

// An entry is a byte, and no GPU's shared memory holds more.
constexpr int kMaxLength = 256;

enum Table { kTableQ, kTableK, kTableV, kTables };
enum Use { kOnLeft, kOnRight, kAlongRows, kUses };

constexpr int row_blocks(int length) {
  return ceil_div(kAxes * length, kFragmentSize);
}

// Three warps load three blocks each without asking whether those exist, so there are spare ones.
constexpr int packed_blocks(int length) {
  return ceil_div(row_blocks(length), 9) * 9;
}

// In float4. It is 0 for tables that the kernel would not take.
inline int64_t packed_size(const WindowAttentionArgs& args) {
  if (args.table_length > kMaxLength || args.channels > kMaxTiledChannels) return 0;
  return args.heads * kTables * kUses * packed_blocks(args.table_length) * 2 * head_tiles(args.channels) *
         kWarpSize;
}

__device__ __forceinline__ float4 packed_value(const WindowAttentionArgs& args, int64_t index) {
  const int tiles = head_tiles(args.channels);
  const int size = 2 * tiles * packed_blocks(args.table_length);
  const int pair = index / kWarpSize % size;
  const int64_t matrix = index / kWarpSize / size;
  const int64_t head = matrix / (kTables * kUses);
  const int which = matrix / kUses % kTables;
  const auto* table = static_cast<const float*>(which == kTableQ   ? args.table_q
                                                : which == kTableK ? args.table_k
                                                                   : args.table_v);
  const auto at = [&](int row, int channel) {
    const bool real = table != nullptr && row < kAxes * args.table_length && channel < args.channels;
    return real ? table[(row * args.heads + head) * args.channels + channel] : 0;
  };

  const int g = index % kWarpSize / 4;
  const int t = index % 4;
  if (matrix % kUses == kAlongRows) {
    const int row = pair / tiles * 8 + t;
    const int channel = pair % tiles * kFragmentSize + g;
    return {at(row, channel), at(row + 4, channel), at(row, channel + 8), at(row + 4, channel + 8)};
  }
  const int row = pair / (2 * tiles) * kFragmentSize + g;
  const int channel = pair % (2 * tiles) * 8 + t;
  const float4 right{at(row, channel), at(row, channel + 4), at(row + 8, channel), at(row + 8, channel + 4)};
  return matrix % kUses == kOnRight ? right : float4{right.x, right.z, right.y, right.w};
}

}  // namespace myop::kernels::attention::tables
