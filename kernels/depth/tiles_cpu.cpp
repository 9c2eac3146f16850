// depthconv on the CPU: its gather policy for gemm::TiledGemm.
#include "kernels/depth/entries_cpu.h"

namespace myop::kernels::depth {
namespace {

template <class T>
class TileGather {
  using A = Acc<T>;

 public:
  TileGather(const Pass& pass, const void* bias) : pass_(pass), bias_(static_cast<const T*>(bias)) {}

  void load(int64_t tile, int64_t size) { entries_.fill(pass_, tile, size); }
  int64_t rows() const { return entries_.pixels(); }
  int64_t padded_rows() const { return entries_.padded_pixels(); }
  TapRange live_taps() const { return entries_.live_taps(); }

  void im2col(Matrix<A>& columns, TapRange taps, int64_t first, int64_t inputs) const {
    const T* channels = pass_.source.template channel<T>(first);
    if (is_channels_last(pass_)) return im2col_channels_last(columns, taps, channels, inputs);
    im2col_nchw(columns, taps, channels, inputs);
  }

  void epilogue(const Matrix<A>& acc, int64_t first, int64_t outputs) const {
    const Image& target = pass_.target;
    const T* bias = bias_ == nullptr ? nullptr : bias_ + first;
    if (is_channels_last(pass_)) {
      for (int64_t pixel = 0; pixel < rows(); ++pixel)
        gemm::store_with_bias(target.channel<T>(first) + entries_.target(pixel), acc[pixel], bias, outputs);
      return;
    }
    for (int64_t output = 0; output < outputs; ++output) {
      const Vec<A> offset(bias == nullptr ? A{0} : cast<A>(bias[output]));
      for (int64_t pixel = 0; pixel < rows(); pixel += Vec<A>::size())
        entries_.targets().store(target.channel<T>(first + output), pixel,
                                 Vec<A>::loadu(acc[output] + pixel) + offset);
    }
  }

  void load_gradient(Matrix<A>& grads, int64_t first, int64_t outputs) const {
    const Image& target = pass_.target;
    if (is_channels_last(pass_)) {
      grads.resize(rows(), outputs);
      for (int64_t pixel = 0; pixel < rows(); ++pixel)
        grads.load_row(pixel, target.channel<T>(first) + entries_.target(pixel), outputs);
      return;
    }
    grads.resize(outputs, rows());
    for (int64_t output = 0; output < outputs; ++output) {
      for (int64_t pixel = 0; pixel < rows(); pixel += Vec<A>::size())
        entries_.at_targets(target.channel<T>(first + output), pixel).store(grads[output] + pixel);
    }
  }

 private:
  void im2col_channels_last(Matrix<A>& columns, TapRange taps, const T* channels, int64_t inputs) const {
    const int64_t pixels = padded_rows();
    columns.resize(pixels, taps.count() * inputs);
    const int64_t stride = columns.stride();
    const int64_t* sources = entries_.sources(taps.first);
    const A* factors = entries_.factors(taps.first);
    constexpr int64_t kPixelsAhead = 12;
    const int64_t newest = pass_.geometry.backward ? 0 : (taps.count() - 1) * pixels;
    dispatch_row<T>(inputs, [&](const auto row) {
      A* line = columns[0];
      for (int64_t pixel = 0; pixel < pixels; ++pixel, line += stride) {
        Vec<A>(0).store(line + stride - Vec<A>::size());
        // One tap reads furthest down the image, where no tile has been.
        const int64_t ahead = sources[newest + std::min(pixel + kPixelsAhead, pixels - 1)];
        prefetch(channels + std::max<int64_t>(ahead, 0), row.size * sizeof(T));
        A* to = line;
        for (int64_t entry = pixel; entry < taps.count() * pixels; entry += pixels, to += row.size) {
          if (sources[entry] < 0) {
            std::fill_n(to, row.size, A{0});
            continue;
          }
          row.for_each_lanes([to, from = channels + sources[entry], factor = factors[entry]](
                                 auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
            lanes.store(to + c, lanes.load(from + c) * typename decltype(lanes)::Value(factor));
          });
        }
      }
    });
  }

  void im2col_nchw(Matrix<A>& columns, TapRange taps, const T* channels, int64_t inputs) const {
    // A few channels at a time: more would evict each other where their distance is a power of two.
    constexpr int64_t kChannels = 8;
    const int64_t pixels = padded_rows();
    const int64_t stride = pass_.source.channel_stride;
    columns.resize(taps.count() * inputs, pixels);
    for (int64_t input = 0; input < inputs; input += kChannels) {
      for (int64_t tap = taps.first; tap < taps.end; ++tap) {
        for (int64_t pixel = 0; pixel < pixels; pixel += Vec<A>::size()) {
          A* to = columns[(tap - taps.first) * inputs + input] + pixel;
          entries_.for_each_scaled(channels + input * stride, stride, std::min(kChannels, inputs - input),
                                   tap, pixel,
                                   [to, pixels](int64_t i, const Vec<A>& values)
                                       MYOP_INLINE_LAMBDA { values.store(to + i * pixels); });
        }
      }
    }
  }

  const Pass& pass_;
  const T* bias_;
  TileEntries<A> entries_;
};

gemm::TiledProblem problem_of(const Pass& pass) {
  return {pass.channels, pass.geometry.targets.pixels(), pass.geometry.taps(), is_channels_last(pass)};
}

}  // namespace

template <>
void convolve_tiles(ThisCpu, const ConvolveArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() {
    gemm::TiledGemm<T>(problem_of(args.pass)).convolve(args.filter, [&] {
      return TileGather<T>(args.pass, args.bias);
    });
  });
}

template <>
void weight_gradient_of_tiles(ThisCpu, const WeightGradientArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() {
    gemm::TiledGemm<T>(problem_of(args.pass))
        .weight_gradient(static_cast<Acc<T>*>(args.sums), args.partials,
                         [&] { return TileGather<T>(args.pass, nullptr); });
  });
}

}  // namespace myop::kernels::depth
