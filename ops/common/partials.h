// Small gradients to which every point adds. Workers add to partials of their own, which are summed at the
// end.
#pragma once

#include <ATen/core/Tensor.h>

namespace myop {

// `wanted`, or fewer where partials of `elements` elements would take too much memory; at least 1.
int64_t affordable_partials(int64_t wanted, int64_t elements);

// `count` zeroed partials of the contiguous `gradient`, in its accumulator type. A single one of the same
// type is the gradient itself.
at::Tensor new_partials(int64_t count, const at::Tensor& gradient);

// Sets `gradient` to the sum, overwriting the partials. It does not depend on the number of threads.
void sum_partials(const at::Tensor& partials, at::Tensor gradient);

}  // namespace myop
