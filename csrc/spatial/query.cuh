// One query, as the warp that answers it sees it: its cloud, its row of results, and the scans.
#pragma once

#include "spatial/tree.cuh"
#include "spatial/warp_best.cuh"

namespace layerzoo::spatial {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

// What one thread looks up about a query, for a warp to use.
template <typename T, int D>
struct alignas(16) QueryFacts {
  T x[D];
  int cloud, start;
  int length;  // of the cloud; 0 where the query is padding or not finite
  int skipped;
  int first_index;  // what the results call the cloud's first point
  const T* points;  // of the cloud
  int64_t* index;   // the query's rows of the results
  T* distance;

  static __device__ QueryFacts of(const Search& search, int row) {
    QueryFacts facts{.cloud = cloud_of_row(search.query_batch, row)};
    const int queries = search.query_batch.length(facts.cloud);
    const int points = search.batch.length(facts.cloud);
    const int own_index = row - search.query_batch.start(facts.cloud);
    facts.start = search.batch.start(facts.cloud);
    facts.first_index = search.as_rows ? facts.start : 0;
    facts.skipped = search.exclude_self ? own_index : -1;
    facts.points = static_cast<const T*>(search.points) + int64_t{facts.start} * search.dimensions;
    facts.index = search.index + row * search.k;
    facts.distance = static_cast<T*>(search.squared_distance) + row * search.k;
    if (own_index >= 0 && own_index < queries) {
      const auto at =
          Point<T, D>::read(static_cast<const T*>(search.query), row, search.dimensions);
      for (int axis = 0; axis < D; ++axis) facts.x[axis] = at.x[axis];
      if (at.is_finite()) facts.length = points;
    }
    return facts;
  }
};

template <typename T, int D>
class Query : public QueryFacts<T, D> {
 public:
  using QueryFacts<T, D>::length;
  using QueryFacts<T, D>::skipped;
  const T squared_radius;

  __device__ Query(const Search& search, const QueryFacts<T, D>& facts, T squared_radius)
      : QueryFacts<T, D>(facts),
        squared_radius(squared_radius),
        search_(search),
        slots_(min(search.k, int64_t{facts.length})) {
    // Pointers that came through shared memory would otherwise take the slower, generic path.
    __builtin_assume(__isGlobal(this->points));
    __builtin_assume(__isGlobal(this->index));
    __builtin_assume(__isGlobal(this->distance));
  }

  __device__ int filled() const { return filled_; }

  __device__ T distance_to(const Point<T, D>& point) const {
    return sum_of_squares<D>([&](int axis) { return point.x[axis] - this->x[axis]; });
  }

  __device__ T distance_to(int index) const {
    return distance_to(Point<T, D>::read(this->points, index, search_.dimensions));
  }

  // Fills slots 32 at a time: each call of visit(best) looks for those after the last one found.
  template <bool kByIndex, typename Visit>
  __device__ void select(Candidate<T> floor, const Visit& visit) {
    const auto limit = Candidate<T>::of(squared_radius, 0);
    while (filled_ < slots_) {
      WarpBest<T, kByIndex> best(min(slots_ - filled_, kWarp), floor, limit);
      visit(best);
      const Candidate<T> mine = best.mine();
      const bool is_found = (lane_id() < best.count()) & (mine < limit);
      if (is_found) {
        write(filled_ + lane_id(), mine.index, kByIndex ? distance_to(mine.index) : mine.rank());
      }
      const int found = __popc(__ballot_sync(kAllLanes, is_found));
      filled_ += found;
      if (found < kWarp) return;
      floor = best.worst();
      ++floor.index;
    }
  }

  __device__ void scan_nearest(WarpBest<T, false>& best) const {
    for (int first = 0; first < length; first += kWarp) {
      const int index = min(first + lane_id(), length - 1);
      const bool eligible = (first + lane_id() < length) & (index != skipped);
      best.offer(Candidate<T>::of(distance_to(index), index), eligible);
    }
  }

  // Takes the points inside the ball as they come, and returns how many it has looked at. With
  // kMayGiveUp, it stops once hits are so rare that a tree would find them sooner.
  template <bool kMayGiveUp>
  __device__ int scan_by_index() {
    constexpr int kPerLane = 4, kPointsPerHit = 256;
    int first = 0;
    while (first < length && filled_ < slots_) {
      T distance[kPerLane];
      bool is_inside[kPerLane];
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const int index = first + j * kWarp + lane_id();
        distance[j] = distance_to(min(index, length - 1));
        is_inside[j] = (distance[j] < squared_radius) & (index < length) & (index != skipped);
      }
#pragma unroll
      for (int j = 0; j < kPerLane; ++j, first += kWarp) {
        const uint32_t inside = __ballot_sync(kAllLanes, is_inside[j]);
        if (inside == 0) continue;
        const int slot = filled_ + __popc(inside & lanes_before());
        if (is_inside[j] & (slot < slots_)) write(slot, first + lane_id(), distance[j]);
        filled_ += __popc(inside);
      }
      if (kMayGiveUp && filled_ <= first / kPointsPerHit) break;
    }
    return first;
  }

  __device__ void clear_spare_slots() const {
#pragma unroll 1
    for (int64_t slot = min(filled_, slots_) + lane_id(); slot < search_.k; slot += kWarp) {
      this->index[slot] = -1;
      this->distance[slot] = kInfinity<T>;
    }
  }

 private:
  __device__ void write(int slot, int index, T distance) const {
    this->index[slot] = this->first_index + index;
    this->distance[slot] = distance;
  }

  const Search& search_;
  const int slots_;  // that can be filled
  int filled_ = 0;
};

// Calls answer(query, warp) in the warps of a block, for its `per_block` queries (32 at most).
template <typename T, int D, typename Answer>
__device__ __forceinline__ void for_each_query(const Search& search, int per_block,
                                               const int* order, const Answer& answer) {
  __shared__ QueryFacts<T, D> facts[kWarp];
  const int first = blockIdx.x * per_block;
  const int count = min(static_cast<int>(search.query_batch.rows) - first, per_block);
  if (threadIdx.x < count) {
    const int position = first + threadIdx.x;
    facts[threadIdx.x] = QueryFacts<T, D>::of(search, order ? order[position] : position);
  }
  __syncthreads();
  const T squared_radius = search.squared_radius<T>();
  const int warp = warp_id();
  for (int i = warp; i < count; i += kWarps) {
    Query<T, D> query(search, facts[i], squared_radius);
    answer(query, warp);
    query.clear_spare_slots();
    __syncwarp();
  }
}

}  // namespace layerzoo::spatial
