// Argument checks. They take symbolic sizes, so they serve Meta kernels without fixing a dynamic size.
#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <optional>

namespace myop {

// A tensor and its name in the schema.
struct Argument {
  const char* name;
  const at::Tensor& tensor;
};

// One dimension of an expected shape: a number such as 8, a free size such as "F", or {"N", its size}.
struct Extent {
  const char* label = nullptr;
  std::optional<c10::SymInt> size;

  // NOLINTBEGIN(*-explicit-*): shapes are written as plain lists
  Extent(int size) : size(size) {}
  Extent(const char* label) : label(label) {}
  // NOLINTEND(*-explicit-*)
  Extent(const char* label, c10::SymInt size) : label(label), size(std::move(size)) {}
};

// Each failure reads like "myop::trilinear: feats must be [N, 8, F], got [4, 7, 2]".
struct Check {
  const char* op;

  void shape(Argument argument, std::initializer_list<Extent> expected) const;
  void shape(const char* name, c10::SymIntArrayRef sizes, std::initializer_list<Extent> expected) const;
  void rows(Argument argument, Extent last) const;  // [..., last]
  void floating(Argument argument) const;
  void number(Argument argument) const;  // floating or integer
  void index(Argument argument) const;   // int32 or int64
  void boolean(Argument argument) const;
  void countable(Argument argument, int64_t dim, const char* things) const;  // by an int32
  void same_dtype(Argument argument, Argument other) const;
  void same_device(Argument argument, Argument other) const;
  void like(Argument argument, Argument other) const;  // in shape, type and device

  // Of any floating type, on the device of the other.
  void floating_beside(Argument argument, Argument other, std::initializer_list<Extent> expected) const;
  // The gradient to a result of these sizes, which has the type and the device of `other`.
  void result_gradient(const at::Tensor& grad, c10::SymIntArrayRef sizes, Argument other) const;

  // [B, N, 3], with few enough points for 32-bit indices.
  void clouds(const at::Tensor& points) const;
  // [B, count, width], with a floating type of its own.
  void beside_clouds(Argument argument, const at::Tensor& points, const char* count, Extent width) const;
};

}  // namespace myop
