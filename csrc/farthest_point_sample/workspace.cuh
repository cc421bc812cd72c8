// How sampling in rounds divides the GPU into teams, and the memory that they share.
#pragma once

#include <cmath>

#include "farthest_point_sample/accepted.cuh"
#include "farthest_point_sample/key_bins.cuh"
#include "farthest_point_sample/points.cuh"

namespace layerzoo::in_rounds {

// Points that a warp updates together, under one box.
template <typename Point>
constexpr int kChunkOf = kWarp * Point::kPerLane;

template <typename Real>
struct TeamCounters {
  // Three in rotation: one is filled, one may still be read, one is cleared.
  struct alignas(128) Tally {
    int histogram[KeyBins<Real>::kCount];
    int gathered;
  } tallies[3];
  alignas(128) unsigned arrivals;
};

// The lengths of the clouds that one launch samples. The others are another's.
struct Lengths {
  int64_t shortest, longest;
  int64_t expected;  // which the teams are sized for
};

template <typename Real>
struct Workspace {
  int teams;
  int team_size;  // blocks
  int window;     // points
  int shortest, longest;

  // By row of the batch. A cloud's coordinates are (D, length).
  const int* order;  // rows, each cloud's in the order in which to chunk them; null: as given
  Real* coordinates;
  Key<Real>* keys;
  Accepted<Real>* accepted;
  Box<Real>* boxes;  // by chunk

  // By team. A window's coordinates are (D, window).
  TeamCounters<Real>* counters;
  Real* window_coordinates;
  Key<Real>* window_keys;
  int* window_rows;
  bool* window_accepts;
};

template <typename Real, typename Point>
Workspace<Real> make_workspace(const Sampling& sampling, Lengths lengths, const int* order,
                               CudaRuntime& runtime) {
  const int64_t rows = sampling.batch.rows, length = std::max<int64_t>(lengths.expected, 1);
  const int64_t blocks = multiprocessors();
  // As many teams as there can be clouds of that length, so that none of those waits for another.
  const int64_t teams =
      std::clamp<int64_t>((rows + length / 2) / length, 1, std::min(blocks, sampling.batch.clouds));
  const int team_size = std::min(blocks / teams, ceil_div(length, 4 * kChunkOf<Point>));
  // Judging costs the window's square. The factors were timed on an H200 with LiDAR clouds.
  const int window = std::min({Point::kMaxWindow, static_cast<int>(160 * std::sqrt(team_size)),
                               static_cast<int>(round_up(ceil_div(length, 16), kWarp))});
  const int64_t slots = teams * window;
  Workspace<Real> space{
      .teams = static_cast<int>(teams),
      .team_size = team_size,
      .window = window,
      .shortest = static_cast<int>(lengths.shortest),
      .longest = static_cast<int>(lengths.longest),
      .order = order,
      .coordinates = runtime.scratch<Real>(rows * sampling.dimensions),
      .keys = runtime.scratch<Key<Real>>(rows),
      .accepted = runtime.scratch<Accepted<Real>>(rows),
      .boxes = runtime.scratch<Box<Real>>(rows / kChunkOf<Point> + sampling.batch.clouds + 1),
      .counters = runtime.scratch<TeamCounters<Real>>(teams),
      .window_coordinates = runtime.scratch<Real>(slots * sampling.dimensions),
      .window_keys = runtime.scratch<Key<Real>>(slots),
      .window_rows = runtime.scratch<int>(slots),
      .window_accepts = runtime.scratch<bool>(slots),
  };
  clear(space.counters, teams * sizeof(TeamCounters<Real>), runtime);
  return space;
}

}  // namespace layerzoo::in_rounds
