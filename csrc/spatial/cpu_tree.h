// The CPU's tree over one cloud: leaves of 32 points under nodes of 16 boxes, laid out for vectors.
//
// Median splits put the points in order. They fall on the borders of leaves and nodes, so child c
// of node n is simply entry 16 n + c of the level below, and no input makes the tree lopsided.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "common/runtime.h"
#include "spatial/point.h"

namespace layerzoo::spatial {

constexpr int kLeafPoints = 32;
constexpr int kChildren = 16;

// Calls body(begin, end) on chunks of [0, count), which threads take as they become free.
template <typename Body>
void share_out(const CpuRuntime& runtime, int64_t count, int64_t chunk, const Body& body) {
  if (count <= chunk) return body(0, count);
  std::atomic<int64_t> next = 0;
  const int64_t workers = std::min<int64_t>(runtime.threads(), ceil_div(count, chunk));
  runtime.parallel_for(workers, 1, [&](int64_t, int64_t) {
    for (int64_t begin; (begin = next.fetch_add(chunk)) < count;) {
      body(begin, std::min(begin + chunk, count));
    }
  });
}

template <typename T, int D>
struct alignas(64) Leaf {
  T x[D][kLeafPoints];
  int index[kLeafPoints];

  void set(int lane, const Point<T, D>& point) {
    for (int axis = 0; axis < D; ++axis) x[axis][lane] = point.x[axis];
    index[lane] = point.index;
  }
};

template <typename T, int D>
struct alignas(64) Node {
  T low[D][kChildren], high[D][kChildren];
  int lowest_index[kChildren];

  Node() {
    std::fill_n(low[0], D * kChildren, kInfinity<T>);
    std::fill_n(high[0], D * kChildren, -kInfinity<T>);
    std::fill_n(lowest_index, kChildren, kNoIndex);
  }

  template <int N>
  void enclose(int child, const T (&lows)[D][N], const T (&highs)[D][N], const int (&indices)[N],
               int count = N) {
    for (int axis = 0; axis < D; ++axis) {
      T least = kInfinity<T>, most = -kInfinity<T>;
#pragma omp simd reduction(min : least) reduction(max : most)
      for (int i = 0; i < count; ++i) {
        least = lows[axis][i] < least ? lows[axis][i] : least;
        most = highs[axis][i] > most ? highs[axis][i] : most;
      }
      low[axis][child] = least;
      high[axis][child] = most;
    }
    int lowest = kNoIndex;
    for (int i = 0; i < count; ++i) lowest = std::min(lowest, indices[i]);
    lowest_index[child] = lowest;
  }
};

template <typename T, int D>
class CpuTree {
 public:
  using Points = std::span<Point<T, D>>;

  CpuTree(const T* cloud, int length, int dimensions, const CpuRuntime& runtime)
      : points_(new Point<T, D>[length]) {
    int finite = 0;
    for (int i = 0; i < length; ++i) {
      const auto point = Point<T, D>::read(cloud, i, dimensions);
      // The others gather at the end, so that `order` names every point.
      points_[point.is_finite() ? finite++ : length - 1 - (i - finite)] = point;
    }
    const Points points(points_.get(), finite);
    arrange(points, runtime);
    fill_leaves(points, runtime);
    while (levels_.back().size() > 1) add_level();
  }

  int order(int64_t position) const { return points_[position].index; }
  int top_level() const { return static_cast<int>(levels_.size()) - 1; }
  const Node<T, D>& node(int level, int64_t i) const { return levels_[level][i]; }
  const Leaf<T, D>& leaf(int64_t i) const { return leaves_[i]; }

 private:
  static constexpr size_t kPointsPerTask = 4096;

  // Level by level, until there are enough parts to keep the threads busy.
  static void arrange(Points points, const CpuRuntime& runtime) {
    std::vector<Points> parts{points};
    while (parts.size() < 8u * runtime.threads() && parts[0].size() > kPointsPerTask) {
      std::vector<Points> halves(2 * parts.size());
      share_out(runtime, parts.size(), 1, [&](int64_t i, int64_t) {
        const size_t middle = split(parts[i]);
        halves[2 * i] = parts[i].first(middle);
        halves[2 * i + 1] = parts[i].subspan(middle);
      });
      parts = std::move(halves);
    }
    share_out(runtime, parts.size(), 1, [&](int64_t i, int64_t) { split_fully(parts[i]); });
  }

  static void split_fully(Points points) {
    if (points.size() <= kLeafPoints) return;
    const size_t middle = split(points);
    split_fully(points.first(middle));
    split_fully(points.subspan(middle));
  }

