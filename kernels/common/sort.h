// A stable sort on CUDA, whose time follows the length of the keys.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/workspace.h"

namespace myop::kernels {

// Returns the values in the order of their keys' last `key_bits` bits. It overwrites both arrays.
const int32_t* sort_by_key(Cuda cuda, Workspace& workspace, uint64_t* keys, int32_t* values, int64_t count,
                           int key_bits);

}  // namespace myop::kernels
