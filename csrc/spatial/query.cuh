// One query, as the warp that answers it sees it: its cloud, its row of results, and the scans.
#pragma once

#include "spatial/tree.cuh"
#include "spatial/warp_best.cuh"

namespace layerzoo::spatial {

template <typename T, int D>
class Query {
 public:
  Point<T, D> at;
  int cloud, start;
  int length = 0;  // of the cloud; 0 where the query is padding or not finite
  int skipped;
  int filled = 0;  // slots of the result

  __device__ Query(const Search& search, int row) : search_(search), row_(row) {
    cloud = cloud_of_row(search.query_batch, row);
    const int queries = search.query_batch.length(cloud), points = search.batch.length(cloud);
    const int own_index = row - search.query_batch.start(cloud);
    start = search.batch.start(cloud);
    skipped = search.exclude_self ? own_index : -1;
    if (own_index < 0 || own_index >= queries) return;
    at = Point<T, D>::read(static_cast<const T*>(search.query), row, search.dimensions);
    if (at.is_finite()) length = points;
  }

  __device__ T squared_radius() const { return search_.squared_radius<T>(); }
  __device__ bool is_full() const { return filled >= search_.k; }

  __device__ T distance_to(int index) const {
    const T* points = static_cast<const T*>(search_.points);
    return squared_distance(at, Point<T, D>::read(points, start + index, search_.dimensions));
  }

  // Fills slots 32 at a time: each call of visit(best) looks for those after the last one found.
  template <typename Visit>
  __device__ void select(Candidate<T> floor, bool by_index, const Visit& visit) {
    const auto limit = Candidate<T>::of(squared_radius(), 0);
    while (!is_full()) {
      WarpBest<T> best(min(search_.k - filled, int64_t{kWarp}), floor, limit);
      visit(best);
      const Candidate<T> mine = best.mine();
      const bool is_found = lane_id() < best.count() && mine < limit;
      if (is_found) {
        write(filled + lane_id(), mine.index, by_index ? distance_to(mine.index) : mine.rank());
      }
      const int found = __popc(__ballot_sync(kAllLanes, is_found));
      filled += found;
      if (found < kWarp) return;
      floor = best.worst();
      ++floor.index;
    }
  }

  __device__ void scan_nearest(WarpBest<T>& best) const {
    for (int first = 0; first < length; first += kWarp) {
      const int index = min(first + lane_id(), length - 1);
      const bool eligible = first + lane_id() < length && index != skipped;
      best.offer(Candidate<T>::of(distance_to(index), index), eligible);
    }
  }

  // Takes the points inside the ball as they come, and returns how many it has looked at. With
  // `may_give_up`, it stops once it has had fewer hits than steps.
  __device__ int scan_by_index(bool may_give_up) {
    const T bound = squared_radius();
    const int slots = min(search_.k, int64_t{length});
    int first = 0;
    while (first < length && filled < slots && !(may_give_up && filled < first / kWarp)) {
      const int index = min(first + lane_id(), length - 1);
      const T distance = distance_to(index);
      const bool is_inside = distance < bound && first + lane_id() < length && index != skipped;
      const uint32_t inside = __ballot_sync(kAllLanes, is_inside);
      const int slot = filled + __popc(inside & ((1u << lane_id()) - 1));
      if (is_inside && slot < slots) write(slot, index, distance);
      filled += __popc(inside);
      first += kWarp;
    }
    return first;
  }

  __device__ void clear_spare_slots() const {
    for (int64_t slot = filled + lane_id(); slot < search_.k; slot += kWarp) {
      write(slot, -1, kInfinity<T>);
    }
  }

 private:
  __device__ void write(int64_t slot, int index, T distance) const {
    search_.index[row_ * search_.k + slot] = index;
    static_cast<T*>(search_.squared_distance)[row_ * search_.k + slot] = distance;
  }

  const Search& search_;
  int row_;
};

}  // namespace layerzoo::spatial
