#include "ops/common/autocast.h"

#include <ATen/autocast_mode.h>

namespace myop {

at::Tensor autocast_tensor(Cast policy, const at::Tensor& tensor, c10::DeviceType device) {
  if (policy == Cast::kKeep || !tensor.defined()) return tensor;
  const at::ScalarType low = at::autocast::get_autocast_dtype(device);
  const bool lowers =
      policy == Cast::kLower || (policy == Cast::kLowerOrFloat32 && tensor.scalar_type() == low);
  return at::autocast::cached_cast(lowers ? low : at::kFloat, tensor, device);
}

}  // namespace myop
