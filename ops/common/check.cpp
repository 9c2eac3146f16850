#include "ops/common/check.h"

#include <algorithm>
#include <sstream>
#include <string>

namespace myop {
namespace {

bool is_floating(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
}

// As a Python user knows it, such as "float32".
std::string dtype_name(at::ScalarType dtype) {
  return dtype == at::ScalarType::Undefined ? "None" : std::string(c10::getDtypeNames(dtype).first);
}

// Symbolic sizes are taken to be equal from here on, without fixing their value.
bool same_size(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

// Such as "[N, 3] with N = 4".
std::string describe(std::initializer_list<Extent> shape) {
  std::ostringstream list;
  std::ostringstream bindings;
  for (const Extent& extent : shape) {
    list << (&extent == shape.begin() ? "" : ", ");
    if (extent.label != nullptr) list << extent.label;
    if (!extent.size.has_value()) continue;
    if (extent.label == nullptr) {
      list << *extent.size;
    } else {
      bindings << (bindings.tellp() == 0 ? " with " : ", ") << extent.label << " = " << *extent.size;
    }
  }
  return c10::str("[", list.str(), "]", bindings.str());
}

bool matches(c10::SymIntArrayRef sizes, std::initializer_list<Extent> expected) {
  return std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end(),
                    [](const c10::SymInt& size, const Extent& extent) {
                      return !extent.size.has_value() || same_size(size, *extent.size);
                    });
}

}  // namespace

void Check::shape(Argument argument, std::initializer_list<Extent> expected) const {
  TORCH_CHECK(argument.tensor.defined(), op, ": ", argument.name, " must be a tensor, got None");
  shape(argument.name, argument.tensor.sym_sizes(), expected);
}

void Check::shape(const char* name, c10::SymIntArrayRef sizes, std::initializer_list<Extent> expected) const {
  TORCH_CHECK(matches(sizes, expected), op, ": ", name, " must be ", describe(expected), ", got ", sizes);
}

void Check::rows(Argument argument, Extent last) const {
  TORCH_CHECK(argument.tensor.defined(), op, ": ", argument.name, " must be a tensor, got None");
  const c10::SymIntArrayRef sizes = argument.tensor.sym_sizes();
  TORCH_CHECK(!sizes.empty() && matches(sizes.back(), {last}), op, ": ", argument.name, " must be ",
              describe({"...", std::move(last)}), ", got ", sizes);
}

void Check::floating(Argument argument) const {
  const auto dtype = argument.tensor.scalar_type();
  TORCH_CHECK(is_floating(dtype), op, ": ", argument.name,
              " must be float32, float64, float16 or bfloat16, got ", dtype_name(dtype));
}

void Check::number(Argument argument) const {
  const auto dtype = argument.tensor.scalar_type();
  const bool integer =
      c10::isIntegralType(dtype, /*includeBool=*/false) && !c10::isBarebonesUnsignedType(dtype);
  TORCH_CHECK(integer || is_floating(dtype), op, ": ", argument.name,
              " must be float32, float64, float16, bfloat16, a signed integer or uint8, got ",
              dtype_name(dtype));
}

void Check::index(Argument argument) const {
  const auto dtype = argument.tensor.scalar_type();
  TORCH_CHECK(dtype == at::kInt || dtype == at::kLong, op, ": ", argument.name,
              " must be int32 or int64, got ", dtype_name(dtype));
}

void Check::boolean(Argument argument) const {
  const auto dtype = argument.tensor.scalar_type();
  TORCH_CHECK(dtype == at::kBool, op, ": ", argument.name, " must be bool, got ", dtype_name(dtype));
}

void Check::countable(Argument argument, int64_t dim, const char* things) const {
  // A symbolic size is checked when the operator runs. Here the check would become a guard.
  const int64_t size = argument.tensor.sym_size(dim).maybe_as_int().value_or(0);
  TORCH_CHECK(size <= int64_t{1} << 30, op, ": ", argument.name, " must have at most 2^30 ", things, ", got ",
              size);
}

void Check::same_dtype(Argument argument, Argument other) const {
  const auto dtype = argument.tensor.scalar_type();
  const auto expected = other.tensor.scalar_type();
  TORCH_CHECK(dtype == expected, op, ": ", argument.name, " must be ", dtype_name(expected), " like ",
              other.name, ", got ", dtype_name(dtype));
}

void Check::same_device(Argument argument, Argument other) const {
  const auto device = argument.tensor.device();
  const auto expected = other.tensor.device();
  TORCH_CHECK(device == expected, op, ": ", argument.name, " must be on ", expected, " like ", other.name,
              ", got ", device);
}

void Check::like(Argument argument, Argument other) const {
  same_dtype(argument, other);
  same_device(argument, other);
  const auto sizes = argument.tensor.sym_sizes();
  const auto expected = other.tensor.sym_sizes();
  TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end(), same_size), op, ": ",
              argument.name, " must be ", expected, " like ", other.name, ", got ", sizes);
}

void Check::floating_beside(Argument argument, Argument other, std::initializer_list<Extent> expected) const {
  shape(argument, expected);
  floating(argument);
  same_device(argument, other);
}

void Check::result_gradient(const at::Tensor& grad, c10::SymIntArrayRef sizes, Argument other) const {
  same_dtype({"grad", grad}, other);
  same_device({"grad", grad}, other);
  const auto given = grad.sym_sizes();
  TORCH_CHECK(std::equal(given.begin(), given.end(), sizes.begin(), sizes.end(), same_size), op,
              ": grad must be ", sizes, " like the result, got ", given);
}

void Check::clouds(const at::Tensor& points) const {
  shape({"points", points}, {"B", "N", 3});
  floating({"points", points});
  countable({"points", points}, 1, "points in a cloud");
}

void Check::beside_clouds(Argument argument, const at::Tensor& points, const char* count,
                          Extent width) const {
  floating_beside(argument, {"points", points}, {{"B", points.sym_size(0)}, count, std::move(width)});
}

}  // namespace myop
