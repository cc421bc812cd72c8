// A thread per cloud. Points lie in spatially ordered leaves under a tree of boxes, each of which
// knows its farthest point, so that a sample visits only the boxes in which it can lower a
// distance.
#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "common/distance.h"
#include "farthest_point_sample/farthest_point_sample.h"
#include "farthest_point_sample/key.h"
#include "farthest_point_sample/spatial_order.h"

namespace layerzoo {
namespace {

constexpr int kLeaf = 64;
constexpr int kFanout = 16;
constexpr int kWorthOrdering = 48;  // samples; fewer are found sooner in the order given

// Keys by column, for the vector units.
template <typename Real, int kCount>
struct alignas(64) Keys {
  Bits<Real> distance[kCount];
  int32_t index[kCount];

  Keys() {
    std::ranges::fill(distance, kUnavailable);
    std::ranges::fill(index, 0);
  }

  void set(int slot, Key<Real> key) {
    distance[slot] = key.distance;
    index[slot] = key.index;
  }

  Key<Real> first() const {
    Bits<Real> farthest = kUnavailable;
#pragma omp simd reduction(max : farthest)
    for (int i = 0; i < kCount; ++i) farthest = distance[i] > farthest ? distance[i] : farthest;
    uint32_t lowest = UINT32_MAX;
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      lowest = std::min<uint32_t>(lowest, index[i] | -int32_t{distance[i] != farthest});
    }
    return {farthest, lowest};
  }
};

template <typename Real>
class BoxTree {
 public:
  BoxTree(const Real* points, int dimensions, const std::vector<PlacedPoint<Real>>& order)
      : points_(points),
        dimensions_(dimensions),
        stored_axes_(std::max(dimensions, 3)),
        leaves_(ceil_div(order.size(), kLeaf)),
        coordinates_(leaves_.size() * stored_axes_) {
    for (size_t count = leaves_.size(); count > 1 || levels_.empty();) {
      count = ceil_div(count, kFanout);
      levels_.emplace_back(count);
    }
    for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
      fill_leaf(leaf, std::span(order).subspan(leaf * kLeaf));
    }
  }

  // Lowers every distance by the point of this index, and returns the farthest point.
  Key<Real> add_sample(int64_t index) {
    sample_ = points_ + index * dimensions_;
    for (int axis = 0; axis < 3; ++axis) near_[axis] = axis < dimensions_ ? sample_[axis] : 0;
    return lower_node(levels_.size() - 1, 0);
  }

 private:
  struct alignas(64) Column {
    Real values[kLeaf];
  };

  // Its children's boxes around the first three axes, whose share of a distance bounds it below.
  struct Node {
    Real low[3][kFanout], high[3][kFanout];
    Keys<Real, kFanout> farthest;

    Node() {
      for (auto& side : low) std::ranges::fill(side, std::numeric_limits<Real>::infinity());
      for (auto& side : high) std::ranges::fill(side, -std::numeric_limits<Real>::infinity());
    }
  };

  void fill_leaf(size_t leaf, std::span<const PlacedPoint<Real>> order) {
    const int size = std::min<size_t>(order.size(), kLeaf);
    Column* columns = &coordinates_[leaf * stored_axes_];
    for (int i = 0; i < size; ++i) {
      leaves_[leaf].set(i, {kInfiniteBits<Real>, order[i].index});
      const Real* point = points_ + int64_t{order[i].index} * dimensions_;
      for (int axis = 0; axis < dimensions_; ++axis) columns[axis].values[i] = point[axis];
    }
    const Key<Real> key = leaves_[leaf].first();
    for (int axis = 0; axis < 3; ++axis) {
      Real low = columns[axis].values[0], high = low;
#pragma omp simd reduction(min : low) reduction(max : high)
      for (int i = 0; i < size; ++i) {
        const Real value = columns[axis].values[i];
        low = value < low ? value : low;
        high = value > high ? value : high;
      }
      size_t child = leaf;
      for (std::vector<Node>& level : levels_) {
        Node& node = level[child / kFanout];
        const int slot = child % kFanout;
        node.low[axis][slot] = std::min(node.low[axis][slot], low);
        node.high[axis][slot] = std::max(node.high[axis][slot], high);
        if (key.precedes({node.farthest.distance[slot], uint32_t(node.farthest.index[slot])})) {
          node.farthest.set(slot, key);
        }
        child /= kFanout;
      }
    }
  }

