// Three padded rows in the arithmetic type slide down the image, and the loops along them become vector code.
#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/rows.h"
#include "kernels/image/sobel.h"
#include "kernels/image/sobel_math.h"

namespace myop::kernels::image {
namespace {

template <class T, class From, class To>
MYOP_INLINE void convert_row(const From* from, To* to, int64_t width) {
  AnyRow<T>{width}.for_each_lanes([&](auto lanes, int64_t x)
                                      MYOP_INLINE_LAMBDA { lanes.store(to + x, lanes.load(from + x)); });
}

// The last three rows of an array, from row -1 on, each with a place to either side.
template <class A>
class Window {
 public:
  explicit Window(int64_t width) : stride_(width + 2), values_(3 * stride_) {}

  A* operator[](int64_t y) { return values_.data() + (y + 1) % 3 * stride_; }

  void pad(int64_t y, A sign) {
    A* row = (*this)[y];
    row[0] = sign * row[1];
    row[stride_ - 1] = sign * row[stride_ - 2];
  }

  void repeat(int64_t from, int64_t to, A sign) {
    std::transform((*this)[from], (*this)[from] + stride_, (*this)[to],
                   [=](A value) { return sign * value; });
  }

 private:
  int64_t stride_;
  std::vector<A> values_;
};

// Some rows of one plane.
template <class T>
class Band {
 public:
  using A = Acc<T>;

  explicit Band(const SobelArgs& args) : args_(args), pixels_(args.width), line_(args.width) {}

  void forward(int64_t plane, int64_t begin, int64_t end) {
    load(plane, begin - 1);
    load(plane, begin);
    for (int64_t y = begin; y < end; ++y) {
      load(plane, y + 1);
      const A* above = pixels_[y - 1];
      const A* level = pixels_[y];
      const A* below = pixels_[y + 1];
      store(plane, y, [=](int64_t x) { return Slopes<A>::at(above + x, level + x, below + x).magnitude(); });
    }
  }

  void backward(int64_t plane, int64_t begin, int64_t end) {
    Window<A> across(args_.width);
    Window<A> down(args_.width);
    const auto mirror = [&](int64_t from, int64_t to) {
      across.repeat(from, to, 1);
      down.repeat(from, to, -1);
    };
    const int64_t first = std::max<int64_t>(begin - 1, 0);
    load(plane, first - 1);
    load(plane, first);
    for (int64_t y = first; y <= end; ++y) {
      if (y < args_.height) {
        load(plane, y + 1);
        convert_row<T>(static_cast<const T*>(args_.grad) + start_of(plane, y), line_.data(), args_.width);
        pull_back(y, across[y] + 1, down[y] + 1);
        across.pad(y, -1);
        down.pad(y, 1);
      }
      if (y == 0) mirror(0, -1);
      if (y == args_.height) mirror(y - 1, y);
      if (y <= begin) continue;
      const std::array<const A*, 5> rows{across[y - 2], across[y - 1], across[y], down[y - 2], down[y]};
      store(plane, y - 1, [=](int64_t x) {
        return slope_across(rows[0] + x, rows[1] + x, rows[2] + x) + slope_down(rows[3] + x, rows[4] + x);
      });
    }
  }

 private:
  int64_t start_of(int64_t plane, int64_t y) const { return (plane * args_.height + y) * args_.width; }

  void load(int64_t plane, int64_t y) {
    const int64_t start = start_of(plane, std::clamp<int64_t>(y, 0, args_.height - 1));
    convert_row<T>(static_cast<const T*>(args_.image) + start, pixels_[y] + 1, args_.width);
    pixels_.pad(y, 1);
  }

  void pull_back(int64_t y, A* __restrict across, A* __restrict down) {
    const A* above = pixels_[y - 1];
    const A* level = pixels_[y];
    const A* below = pixels_[y + 1];
    const A* grads = line_.data();
    for (int64_t x = 0, width = args_.width; x < width; ++x) {
      const Slopes<A> pulled = Slopes<A>::at(above + x, level + x, below + x).pulled_back(grads[x]);
      across[x] = pulled.across;
      down[x] = pulled.down;
    }
  }

  template <class Value>
  static void fill(A* __restrict row, int64_t width, Value value) {
    for (int64_t x = 0; x < width; ++x) row[x] = value(x);
  }

  template <class Value>
  void store(int64_t plane, int64_t y, const Value& value) {
    T* out = static_cast<T*>(args_.out) + start_of(plane, y);
    if constexpr (std::is_same_v<T, A>) {
      fill(out, args_.width, value);
    } else {
      fill(line_.data(), args_.width, value);
      convert_row<T>(line_.data(), out, args_.width);
    }
  }

  const SobelArgs& args_;
  Window<A> pixels_;
  std::vector<A> line_;
};

template <class T>
void for_each_band(const SobelArgs& args, void (Band<T>::*pass)(int64_t, int64_t, int64_t)) {
  parallel_for(args.planes * args.height, args.width, [&](int64_t begin, int64_t end) {
    Band<T> band(args);
    for (int64_t plane = begin / args.height; plane * args.height < end; ++plane) {
      const int64_t top = plane * args.height;
      (band.*pass)(plane, std::max(begin, top) - top, std::min(end - top, args.height));
    }
  });
}

}  // namespace

template <>
void sobel(ThisCpu, const SobelArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() { for_each_band(args, &Band<T>::forward); });
}

template <>
void sobel_backward(ThisCpu, const SobelArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() { for_each_band(args, &Band<T>::backward); });
}

}  // namespace myop::kernels::image
