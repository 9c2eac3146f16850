// Element types as values, for argument structs.
#pragma once

namespace myop::kernels {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kUInt8, kInt8, kInt16, kInt32, kInt64 };

}  // namespace myop::kernels
