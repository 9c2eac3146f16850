#include "ops/render/packed.h"

namespace myop::render {

Intervals::Intervals(const char* op, Argument values, const Tensor& t_starts, const Tensor& t_ends,
                     const Tensor& offsets)
    : op_(op), values_(values.tensor), t_starts_(t_starts), t_ends_(t_ends), offsets_(offsets) {
  const Check check{op};
  check.shape(values, {"S"});
  check.floating(values);
  for (const Argument t : {Argument{"t_starts", t_starts}, Argument{"t_ends", t_ends}}) {
    check.shape(t, {{"S", samples()}});
    check.floating(t);
    check.same_device(t, values);
  }
  check_offsets_shape(check, {"offsets", offsets});
  check.same_device({"offsets", offsets}, values);
}

bool Intervals::prepare_launch() const {
  if (values_.is_meta()) return false;
  const bool has_rays = offsets_.size(0) > 1;
  if (!has_rays || !offsets_.is_cuda()) check_offsets(op_, {"offsets", offsets_}, values_.size(0));
  return has_rays;
}

void check_grad(const Check& check, const char* name, const OptionalTensor& grad, Argument values,
                std::initializer_list<Extent> shape) {
  if (!grad.has_value()) return;
  check.shape({name, *grad}, shape);
  check.floating({name, *grad});
  check.same_device({name, *grad}, values);
}

}  // namespace myop::render