  // Splits across the widest axis, and returns the size of the lower part.
  static size_t split(Points points) {
    if (points.size() <= kLeafPoints) return points.size();
    size_t child = kLeafPoints;
    while (child * kChildren < points.size()) child *= kChildren;
    const size_t middle = ceil_div(points.size(), 2 * child) * child;
    select(points, middle, widest_axis(points));
    return middle;
  }

  // Judged by a sample.
  static int widest_axis(Points points) {
    Point<T, D> low = points[0], high = low;
    for (size_t i = 0, step = points.size() / 32 | 1; i < points.size(); i += step) {
      for (int axis = 0; axis < D; ++axis) {
        low.x[axis] = std::min(low.x[axis], points[i].x[axis]);
        high.x[axis] = std::max(high.x[axis], points[i].x[axis]);
      }
    }
    int widest = 0;
    for (int axis = 1; axis < D; ++axis) {
      if (high.x[axis] - low.x[axis] > high.x[widest] - low.x[widest]) widest = axis;
    }
    return widest;
  }

  // std::nth_element with a partition that doesn't branch on the data, which is what it would
  // spend its time on. Equal coordinates go by index, which keeps the lowest duplicates together.
  static void select(Points points, size_t middle, int axis) {
    using P = Point<T, D>;
    const auto precedes = [axis](const P& a, const P& b) -> bool {
      return (a.x[axis] < b.x[axis]) | ((a.x[axis] == b.x[axis]) & (a.index < b.index));
    };
    P *begin = points.data(), *end = begin + points.size(), *const target = begin + middle;
    for (int rounds = 2 * std::bit_width(points.size()); begin < target && target < end; --rounds) {
      if (rounds == 0) return std::nth_element(begin, target, end, precedes);
      const size_t quarter = (end - begin) / 4;
      P *a = begin + quarter, *b = a + quarter, *c = b + quarter;
      if (precedes(*b, *a)) std::swap(a, b);
      P* const median = precedes(*c, *a) ? a : precedes(*c, *b) ? c : b;
      std::swap(*median, end[-1]);
      P* border = begin;
      for (P* block = begin; block < end - 1; block += 64) {
        uint64_t lower = 0;
        for (int i = std::min<ptrdiff_t>(end - 1 - block, 64); i-- > 0;) {
          lower = 2 * lower + precedes(block[i], end[-1]);
        }
        for (; lower != 0; lower &= lower - 1)
          swap_whole(block + std::countr_zero(lower), border++);
      }
      std::swap(*border, end[-1]);
      if (border < target) {
        begin = border + 1;
      } else {
        end = border;
      }
    }
  }

  // std::swap moves the fields one by one, and a whole load of those then stalls.
  static void swap_whole(Point<T, D>* a, Point<T, D>* b) {
    char first[sizeof(*a)], second[sizeof(*b)];
    std::memcpy(first, a, sizeof(first));
    std::memcpy(second, b, sizeof(second));
    std::memcpy(a, second, sizeof(second));
    std::memcpy(b, first, sizeof(first));
  }

  void fill_leaves(Points points, const CpuRuntime& runtime) {
    const int64_t count = ceil_div(points.size(), kLeafPoints);
    leaves_.reset(new Leaf<T, D>[count]);
    auto& nodes = levels_.emplace_back(std::max<int64_t>(ceil_div(count, kChildren), 1));
    share_out(runtime, count, kPointsPerTask / kLeafPoints, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const Points rest = points.subspan(i * kLeafPoints);
        const int held = std::min<size_t>(rest.size(), kLeafPoints);
        Leaf<T, D>& leaf = leaves_[i];
        for (int lane = 0; lane < kLeafPoints; ++lane) {
          leaf.set(lane, lane < held ? rest[lane] : Point<T, D>::at(kInfinity<T>));
        }
        nodes[i / kChildren].enclose(i % kChildren, leaf.x, leaf.x, leaf.index, held);
      }
    });
  }

  void add_level() {
    const auto& below = levels_.back();
    std::vector<Node<T, D>> nodes(ceil_div(below.size(), kChildren));
    for (size_t i = 0; i < below.size(); ++i) {
      const Node<T, D>& child = below[i];
      nodes[i / kChildren].enclose(i % kChildren, child.low, child.high, child.lowest_index);
    }
    levels_.push_back(std::move(nodes));
  }

  std::unique_ptr<Point<T, D>[]> points_;
  std::unique_ptr<Leaf<T, D>[]> leaves_;
  std::vector<std::vector<Node<T, D>>> levels_;  // lowest first
};

}  // namespace layerzoo::spatial
