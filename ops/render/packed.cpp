#include "ops/render/packed.h"

namespace myop::render {

PackedSamples::PackedSamples(const char* op, Argument values, const Tensor& offsets)
    : op_(op), values_(values), offsets_(offsets) {
  const Check check{op};
  check.shape(values, {"S"});
  check.floating(values);
  check_offsets_shape(check, {"offsets", offsets});
  check.same_device({"offsets", offsets}, values);
}

void PackedSamples::check_channels(Argument argument) const {
  Check{op_}.floating_beside(argument, values_, {{"S", samples()}, "C"});
}

bool PackedSamples::prepare_launch() const {
  if (offsets_.is_meta()) return false;
  const bool has_rays = offsets_.size(0) > 1;
  if (!has_rays || !offsets_.is_cuda()) check_offsets(op_, {"offsets", offsets_}, values_.tensor.size(0));
  return has_rays;
}

Intervals::Intervals(const char* op, Argument values, const Tensor& t_starts, const Tensor& t_ends,
                     const Tensor& offsets)
    : PackedSamples(op, values, offsets), t_starts_(t_starts), t_ends_(t_ends) {
  Check{op}.floating_beside({"t_starts", t_starts}, values, {{"S", samples()}});
  Check{op}.floating_beside({"t_ends", t_ends}, values, {{"S", samples()}});
}

void check_grad(const Check& check, const char* name, const OptionalTensor& grad, Argument values,
                std::initializer_list<Extent> shape) {
  if (grad.has_value()) check.floating_beside({name, *grad}, values, shape);
}

}  // namespace myop::render
