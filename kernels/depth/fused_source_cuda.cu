// Turning planes into channels-last first is faster than gathering from them for every tap.
#include "kernels/depth/fused.cuh"

namespace myop::kernels::depth {
namespace {

// `lanes` neighbouring threads, a power of two, take neighbouring runs of a pixel.
template <class T, int kThreadRuns>
__global__ void __launch_bounds__(kBlockSize)
    stage(const Pass pass, const Box box, int group_runs, int lanes, Run* staged) {
  const int runs = group_runs * static_cast<int>(pass.channels.groups);
  const unsigned shares = ceil_div(runs, lanes * kThreadRuns);
  const int64_t index = int64_t{blockIdx.x / shares} * (kBlockSize / lanes) + threadIdx.x / lanes;
  if (index >= box.pixels()) return;
  const int64_t offset = pass.source.offset(box.pixel(index));
  const int first = blockIdx.x % shares * lanes * kThreadRuns + threadIdx.x % lanes;
  Run values[kThreadRuns];
  MYOP_UNROLL
  for (int i = 0; i < kThreadRuns; ++i) {
    const unsigned run = first + i * lanes;
    const unsigned group = pass.channels.groups == 1 ? 0 : run / group_runs;
    const int input = (run - group * group_runs) * kRun<T>;
    const int wanted = run < runs ? static_cast<int>(pass.channels.inputs) - input : 0;
    values[i] = gather_run(pass.source.channel<T>(group * pass.channels.inputs + input) + offset, wanted,
                           pass.source.channel_stride);
  }
  MYOP_UNROLL
  for (int i = 0; i < kThreadRuns; ++i) {
    if (first + i * lanes < runs) staged[index * runs + first + i * lanes] = values[i];
  }
}

}  // namespace

void stage_source(Cuda cuda, const Pass& pass, const Box& box, void* staged) {
  const int group_runs = 2 * granules_of(pass);
  const int64_t runs = group_runs * pass.channels.groups;
  const int lanes = runs > 2 ? 4 : 2;
  const int thread_runs = runs > 4 ? 4 : 1;
  const int64_t blocks =
      ceil_div<int64_t>(box.pixels(), kBlockSize / lanes) * ceil_div<int64_t>(runs, lanes * thread_runs);
  dispatch_fused(pass.dtype, [&]<class T>() {
    const auto kernel = thread_runs == 1 ? stage<T, 1> : stage<T, 4>;
    kernel<<<blocks_for(blocks, 1), kBlockSize, 0, cuda.stream>>>(pass, box, group_runs, lanes,
                                                                  static_cast<Run*>(staged));
  });
}

}  // namespace myop::kernels::depth
