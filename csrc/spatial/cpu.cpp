// Threads share out whole clouds where there are many, and otherwise each cloud's queries.
// One query measures a leaf's points, or a node's boxes, a vector at a time.
#include <cmath>
#include <optional>

#include "spatial/cpu_best.h"
#include "spatial/cpu_tree.h"
#include "spatial/search.h"

namespace layerzoo::spatial {
namespace {

constexpr int kQueriesPerTask = 256;
constexpr int kFewSlots = 4;

// A search by index scans for as long as one point in this many is inside the ball.
constexpr int kPointsPerHit = 256;

// Where the methods took equal time on a Zen 5 core, on clouds of scanned objects.
bool prefers_tree(const Search& search, int64_t queries, int64_t length) {
  if (search.method != SearchMethod::kAuto) return search.method == SearchMethod::kTree;
  return search.by_index ? queries > 512 && length > 1024 : queries > 128 && length > 128;
}

// Fills `distance`, and returns the lanes where it is at most `bound`.
template <typename T, int D>
uint32_t measure(const Leaf<T, D>& leaf, const Point<T, D>& query, T bound, T* distance) {
  uint32_t lanes = 0;
  for (int i = 0; i < kLeafPoints; i += kLanes<T>) {
    const Vector<T> sum =
        sum_of_squares<D>([&](int axis) { return vector_at(leaf.x[axis] + i) - query.x[axis]; });
    vector_at(distance + i) = sum;
    lanes |= lanes_at_most<T>(sum, bound) << i;
  }
  return lanes;
}

template <typename T, int D>
void measure(const Node<T, D>& node, const Point<T, D>& query, T* distance) {
  for (int i = 0; i < kChildren; i += kLanes<T>) {
    vector_at(distance + i) = sum_of_squares<D>([&](int axis) {
      const Vector<T> below = vector_at(node.low[axis] + i) - query.x[axis];
      const Vector<T> above = query.x[axis] - vector_at(node.high[axis] + i);
      return greater(greater(below, above), Vector<T>{});
    });
  }
}

// Lanes that include the kCount lowest: no more is needed than the greatest of kCount minima.
template <int kCount, typename T>
uint32_t lowest_lanes(const T* distance) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;  // puts NaN past inf
  Bits bound = 0;
  for (int group = 0; group < kLeafPoints; group += kLeafPoints / kCount) {
    Bits least = std::bit_cast<Bits>(kInfinity<T>);
#pragma omp simd reduction(min : least)
    for (int i = 0; i < kLeafPoints / kCount; ++i) {
      const Bits bits = reinterpret_cast<const Bits*>(distance)[group + i];
      least = bits < least ? bits : least;
    }
    bound = std::max(bound, least);
  }
  uint32_t lanes = 0;
  for (int i = 0; i < kLeafPoints; i += kLanes<T>) {
    lanes |= lanes_at_most<T>(vector_at(distance + i), std::bit_cast<T>(bound)) << i;
  }
  return lanes;
}

// Offers one query's candidates to `best`. Searching by index, all that is inside has rank 0.
template <typename T, int D, typename Best, bool kByIndex>
struct Walk {
  Point<T, D> query;
  int skipped;
  int enough;  // so many candidates are sure to fill the slots
  T squared_radius;
  Best& best;

  T rank(T distance) const {
    if constexpr (kByIndex) return distance < squared_radius ? 0 : kInfinity<T>;
    return distance;
  }

  // Orders candidates roughly, in 31 bits.
  static uint32_t priority(T rank, int index, int if_outside = kNoIndex) {
    if constexpr (kByIndex) return rank == 0 ? index : if_outside;
    return std::bit_cast<uint32_t>(static_cast<float>(rank));
  }

  // Many lanes may tie with the worst candidate, and lose to it by their index.
  uint32_t lanes_below(Candidate<T> worst, const Leaf<T, D>& leaf, const T* distance) const {
    uint32_t lanes = 0;
#pragma omp simd reduction(| : lanes)
    for (int i = 0; i < kLeafPoints; ++i) {
      const T own = rank(distance[i]);
      lanes |= uint32_t((own < worst.rank) | ((own == worst.rank) & (leaf.index[i] < worst.index)))
               << i;
    }
    return lanes;
  }

