// Window attention with position tables. A block owns 32 points and one head.
//
// x . T[r] depends on a pair only through its entry r. So each point's products with all the rows of a table
// are made once, on tensor cores, and a pair looks up three of them. In the other direction each owner sums
// its pairs' weights by row into a histogram, whose product with the table joins its result, and whose
// product with its own row is the table's gradient.

#include "kernels/attention/tables_finish.cuh"
#include "kernels/attention/tables_others.cuh"
#include "kernels/attention/tables_pairs.cuh"

namespace myop::kernels::attention {
namespace {

using namespace tables;

// As many as the shared memory of the largest GPUs holds, with tables of the usual length.
constexpr int resident_blocks(int tiles, Pass pass) {
  if (pass == Pass::kForward) return tiles == 1 ? 3 : tiles <= 4 ? 2 : 1;
  return tiles == 1 || (tiles == 2 && pass == Pass::kKey) ? 2 : 1;
}

template <class T, int kHeadTiles, Pass kPass>
__global__ void __launch_bounds__(kThreads, resident_blocks(kHeadTiles, kPass))
    tables_pass_kernel(const __grid_constant__ PassArgs args, const __grid_constant__ Layout layout) {
  const auto attend = [&](const Part& part) {
    const auto new_block = [&] {
      return Block<T, kHeadTiles, kPass>{args, layout, part.first, part.owners, part.others};
    };
    if (const auto block = new_block(); block.warp < kPairWarps) {
      PairWarp(block).run();
    } else if (block.warp < kPairWarps + kTableWarps) {
      run_table_warp(block);
    } else {
      LoaderWarp(block).run();
    }
    // Finding a thread's place again takes fewer registers than keeping it.
    const auto block = new_block();
    multiply_histogram(block);
    if (__syncthreads_or(part.may_refuse && !sums_are_finite(block))) return false;
    store_results(block);
    if constexpr (kPass != Pass::kForward)
      add_table_grads(block, blockIdx.x % static_cast<unsigned>(args.partials));
    if (part.owners.end < kOwners) __syncthreads();
    return true;
  };
  for (int first = blockIdx.x * kOwners;;) {
    attend_to_tile<kOwners>(args, first, attend);
    first += gridDim.x * kOwners;
    if (kPass == Pass::kForward || first >= args.points) return;
    __syncthreads();
  }
}

template <int kHeadTiles, Pass kPass>
int shared_bytes(const PassArgs& args) {
  return sizeof(Shared<kHeadTiles, kPass>) + Layout(args).size * sizeof(float);
}

}  // namespace

bool tables_pass_fits(const PassArgs& args) {
  constexpr int64_t kMaxGridRows = 65535;
  if (args.geometry.length > kMaxLength || args.heads > kMaxGridRows) return false;
  int bytes = 0;
  dispatch_tiled(args,
                 [&]<class, int kHeadTiles, Pass kPass>() { bytes = shared_bytes<kHeadTiles, kPass>(args); });
  return bytes <= shared_memory_limit();
}

void run_tables_pass(Cuda cuda, const PassArgs& args) {
  // Blocks that run together have the same head, so its tables stay in the caches.
  const dim3 blocks(args.workers(ceil_div<int64_t>(args.points, kOwners)), args.heads);
  dispatch_tiled(args, [&]<class T, int kHeadTiles, Pass kPass>() {
    const auto kernel = tables_pass_kernel<T, kHeadTiles, kPass>;
    allow_shared_memory(kernel, shared_memory_limit());
    kernel<<<blocks, kThreads, shared_bytes<kHeadTiles, kPass>(args), cuda.stream>>>(args, Layout(args));
  });
}

}  // namespace myop::kernels::attention
