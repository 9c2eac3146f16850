// depthconv on tensor cores: its gather policy, and parts that bound the workspace.
#include <numbers>

#include "kernels/conv/channels_last.h"
#include "kernels/depth/depth.h"
#include "kernels/depth/entries_math.h"
#include "kernels/gemm/implicit_gemm.cuh"
#include "kernels/gemm/wgrad.cuh"

namespace myop::kernels::depth {
namespace {

constexpr int64_t kStagedBytes = 128 << 20;
// Small, so that the weights' gradient needs little more memory than that of an ordinary convolution.
constexpr int64_t kGradientBytes = 64 << 20;

// The rows are the targets, and an entry's scale is its similarity.
struct DepthGather {
  static constexpr bool kScaled = true;

  Geometry geometry;
  Image target;
  // The source holds a box of pixels. These give a pixel's row in it, and may wrap on the way.
  uint32_t image_rows;
  uint32_t line_rows;
  uint32_t origin;

  DepthGather(const Geometry& part, const Image& target, const Box& sources)
      : geometry(part),
        target(target),
        image_rows(static_cast<uint32_t>(sources.rows.count) * sources.columns.count),
        line_rows(sources.columns.count),
        origin(static_cast<uint32_t>(sources.first_image) * image_rows + sources.rows.first * line_rows +
               sources.columns.first) {}

  __device__ __forceinline__ Pixel row(int64_t index) const { return geometry.targets.pixel(index); }
  __device__ __forceinline__ Pixel next(Pixel pixel) const { return geometry.targets.after(pixel); }
  __device__ __forceinline__ int64_t target_offset(Pixel pixel) const { return target.offset(pixel); }

  template <class Body>
  __device__ __forceinline__ void for_each_entry(Pixel pixel, const Body& body, int part, int parts) const {
    const auto visit = [&](int64_t tap, const Entry<float>& entry) {
      const Pixel& from = entry.source;
      const uint32_t row =
          static_cast<uint32_t>(from.image) * image_rows - origin + from.y * line_rows + from.x;
      body(tap, entry.exists ? static_cast<int32_t>(row) : -1,
           ptx::ex2(-std::numbers::log2e_v<float> * fabsf(entry.gap)));
    };
    depth::for_each_entry<float>(geometry, pixel, visit, part, parts);
  }
};

// All but the source.
gemm::Problem problem_of(const Pass& pass) {
  return {
      pass.dtype, pass.channels,    pass.geometry.targets.pixels(), static_cast<int>(pass.geometry.taps()),
      nullptr,    pass.target.data, pass.target.channel_stride};
}

// Cuts a pass into parts of at most `max_pixels` targets, each with a source that the kernels can read.
class Parts {
 public:
  Parts(const Pass& pass, int64_t max_pixels) : pass_(pass), whole_(problem_of(pass)) {
    const Geometry& geometry = pass.geometry;
    const Box& targets = geometry.targets;
    image_ = {
        0, 1, {0, geometry.source_size(geometry.windows.y)}, {0, geometry.source_size(geometry.windows.x)}};
    const int64_t images_in_reach =
        std::min(gemm::kMaxSourceBytes / whole_.row_bytes() / image_.pixels(), targets.images);
    in_place_ = images_in_reach > 0 && pass.source.channel_stride == 1 &&
                whole_.group_vectors() * gemm::vector_size(pass.dtype) == pass.channels.inputs;
    max_pixels_ = std::min(std::max(max_pixels, gemm::wgrad::kMaxStepRows),
                           in_place_ ? targets.pixels() / targets.images * images_in_reach
                                     : geometry.pixels_within_sources(kStagedBytes / whole_.row_bytes()));
  }

  // Without its source.
  gemm::Problem largest() const {
    gemm::Problem problem = whole_;
    problem.rows = conv::first_part(pass_.geometry.targets, max_pixels_).pixels();
    return problem;
  }

  // Calls body(problem, gather). What that takes from the workspace is returned after each part.
  template <class Body>
  void for_each(Cuda cuda, const Body& body) const {
    conv::for_each_part(pass_.geometry, max_pixels_, [&](const Geometry& part) {
      const Workspace::Scope scope(cuda.workspace);
      const Box& targets = part.targets;
      const Box sources =
          in_place_ ? Box{targets.first_image, targets.images, image_.rows, image_.columns} : part.sources();
      const int64_t image_vectors = image_.pixels() * (whole_.row_bytes() / sizeof(gemm::Vector));
      gemm::Problem problem = whole_;
      problem.rows = targets.pixels();
      problem.source = in_place_ ? pass_.source.channel<gemm::Vector>(0) + targets.first_image * image_vectors
                                 : staged(cuda, sources);
      body(problem, DepthGather(part, pass_.target, sources));
    });
  }

 private:
  const gemm::Vector* staged(Cuda cuda, const Box& box) const {
    const auto [groups, inputs, outputs] = pass_.channels;
    auto* rows = cuda.workspace.take<gemm::Vector>(box.pixels() * groups * whole_.group_vectors());
    conv::to_channels_last(cuda, {pass_.dtype, groups, inputs, pass_.source, box}, whole_.group_vectors(),
                           rows);
    return rows;
  }

  const Pass& pass_;
  gemm::Problem whole_;
  Box image_;  // one of the source's
  bool in_place_;
  int64_t max_pixels_;
};

}  // namespace

void convolve_implicit_gemm(Cuda cuda, const ConvolveArgs& args) {
  const gemm::Problem whole = problem_of(args.pass);
  const gemm::PackedWeights weights = gemm::pack_weights(cuda, whole, args.filter);
  Parts(args.pass, whole.rows).for_each(cuda, [&](const gemm::Problem& part, const DepthGather& gather) {
    gemm::implicit_gemm(cuda, part, gather, weights, args.bias);
  });
}

void weight_gradient_implicit_gemm(Cuda cuda, const Pass& pass, const gemm::Weights& gradient) {
  namespace wgrad = gemm::wgrad;
  const gemm::Problem whole = problem_of(pass);
  const bool in_place = wgrad::can_read_in_place(cuda, whole);
  const int64_t max_pixels =
      kGradientBytes / wgrad::Plan(whole).bytes_per_row(whole, in_place) - (wgrad::kMaxStepRows - 1);
  const Parts parts(pass, max_pixels);
  wgrad::Partials partials = wgrad::take_partials(cuda, parts.largest());
  parts.for_each(cuda, [&](const gemm::Problem& part, const DepthGather& gather) {
    const auto* first =
        pass.target.channel<uint16_t>(0) + pass.target.offset(gather.geometry.targets.pixel(0));
    wgrad::accumulate(cuda, part, gather, partials, in_place ? first : nullptr);
  });
  wgrad::reduce(cuda, whole, partials, gradient);
}

}  // namespace myop::kernels::depth
