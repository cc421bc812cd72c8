// Orders points so that neighbours in the list are near in space. It bears on speed alone.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace layerzoo {

template <typename Real>
struct PlacedPoint {
  std::array<Real, 3> axes;
  uint32_t index;
};

constexpr double kShortestSide = 1e-300;  // whose cells still have a finite reciprocal

// Sorts by the cells of a grid over the points' box, along a Z curve, and then each cell that holds
// more than `enough` points by a grid of its own. So outliers and dense spots cost a pass each.
template <typename Real>
void order_in_space(std::span<PlacedPoint<Real>> points, std::span<PlacedPoint<Real>> spare,
                    size_t enough) {
  if (points.size() <= enough) return;
  std::array<Real, 3> low = points[0].axes, high = low;
  for (const auto& point : points) {
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = std::min(low[axis], point.axes[axis]);
      high[axis] = std::max(high[axis], point.axes[axis]);
    }
  }

  // Each bit of a cell's number halves the widest side that is left.
  const int bits = std::clamp<int>(std::bit_width(points.size() / enough) + 2, 3, 12);
  std::array<double, 3> side;
  std::array<std::vector<uint16_t>, 3> codes{{{0}, {0}, {0}}};
  for (int axis = 0; axis < 3; ++axis) side[axis] = double{high[axis]} - low[axis];
  if (*std::ranges::max_element(side) < kShortestSide) return;
  for (int bit = bits - 1; bit >= 0; --bit) {
    const int axis = std::ranges::max_element(side) - side.begin();
    side[axis] /= 2;
    std::vector<uint16_t>& code = codes[axis];
    code.resize(2 * code.size());
    for (size_t i = code.size(); i-- > 0;) code[i] = code[i / 2] | (i % 2) << bit;
  }
  std::array<double, 3> scale;
  for (int axis = 0; axis < 3; ++axis) {
    scale[axis] = codes[axis].size() > 1 ? 0.9999 / side[axis] : 0;
  }

  std::vector<uint16_t> cells(points.size());
  std::vector<uint32_t> ends(size_t{1} << bits);
  for (size_t i = 0; i < points.size(); ++i) {
    uint16_t cell = 0;
    for (int axis = 0; axis < 3; ++axis) {
      cell |=
          codes[axis][static_cast<int>((double{points[i].axes[axis]} - low[axis]) * scale[axis])];
    }
    ++ends[cells[i] = cell];
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0u);
  for (size_t i = 0; i < points.size(); ++i) spare[ends[cells[i]]++] = points[i];
  std::copy_n(spare.begin(), points.size(), points.begin());

  uint32_t begin = 0;
  for (const uint32_t end : ends) {
    order_in_space(points.subspan(begin, end - begin), spare, enough);
    begin = end;
  }
}

}  // namespace layerzoo
