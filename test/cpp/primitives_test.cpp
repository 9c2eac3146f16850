#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/primitives/runs.h"
#include "kernels/primitives/sort.h"
#include "test/cpp/workspaces.h"

namespace {

using myop::kernels::AnyCpu;
using myop::kernels::Workspace;
namespace primitives = myop::kernels::primitives;

TestWorkspace::Block heap_block(int64_t bytes) {
  return {::operator new(bytes), [](void* block) { ::operator delete(block); }};
}

TEST(Workspace, AScopeReturnsOnlyWhatWasTakenInIt) {
  TestWorkspace workspace(heap_block);
  workspace.take<int>(1);
  {
    const Workspace::Scope scope(workspace);
    workspace.take<int>(1);
    EXPECT_EQ(workspace.blocks(), 2);
  }
  EXPECT_EQ(workspace.blocks(), 1);
}

TEST(SortByKey, IsStableAtAnySizeAndKeyLength) {
  std::mt19937_64 random(0);
  for (const int64_t count : {0, 1, 511, 512, 100'003}) {
    for (const int bits : {1, 12, 13, 40, 64}) {
      std::vector<uint64_t> keys(count);
      for (uint64_t& key : keys) key = random() >> (64 - bits);
      std::vector<int32_t> values(count);
      std::iota(values.begin(), values.end(), 0);
      std::vector<int32_t> expected = values;
      std::stable_sort(expected.begin(), expected.end(),
                       [&](int32_t a, int32_t b) { return keys[a] < keys[b]; });

      TestWorkspace workspace(heap_block);
      const auto sorted =
          primitives::sort_by_key(AnyCpu{workspace}, {keys.data(), values.data()}, count, bits);
      EXPECT_EQ(std::vector(sorted.values, sorted.values + count), expected) << count << " keys of " << bits;
      EXPECT_TRUE(std::is_sorted(sorted.keys, sorted.keys + count));
    }
  }
}

TEST(FindRuns, WorksInPlace) {
  TestWorkspace workspace(heap_block);
  std::vector<int64_t> keys{0, 0, 7, 3, 3, 3, 9};
  const auto key_at = [&](int64_t i) { return keys[i]; };
  keys.resize(
      primitives::find_runs(AnyCpu{workspace}, key_at, std::ssize(keys), std::equal_to(), keys.data()));
  EXPECT_EQ(keys, (std::vector<int64_t>{0, 2, 3, 6}));
}

}  // namespace
