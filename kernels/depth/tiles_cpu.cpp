// The dense convolution: columns for a tile of pixels and a block of inputs, times a block of weights. All
// three matrices of a product stay near the L2 cache's size, and have the layout of the tensors, so that no
// gather has to transpose.
#include "kernels/common/block_product.h"
#include "kernels/common/parallel.h"
#include "kernels/depth/links_cpu.h"

namespace myop::kernels::depth {
namespace {

constexpr int64_t kTilePixels = 128;
// A product of bfloat16 pairs takes twice these: its factors are half the size, and it is so fast that
// building the columns and reloading the sums would show.
constexpr int64_t kMostOutputs = 256;
constexpr int64_t kMostInner = 320;  // slots times inputs

// `count` items in blocks of up to `most`, as equal as whole vectors allow.
struct Blocks {
  int64_t items;
  int64_t size;
  int64_t count;

  Blocks(int64_t all, int64_t most) : items(all) {
    constexpr int64_t kWidestVector = 16;
    const int64_t even = ceil_div(all, ceil_div(all, most));
    size = std::min(all, ceil_div(even, kWidestVector) * kWidestVector);
    count = ceil_div(all, size);
  }
  int64_t first(int64_t block) const { return block * size; }
  int64_t size_of(int64_t block) const { return std::min(size, items - first(block)); }
};

Blocks input_blocks(const Pass& pass, int64_t depth) {
  return {pass.channels.inputs, std::max<int64_t>(depth * kMostInner / pass.sweep.slots() / 16, 1) * 16};
}

int64_t work_of(const Pass& pass) {
  const Channels& channels = pass.channels;
  return pass.sweep.targets.pixels() * pass.sweep.slots() * channels.groups * channels.inputs *
         ceil_div<int64_t>(channels.outputs, 32);
}

// The slots that a tile's products cover. A pair of bfloat16 must not straddle their edge.
template <class A>
SlotRange slots_to_multiply(const Pass& pass, const TileLinks<A>& links) {
  const bool skips = links.live_slots().count() > 0 && pass.channels.inputs % 2 == 0;
  return skips ? links.live_slots() : SlotRange{0, pass.sweep.slots()};
}

// Columns for `inputs` channels from `first`: [pixels, slots x inputs], or its transpose from planes.
template <class T, class A>
void fill_columns(Matrix<A>& columns, const Pass& pass, const TileLinks<A>& links, SlotRange slots,
                  int64_t first, int64_t inputs) {
  const int64_t pixels = links.padded_pixels();
  const T* channels = pass.source.channel<T>(first);
  if (has_adjacent_channels(pass)) {
    columns.resize(pixels, slots.count() * inputs);
    const int64_t stride = columns.stride();
    const int64_t* sources = links.sources(slots.first);
    const A* factors = links.factors(slots.first);
    constexpr int64_t kPixelsAhead = 12;
    const int64_t newest = pass.sweep.backward ? 0 : (slots.count() - 1) * pixels;
    dispatch_row<T>(inputs, [&](const auto row) {
      A* line = columns[0];
      for (int64_t pixel = 0; pixel < pixels; ++pixel, line += stride) {
        Vec<A>(0).store(line + stride - Vec<A>::size());
        // One slot reads furthest down the image, where no tile has been.
        const int64_t ahead = sources[newest + std::min(pixel + kPixelsAhead, pixels - 1)];
        prefetch(channels + std::max<int64_t>(ahead, 0), row.size * sizeof(T));
        A* to = line;
        for (int64_t link = pixel; link < slots.count() * pixels; link += pixels, to += row.size) {
          if (sources[link] < 0) {
            std::fill_n(to, row.size, A{0});
            continue;
          }
          row.for_each_lanes([to, from = channels + sources[link], factor = factors[link]](
                                 auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
            lanes.store(to + c, lanes.load(from + c) * typename decltype(lanes)::Value(factor));
          });
        }
      }
    });
    return;
  }
  // A few planes at a time: more would evict each other where their distance is a power of two.
  constexpr int64_t kPlanes = 8;
  const int64_t stride = pass.source.channel_stride;
  columns.resize(slots.count() * inputs, pixels);
  for (int64_t input = 0; input < inputs; input += kPlanes) {
    for (int64_t slot = slots.first; slot < slots.end; ++slot) {
      for (int64_t pixel = 0; pixel < pixels; pixel += Vec<A>::size()) {
        A* to = columns[(slot - slots.first) * inputs + input] + pixel;
        links.for_each_scaled(channels + input * stride, stride, std::min(kPlanes, inputs - input), slot,
                              pixel, [to, pixels](int64_t i, const Vec<A>& values) MYOP_INLINE_LAMBDA {
                                values.store(to + i * pixels);
                              });
      }
    }
  }
}

// For each group, block of outputs and block of inputs: [slots x inputs, outputs], or its transpose for
// planes.
template <class T, class A = Acc<T>>
std::vector<Matrix<A>> pack_weights(const ConvolveArgs& args, const BlockProduct<T>& product,
                                    const Blocks& outputs, const Blocks& inputs) {
  const Sweep& sweep = args.pass.sweep;
  const Filter& filter = args.filter;
  const bool adjacent = has_adjacent_channels(args.pass);
  std::vector<Matrix<A>> blocks(args.pass.channels.groups * outputs.count * inputs.count);
  parallel_for(
      std::ssize(blocks), outputs.size * inputs.size * sweep.slots(), [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) {
          const int64_t input_block = index % inputs.count;
          const int64_t output_block = index / inputs.count % outputs.count;
          const int64_t width = inputs.size_of(input_block);
          const int64_t height = outputs.size_of(output_block);
          const T* corner = static_cast<const T*>(filter.data) +
                            filter.offset(index / inputs.count / outputs.count, outputs.first(output_block),
                                          inputs.first(input_block), 0, 0);
          Matrix<A> rows;
          rows.resize_to_zeros(height, sweep.slots() * width);
          for (int64_t output = 0; output < height; ++output) {
            A* to = rows[output];
            for (int row = 0; row < sweep.slot_rows; ++row) {
              for (int column = 0; column < sweep.slot_columns; ++column) {
                const T* from = corner + filter.offset(0, output, 0, row, column);
                for (int64_t input = 0; input < width; ++input)
                  *to++ = cast<A>(from[input * filter.input_stride]);
              }
            }
          }
          if (adjacent) {
            blocks[index].transpose(rows, height, sweep.slots() * width);
            product.prepare_right(blocks[index], sweep.slots() * width);
          } else {
            product.prepare_left(rows, height);
            blocks[index] = std::move(rows);
          }
        }
      });
  return blocks;
}

template <class T, class A>
void store_sums(const ConvolveArgs& args, const TileLinks<A>& links, const Matrix<A>& sums, int64_t first,
                int64_t outputs) {
  const Image& target = args.pass.target;
  const T* bias = args.bias == nullptr ? nullptr : static_cast<const T*>(args.bias) + first;
  if (has_adjacent_channels(args.pass)) {
    for (int64_t pixel = 0; pixel < links.pixels(); ++pixel) {
      T* to = target.channel<T>(first) + links.target(pixel);
      AnyRow<T>{outputs}.for_each_lanes([&](auto lanes, int64_t c) MYOP_INLINE_LAMBDA {
        const auto sum = lanes.load(sums[pixel] + c);
        lanes.store(to + c, bias == nullptr ? sum : sum + lanes.load(bias + c));
      });
    }
    return;
  }
  for (int64_t output = 0; output < outputs; ++output) {
    const Vec<A> offset(bias == nullptr ? A{0} : cast<A>(bias[output]));
    for (int64_t pixel = 0; pixel < links.pixels(); pixel += Vec<A>::size())
      links.targets().store(target.channel<T>(first + output), pixel,
                            Vec<A>::loadu(sums[output] + pixel) + offset);
  }
}

template <class T, class A = Acc<T>>
void convolve(const ConvolveArgs& args) {
  const Pass& pass = args.pass;
  const Channels& channels = pass.channels;
  const bool adjacent = has_adjacent_channels(pass);
  const BlockProduct<T> product;
  const Blocks outputs(channels.outputs, product.depth() * kMostOutputs);
  const Blocks inputs = input_blocks(pass, product.depth());
  const std::vector<Matrix<A>> weights = pack_weights<T>(args, product, outputs, inputs);
  const int64_t tiles = ceil_div(pass.sweep.targets.pixels(), kTilePixels);

  parallel_for(
      tiles * outputs.count, work_of(pass) / (tiles * outputs.count), [&](int64_t begin, int64_t end) {
        TileLinks<A> links;
        Matrix<A> columns;
        Matrix<A> sums;
        for (int64_t task = begin; task < end; ++task) {
          links.fill(pass, task % tiles, kTilePixels);
          const int64_t output_block = task / tiles;
          const int64_t height = outputs.size_of(output_block);
          const int64_t pixels = links.padded_pixels();
          const SlotRange slots = slots_to_multiply(pass, links);
          sums.resize(adjacent ? pixels : height, adjacent ? height : pixels);
          for (int64_t group = 0; group < channels.groups; ++group) {
            for (int64_t block = 0; block < inputs.count; ++block) {
              const int64_t width = inputs.size_of(block);
              const int64_t inner = slots.count() * width;
              const int64_t skipped = slots.first * width / product.depth();
              const Rows<A> filter =
                  weights[(group * outputs.count + output_block) * inputs.count + block].rows();
              fill_columns<T>(columns, pass, links, slots, group * channels.inputs + inputs.first(block),
                              width);
              if (adjacent) {
                product.prepare_left(columns, pixels);
                product.multiply(block > 0, sums.rows(), columns.rows(), filter.from(skipped, 0),
                                 {pixels, height, inner});
              } else {
                product.prepare_right(columns, inner);
                product.multiply(block > 0, sums.rows(), filter.from(0, skipped), columns.rows(),
                                 {height, pixels, inner});
              }
            }
            store_sums<T>(args, links, sums, group * channels.outputs + outputs.first(output_block), height);
          }
        }
      });
}

// The gradient's `outputs` channels from `first`: [pixels, outputs], or its transpose from planes.
template <class T, class A>
void fill_gradient(Matrix<A>& grads, const Pass& pass, const TileLinks<A>& links, int64_t first,
                   int64_t outputs) {
  if (has_adjacent_channels(pass)) {
    grads.resize(links.pixels(), outputs);
    for (int64_t pixel = 0; pixel < links.pixels(); ++pixel)
      grads.load_row(pixel, pass.target.channel<T>(first) + links.target(pixel), outputs);
    return;
  }
  grads.resize(outputs, links.pixels());
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t pixel = 0; pixel < links.pixels(); pixel += Vec<A>::size())
      links.at_targets(pass.target.channel<T>(first + output), pixel).store(grads[output] + pixel);
  }
}

