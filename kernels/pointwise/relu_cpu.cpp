#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/pointwise/relu.h"

namespace myop::kernels::pointwise {

template <>
void relu(ThisCpu, const ReluArgs& args) {
  dispatch_number(args.dtype, [&]<class T>() {
    using V = Vec<Acc<T>>;
    const auto rectify = [](const V& gate, const V& values) { return V::blendv(values, V(0), gate <= V(0)); };
    parallel_for(args.count, 1, [&](int64_t begin, int64_t end) {
      at::vec::map2(rectify, static_cast<T*>(args.out) + begin, static_cast<const T*>(args.gate) + begin,
                    static_cast<const T*>(args.values) + begin, end - begin);
    });
  });
}

}  // namespace myop::kernels::pointwise