  void visit(const Leaf<T, D>& leaf) {
    alignas(64) T distance[kLeafPoints];
    const Candidate<T> worst = best.worst();
    uint32_t lanes = measure(leaf, query, kByIndex ? squared_radius : worst.rank, distance);
    if (lanes == 0) return;
    if (std::popcount(lanes) > kFewSlots) lanes = lanes_below(worst, leaf, distance);
    if (!kByIndex && enough <= kFewSlots && std::popcount(lanes) > 2 * enough) {
      lanes &= enough == 1 ? lowest_lanes<1>(distance) : lowest_lanes<kFewSlots>(distance);
    }
    best.offer(lanes, [&](int lane) {
      const int index = leaf.index[lane];
      return Candidate<T>{index == skipped ? kInfinity<T> : rank(distance[lane]), index};
    });
  }

  // Takes the children most promising first. A turn is a priority with the child in its low bits.
  void visit(const CpuTree<T, D>& tree, int level, int64_t position) {
    constexpr uint32_t kChildBits = kChildren - 1;
    const Node<T, D>& node = tree.node(level, position);
    alignas(64) T distance[kChildren];
    alignas(64) uint32_t turns[kChildren];
    measure(node, query, distance);
#pragma omp simd
    for (uint32_t i = 0; i < kChildren; ++i) {
      turns[i] = (priority(rank(distance[i]), node.lowest_index[i]) & ~kChildBits) | i;
    }
    for (uint32_t turn = 0;; ++turn) {
      uint32_t wait = UINT32_MAX;  // turns that are over wrap around
#pragma omp simd reduction(min : wait)
      for (int i = 0; i < kChildren; ++i) wait = turns[i] - turn < wait ? turns[i] - turn : wait;
      const Candidate<T> worst = best.worst();
      const uint32_t last_turn = priority(worst.rank, worst.index, kMaxSearchRows) | kChildBits;
      if (uint64_t{turn} + wait > last_turn) return;
      turn += wait;
      const int child = turn & kChildBits;
      if (!(Candidate<T>{rank(distance[child]), node.lowest_index[child]} < worst)) continue;
      if (level == 0) {
        visit(tree.leaf(position * kChildren + child));
      } else {
        visit(tree, level - 1, position * kChildren + child);
      }
    }
  }
};

template <typename T, int D>
class CloudSearch {
 public:
  CloudSearch(const Search& search, int64_t cloud, const CpuRuntime& runtime)
      : search_(search),
        first_row_(search.query_batch.start(cloud)),
        start_(search.batch.start(cloud)),
        queries_(search.query_batch.length(cloud)),
        length_(search.batch.length(cloud)),
        k_(std::min<int64_t>(search.k, length_)),
        query_(static_cast<const T*>(search.query) + first_row_ * search.dimensions),
        points_(static_cast<const T*>(search.points) + start_ * search.dimensions),
        squared_radius_(search.squared_radius<T>()),
        farthest_inside_(squared_radius_ > 0 ? std::nextafter(squared_radius_, T{0}) : -1) {
    if (prefers_tree(search, queries_, length_)) {
      tree_.emplace(points_, length_, search.dimensions, runtime);
      if (search.by_index) lay_out(std::min<int64_t>(length_, int64_t{k_ + 1} * kPointsPerHit));
    } else {
      lay_out(length_);
    }
  }

  int64_t queries() const { return queries_; }

  void answer(int64_t begin, int64_t end) const {
    if constexpr (std::is_same_v<T, float>) {
      if (k_ <= SortedBest::kCapacity) return answer_with<SortedBest>(begin, end);
    }
    answer_with<HeapBest<T>>(begin, end);
  }

 private:
  // The first `count` points as they come, for scans.
  void lay_out(int64_t count) {
    unsorted_.resize(ceil_div(count, kLeafPoints));
    for (int i = 0; i < round_up(count, kLeafPoints); ++i) {
      const auto point = i < length_ ? read(points_, i) : Point<T, D>::at(kInfinity<T>);
      unsorted_[i / kLeafPoints].set(i % kLeafPoints, point);
    }
  }

  Point<T, D> read(const T* cloud, int i) const {
    return Point<T, D>::read(cloud, i, search_.dimensions);
  }

  template <typename Best>
  void answer_with(int64_t begin, int64_t end) const {
    Best best(std::max(k_, 1));
    const bool in_tree_order = tree_ && search_.queries_are_points();
    for (int64_t position = begin; position < end; ++position) {
      const Point<T, D> query = read(query_, in_tree_order ? tree_->order(position) : position);
      const int64_t first_slot = (first_row_ + query.index) * search_.k;
      int64_t* index = search_.index + first_slot;
      T* distance = static_cast<T*>(search_.squared_distance) + first_slot;
      int found = 0;
      if (k_ > 0 && query.is_finite()) {
        if (!search_.by_index) {
          found = select<false>(query, best, index, distance);
        } else if (found = scan_by_index(query, index, distance); tree_ && found < k_) {
          found = select<true>(query, best, index, distance);
        }
      }
      for (int slot = 0; search_.as_rows && slot < found; ++slot) index[slot] += start_;
      std::fill(index + found, index + search_.k, -1);
      std::fill(distance + found, distance + search_.k, kInfinity<T>);
    }
  }

