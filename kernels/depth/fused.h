// depthconv as an implicit matrix product on tensor cores (sm_80 and later), without a buffer of columns.
// It takes the 16-bit types, and float32 as TF32.
//
// The source of a fused pass is channels-last, gives each group a whole number of granules, with zeros after
// its inputs, and spans less than kMostFusedSourceBytes.
#pragma once

#include "kernels/depth/depth.h"

namespace myop::kernels::depth {

constexpr int64_t kGranuleBytes = 32;
constexpr int64_t kMostFusedSourceBytes = int64_t{1} << 31;
constexpr int64_t kMostFusedChannels = int64_t{1} << 24;
// A block holds the links of its pixels in shared memory.
constexpr int64_t kMostFusedSlots = 49;

enum class TensorCores {
  kNone,
  kWarps,       // mma.sync
  kWarpgroups,  // wgmma, on sm_90a
};

// What the fused kernels use on the current device.
TensorCores fused_tensor_cores(Cuda);

// Copies a box of any source into that form, as [pixels, groups, granules].
void stage_source(Cuda, const Pass& pass, const Box& box, void* staged);

// Weights in the order in which the tensor cores read them. They serve any part of a pass's targets.
struct PackedWeights {
  int columns;  // of a tile
  int splits;   // of the inputs among blocks, whose sums follow the weights
  int64_t bytes;
  void* data;  // for the caller to allocate
};

PackedWeights plan_weights(Cuda, const Pass& pass);
void pack_weights(Cuda, const ConvolveArgs& args, const PackedWeights& packed);
void convolve_fused(Cuda, const ConvolveArgs& args, const PackedWeights& packed);

// How many copies of the sums keep the device busy, up to `most`.
int64_t fused_weight_gradient_copies(Cuda, const Pass& pass, int64_t most);
// The workspace holds this much for each target, and for kFusedSparePixels more.
int64_t fused_weight_gradient_bytes_per_pixel(Cuda, const Pass& pass);
constexpr int64_t kFusedSparePixels = 63;
// Unless `add` is set, the sums need no initial value.
void weight_gradient_fused(Cuda, const WeightGradientArgs& args, bool add, void* workspace);
// Adds up the copies into a gradient [groups x outputs, inputs, rows, columns] of the pass's type.
void store_weight_gradient(Cuda, const WeightGradientArgs& args, const Image& gradient);

}  // namespace myop::kernels::depth
