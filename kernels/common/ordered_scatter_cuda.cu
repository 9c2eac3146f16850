#include "kernels/common/launch.cuh"
#include "kernels/common/ordered_scatter.h"
#include "kernels/common/scalar.h"

namespace myop::kernels {
namespace {

// A thread for each entry and channel. The first entry of each run of equal targets sums the run.
template <class T>
__global__ void ordered_scatter_kernel(OrderedScatterArgs args) {
  const int64_t first = global_thread() / args.channels;
  const int64_t channel = global_thread() % args.channels;
  if (first >= args.entries) return;
  const int64_t target = args.targets[first];
  if (target < 0 || (first > 0 && args.targets[first - 1] == target)) return;

  const auto* weights = static_cast<const Acc<T>*>(args.weights);
  const auto* rows = static_cast<const T*>(args.rows);
  double sum = 0;  // a run may have millions of terms
  for (int64_t i = first; i < args.entries && args.targets[i] == target; ++i) {
    const int64_t entry = args.order[i];
    sum += weights[entry] * cast<Acc<T>>(rows[entry / args.entries_per_row * args.channels + channel]);
  }
  static_cast<Acc<T>*>(args.out)[target * args.channels + channel] += static_cast<Acc<T>>(sum);
}

}  // namespace

void ordered_scatter(Cuda cuda, const OrderedScatterArgs& args) {
  const unsigned blocks = blocks_for(args.entries * args.channels, kBlockSize);
  dispatch_floating(args.dtype, [&]<class T>() {
    ordered_scatter_kernel<T><<<blocks, kBlockSize, 0, cuda.stream>>>(args);
  });
}

}  // namespace myop::kernels