  int skipped_by(const Point<T, D>& query) const { return search_.exclude_self ? query.index : -1; }

  // With a tree at hand, it gives up once hits become rare.
  int scan_by_index(const Point<T, D>& query, int64_t* index, T* distance) const {
    const int skipped = skipped_by(query);
    int found = 0, scanned = 0;
    for (const Leaf<T, D>& leaf : unsorted_) {
      alignas(64) T measured[kLeafPoints];
      uint32_t lanes = measure(leaf, query, farthest_inside_, measured);
      if (skipped >= scanned && skipped - scanned < kLeafPoints)
        lanes &= ~(1u << (skipped - scanned));
      for (; lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        index[found] = scanned + lane;
        distance[found] = measured[lane];
        if (++found == k_) return found;
      }
      scanned += kLeafPoints;
      if (tree_ && found < scanned / kPointsPerHit) break;
    }
    return found;
  }

  template <bool kByIndex, typename Best>
  int select(const Point<T, D>& query, Best& best, int64_t* index, T* distance) const {
    best.reset({squared_radius_, 0});
    Walk<T, D, Best, kByIndex> walk{query, skipped_by(query), k_ + search_.exclude_self,
                                    squared_radius_, best};
    if (tree_) {
      walk.visit(*tree_, tree_->top_level(), 0);
    } else {
      for (const Leaf<T, D>& leaf : unsorted_) walk.visit(leaf);
    }
    best.sort();
    int found = 0;
    for (; found < k_ && best[found].rank < squared_radius_; ++found) {
      const Candidate<T> next = best[found];
      index[found] = next.index;
      distance[found] = kByIndex ? squared_distance(query, read(points_, next.index)) : next.rank;
    }
    return found;
  }

  const Search& search_;
  int64_t first_row_, start_, queries_;
  int length_, k_;
  const T *query_, *points_;
  T squared_radius_, farthest_inside_;
  std::optional<CpuTree<T, D>> tree_;
  std::vector<Leaf<T, D>> unsorted_;
};

template <typename T>
void clear_rows(const Search& search, int64_t begin, int64_t end) {
  if (begin >= end) return;
  const int64_t slots = (end - begin) * search.k;
  std::fill_n(search.index + begin * search.k, slots, -1);
  std::fill_n(static_cast<T*>(search.squared_distance) + begin * search.k, slots, kInfinity<T>);
}

template <typename T, int D>
void search_clouds(const Search& search, const CpuRuntime& runtime) {
  const int64_t clouds = search.batch.clouds;
  int64_t total = 0, largest = 0, next_row = 0;
  for (int64_t cloud = 0; cloud < clouds; ++cloud) {
    const int64_t queries = search.query_batch.length(cloud);
    const int64_t size = queries + search.batch.length(cloud);
    total += size;
    largest = std::max(largest, size);
    clear_rows<T>(search, next_row, search.query_batch.start(cloud));
    next_row = search.query_batch.start(cloud) + queries;
  }
  clear_rows<T>(search, next_row, search.query_batch.rows);
  if (search.k == 0 || total == 0) return;

  // Inside a parallel region, the inner share_out stays on its thread.
  const bool by_cloud = total >= 2 * largest * runtime.threads();
  const int64_t clouds_per_task = by_cloud ? ceil_div(kQueriesPerTask, largest) : clouds;
  share_out(runtime, clouds, clouds_per_task, [&](int64_t first_cloud, int64_t end_cloud) {
    for (int64_t cloud = first_cloud; cloud < end_cloud; ++cloud) {
      const CloudSearch<T, D> one(search, cloud, runtime);
      share_out(runtime, one.queries(), kQueriesPerTask,
                [&](int64_t begin, int64_t end) { one.answer(begin, end); });
    }
  });
}

}  // namespace
}  // namespace layerzoo::spatial

void layerzoo::find_neighbors(const Search& search, CpuRuntime& runtime) {
  dispatch_space(search,
                 [&]<typename T, int D>() { spatial::search_clouds<T, D>(search, runtime); });
}
