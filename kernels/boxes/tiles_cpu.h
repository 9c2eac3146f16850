// Points against boxes on the CPU, in blocks that stay in the cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/boxes/pool.h"
#include "kernels/boxes/shapes_math.h"

namespace myop::kernels::boxes {
inline namespace CPU_CAPABILITY {

constexpr int64_t kTile = 1024;
constexpr int64_t kBand = 32;

// Some points, axis by axis, which stay in the cache while a band of boxes passes over them.
template <class Real>
class PointTile {
 public:
  PointTile(const BoxedClouds<Real>& clouds, int64_t cloud, int64_t first)
      : size_(std::min(kTile, clouds.points - first)) {
    const Real* xyz = clouds.xyz + (cloud * clouds.points + first) * 3;
    for (int64_t i = 0; i < size_; ++i) {
      for (int axis = 0; axis < 3; ++axis) axes_[axis][i] = xyz[3 * i + axis];
    }
  }

  int64_t size() const { return size_; }

  void mark(const Enclosure<Real> box, uint8_t* __restrict inside) const {
    for (int64_t i = 0, size = size_; i < size; ++i) {
      inside[i] = static_cast<uint8_t>(box.holds(axes_[0][i], axes_[1][i], axes_[2][i]));
    }
  }

  // Calls body(point of the tile) for those that the box holds, in order, until it returns false.
  template <class Body>
  void for_each_inside(const Enclosure<Real>& box, const Body& body) const {
    std::array<uint8_t, kTile> inside;
    mark(box, inside.data());
    for (int64_t next = 0;; ++next) {
      const auto* hit = static_cast<const uint8_t*>(std::memchr(inside.data() + next, 1, size_ - next));
      if (hit == nullptr) return;
      next = hit - inside.data();
      if (!body(next)) return;
    }
  }

 private:
  int64_t size_;
  std::array<std::array<Real, kTile>, 3> axes_;
};

// Some boxes of one cloud.
template <class Real>
struct BoxBand {
  int64_t cloud;
  int64_t first;  // counted through all clouds
  int64_t size;
  std::array<Enclosure<Real>, kBand> boxes;

  static int64_t per_cloud(const BoxedClouds<Real>& clouds) { return ceil_div(clouds.boxes, kBand); }

  BoxBand(const BoxedClouds<Real>& clouds, int64_t band)
      : cloud(band / per_cloud(clouds)),
        first(cloud * clouds.boxes + band % per_cloud(clouds) * kBand),
        size(std::min(kBand, (cloud + 1) * clouds.boxes - first)) {
    for (int64_t i = 0; i < size; ++i) {
      boxes[i] = Enclosure<Real>::read(clouds.values + (first + i) * kBoxValues, clouds.margin);
    }
  }
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::boxes