template <class T, class A = Acc<T>>
void weight_gradient(const WeightGradientArgs& args) {
  const Pass& pass = args.pass;
  const Channels& channels = pass.channels;
  const int64_t slots = pass.sweep.slots();
  const bool adjacent = has_adjacent_channels(pass);
  const BlockProduct<T> product;
  const Blocks outputs(channels.outputs, product.depth() * kMostOutputs);
  const Blocks inputs = input_blocks(pass, product.depth());

  const int64_t tasks = args.copies * channels.groups * outputs.count * inputs.count;
  parallel_queue(tasks, work_of(pass), [&](int64_t task) {
    const int64_t first_input = inputs.first(task % inputs.count);
    const int64_t width = inputs.size_of(task % inputs.count);
    const int64_t first_output = outputs.first(task / inputs.count % outputs.count);
    const int64_t height = outputs.size_of(task / inputs.count % outputs.count);
    const int64_t group = task / inputs.count / outputs.count % channels.groups;
    const int64_t copy = task / inputs.count / outputs.count / channels.groups;
    const int64_t inner = slots * width;

    Matrix<A> columns;
    Matrix<A> grads;
    Matrix<A> turned;
    Matrix<A> sums;
    sums.resize_to_zeros(adjacent ? height : inner, adjacent ? inner : height);
    for_each_tile_of_copy<A>(args, copy, kTilePixels, [&](const TileLinks<A>& links) {
      const SlotRange live = slots_to_multiply(pass, links);
      const int64_t pixels = links.padded_pixels();
      fill_columns<T>(columns, pass, links, live, group * channels.inputs + first_input, width);
      fill_gradient<T>(grads, pass, links, group * channels.outputs + first_output, height);
      if (adjacent) {
        turned.transpose(grads, links.pixels(), height);
        product.prepare_left(turned, height);
        product.prepare_right(columns, pixels);
        product.multiply(true, sums.rows().from(0, live.first * width), turned.rows(), columns.rows(),
                         {height, live.count() * width, pixels});
      } else {
        turned.transpose(grads, height, pixels);
        product.prepare_left(columns, live.count() * width);
        product.prepare_right(turned, pixels);
        product.multiply(true, sums.rows().from(live.first * width, 0), columns.rows(), turned.rows(),
                         {live.count() * width, height, pixels});
      }
    });

    if (!adjacent) turned.transpose(sums, inner, height);
    for (int64_t output = 0; output < height; ++output) {
      const int64_t row = (copy * channels.groups + group) * channels.outputs + first_output + output;
      for (int64_t slot = 0; slot < slots; ++slot) {
        std::copy_n((adjacent ? sums : turned)[output] + slot * width, width,
                    static_cast<A*>(args.sums) + (row * slots + slot) * channels.inputs + first_input);
      }
    }
  });
}

}  // namespace

template <>
void convolve_tiles(ThisCpu, const ConvolveArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() { convolve<T>(args); });
}

template <>
void weight_gradient_of_tiles(ThisCpu, const WeightGradientArgs& args) {
  dispatch_floating(args.pass.dtype, [&]<class T>() { weight_gradient<T>(args); });
}

}  // namespace myop::kernels::depth