  Key<Real> lower_node(int level, size_t position) {
    Node& node = levels_[level][position];
    const auto gap = [&](int axis, int i) {
      const Real below = node.low[axis][i] - near_[axis], above = near_[axis] - node.high[axis][i];
      const Real outside = below > above ? below : above;
      return outside > 0 ? outside : 0;
    };
    uint32_t reached = 0;
#pragma GCC unroll 1
    for (int i = 0; i < kFanout; ++i) {
      const Real distance = squared_norm(gap(0, i), gap(1, i), gap(2, i));
      reached |= kSlotBits[i] & -uint32_t{bits_of(distance) < node.farthest.distance[i]};
    }
    for (; reached != 0; reached &= reached - 1) {
      const int slot = std::countr_zero(reached);
      const size_t child = position * kFanout + slot;
      node.farthest.set(slot, level == 0 ? lower_leaf(child) : lower_node(level - 1, child));
    }
    return node.farthest.first();
  }

  Key<Real> lower_leaf(size_t leaf) {
    const Column* columns = &coordinates_[leaf * stored_axes_];
    Keys<Real, kLeaf>& keys = leaves_[leaf];
    alignas(64) Real distance[kLeaf];
    const Real x = near_[0], y = near_[1], z = near_[2];
    for (int i = 0; i < kLeaf; ++i) {
      distance[i] = squared_norm(columns[0].values[i] - x, columns[1].values[i] - y,
                                 columns[2].values[i] - z);
    }
    for (int axis = 3; axis < dimensions_; ++axis) {
      const Real own = sample_[axis];
      for (int i = 0; i < kLeaf; ++i) {
        distance[i] = add_square(distance[i], columns[axis].values[i] - own);
      }
    }
    for (int i = 0; i < kLeaf; ++i)
      keys.distance[i] = std::min(keys.distance[i], bits_of(distance[i]));
    return keys.first();
  }

  // A table, since shifts by a different count per lane need AVX2.
  static constexpr auto kSlotBits = [] {
    std::array<uint32_t, kFanout> bits{};
    for (int i = 0; i < kFanout; ++i) bits[i] = 1u << i;
    return bits;
  }();

  const Real* points_;
  int dimensions_, stored_axes_;
  std::vector<Keys<Real, kLeaf>> leaves_;
  std::vector<Column> coordinates_;        // (leaves, stored axes)
  std::vector<std::vector<Node>> levels_;  // from the leaves' parents up to the root
  const Real* sample_ = nullptr;
  Real near_[3] = {};  // the sample's first three axes
};

// The finite points, halved so that no difference of two overflows.
template <typename Real>
std::vector<PlacedPoint<Real>> valid_points(const CloudToSample<Real>& cloud, int dimensions) {
  std::vector<PlacedPoint<Real>> valid;
  valid.reserve(cloud.length);
  for (int64_t i = 0; i < cloud.length; ++i) {
    const Real* point = cloud.points + i * dimensions;
    if (!is_finite_point(point, dimensions)) continue;
    PlacedPoint<Real>& placed = valid.emplace_back();
    placed.index = i;
    for (int axis = 0; axis < std::min(dimensions, 3); ++axis) placed.axes[axis] = point[axis] / 2;
  }
  return valid;
}

template <typename Real>
void sample_cloud(const CloudToSample<Real>& cloud, int dimensions) {
  std::fill_n(cloud.index, cloud.count, -1);
  std::vector<PlacedPoint<Real>> valid = valid_points(cloud, dimensions);
  const int64_t steps = std::min<int64_t>(cloud.count, valid.size());
  if (steps == 0) return;
  const uint32_t start = has_valid_start(cloud, dimensions) ? cloud.start : valid[0].index;
  std::vector<bool> available(cloud.length);
  for (const auto& point : valid) available[point.index] = true;
  if (steps >= kWorthOrdering) {
    std::vector<PlacedPoint<Real>> spare(valid.size());
    order_in_space<Real>(valid, spare, kLeaf / 2);
  }

  // A sample's distance falls to 0 like that of its duplicates, which all tie once the rest is
  // gone.
  BoxTree<Real> tree(cloud.points, dimensions, valid);
  int64_t step = 0;
  for (Key<Real> next{kInfiniteBits<Real>, start}; step < steps && next.distance > 0; ++step) {
    cloud.index[step] = cloud.first_index + next.index;
    available[next.index] = false;
    next = tree.add_sample(next.index);
  }
  for (int i = 0; step < steps; ++i) {
    if (available[i]) cloud.index[step++] = cloud.first_index + i;
  }
}

}  // namespace

void farthest_point_sample(const Sampling& sampling, CpuRuntime& runtime) {
  const int64_t grain = grain_for(64 * typical_length(sampling.batch)),
                clouds = sampling.batch.clouds;
  std::atomic<int64_t> next = 0;  // Clouds differ in length, so each thread takes the next one.
  runtime.parallel_for(clouds, grain, [&](int64_t, int64_t) {
    for (int64_t b; (b = next++) < clouds;) {
      if (sampling.dtype == DType::kFloat64) {
        sample_cloud(sampling.cloud<double>(b), sampling.dimensions);
      } else {
        sample_cloud(sampling.cloud<float>(b), sampling.dimensions);
      }
    }
  });
}

}  // namespace layerzoo
