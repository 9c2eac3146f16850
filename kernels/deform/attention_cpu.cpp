#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/deform/attention_math.h"
#include "kernels/deform/corners_cpu.h"

namespace myop::kernels::deform {
namespace {

std::vector<Level> list_levels(const AttentionArgs& args) {
  if (!has_valid_shapes(args)) throw std::runtime_error(MYOP_BAD_SHAPES);
  std::vector<Level> levels;
  for (Level level{}; level.count < args.levels; levels.push_back(level)) level.advance_to(level.count, args);
  return levels;
}

template <class T>
MYOP_INLINE Corners<T> corners_of(const AttentionArgs& args, const Plane& plane,
                                  const Sample<Acc<T>>& sample) {
  return {sample, plane.level.width, args.heads * args.head_size, plane.value_offset(args)};
}

// A thread takes consecutive queries of one head, whose pixels then stay in its cache.
template <class T>
void forward(const AttentionArgs& args) {
  using A = Acc<T>;
  const std::vector<Level> levels = list_levels(args);
  const ChannelRun<T> run{args.head_size, 1};
  const int64_t elements = kCorners * args.levels * args.points * args.head_size;
  parallel_for(args.batch * args.heads * args.queries, elements, [&](int64_t begin, int64_t end) {
    std::vector<A> sum(args.head_size);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t query = job % args.queries;
      Plane plane{job / args.queries / args.heads, job / args.queries % args.heads};
      std::fill(sum.begin(), sum.end(), A{0});
      for (const Level& level : levels) {
        plane.level = level;
        for (int64_t point = 0; point < args.points; ++point) {
          corners_of<T>(args, plane, plane.read<A>(args, query, point))
              .template interpolate<true>(run, static_cast<const T*>(args.value), sum.data());
        }
      }
      copy_row(AnyRow<T>{args.head_size}, static_cast<T*>(args.out) + plane.row(args, query) * args.head_size,
               sum.data(), A{1});
    }
  });
}

// Each Plane is the work of one thread, which takes its samples in order.
template <class T>
void backward(const AttentionBackwardArgs& all) {
  using A = Acc<T>;
  const AttentionArgs& args = all.forward;
  const std::vector<Level> levels = list_levels(args);
  const ChannelRun<T> run{args.head_size, 1};
  const bool wants_gradients = SampleArrays{all.grad_locations, all.grad_weights}.has_data();
  const int64_t planes = args.batch * args.heads * args.levels;
  parallel_queue(planes, planes * args.queries * args.points * kCorners * args.head_size, [&](int64_t task) {
    // Tasks that run together write far apart.
    const Plane plane{task % args.batch, task / args.batch % args.heads,
                      levels[task / args.batch / args.heads]};
    for (int64_t query = 0; query < args.queries; ++query) {
      for (int64_t point = 0; point < args.points; ++point) {
        const Sample<A> sample = plane.read<A>(args, query, point);
        const Corners<T> corners = corners_of<T>(args, plane, sample);
        const T* grad = static_cast<const T*>(args.out) + plane.row(args, query) * args.head_size;
        if (all.sums != nullptr) corners.scatter(run, grad, static_cast<A*>(all.sums));
        if (!wants_gradients) continue;
        std::array<A, kCorners> dots{};
        corners.add_dots(run, static_cast<const T*>(args.value), grad, dots);
        plane.write(all, query, point, sample.bilinear.gradient(dots));
      }
    }
  });
}

}  // namespace

template <>
void attention(ThisCpu, const AttentionArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() { forward<T>(args); });
}

template <>
void attention_backward(ThisCpu, const AttentionBackwardArgs& args) {
  dispatch_floating(args.forward.dtype, [&]<class T>() { backward<T>(args); });
}

}  // namespace myop::kernels::deform
