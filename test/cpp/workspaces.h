// Scratch memory for kernels that a test calls without torch.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/common/backend.h"

class TestWorkspace final : public myop::kernels::Workspace {
 public:
  using Block = std::shared_ptr<void>;

  explicit TestWorkspace(std::function<Block(int64_t)> make_block) : make_block_(std::move(make_block)) {}

  size_t blocks() const override { return blocks_.size(); }

 private:
  void* allocate(int64_t bytes) override { return blocks_.emplace_back(make_block_(bytes)).get(); }
  void keep_first(size_t blocks) override { blocks_.resize(blocks); }

  std::function<Block(int64_t)> make_block_;
  std::vector<Block> blocks_;
};
