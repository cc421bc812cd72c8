// The state of the iteration, and the steps of it that are alike on every device.
//
// A pair has four potentials: each cloud's towards the other cloud and towards itself. They are
// kept doubled, so that the cost is the plain squared distance. A pass replaces each by the soft
// minimum, over the cloud that it points to, of cost minus that cloud's potential.
#pragma once

#include "sinkhorn/schedule.h"
#include "sinkhorn/sinkhorn.h"

namespace layerzoo {

// One potential's update. The score of a column is its potential minus its squared distance.
template <typename T>
struct Softmin {
  const T *rows, *columns;  // points, not yet in the schedule's unit
  int64_t row_count, column_count, dimensions;
  T inverse_unit, sharpness;
  const T* column_potentials;  // null in the first pass
  const T* old_potentials;     // null in the first and last passes, which are not averaged
  T* new_potentials;
  T* slopes;  // in the last pass: (rows, D) the weighted mean of row minus column

  LZ_INLINE T column_potential(int64_t column) const {
    return column_potentials ? column_potentials[column] : 0;
  }

  // `weight` is the sum over columns of exp2((score - peak) * sharpness).
  LZ_INLINE void store(int64_t row, T peak, T weight) const {
    const T potential = -(peak + std::log2(weight / column_count) / sharpness);
    new_potentials[row] = old_potentials ? (old_potentials[row] + potential) / 2 : potential;
  }
};

template <typename T>
struct Solver {
  Sinkhorn<T> op;
  Schedule<T>* schedules;  // (B,)
  T* potentials;           // (2, slots): passes write to the two halves in turn
  T* slopes;               // (slots, D)

  Solver(const Sinkhorn<T>& op, Allocator& memory)
      : op(op),
        schedules(memory.scratch<Schedule<T>>(pairs())),
        potentials(memory.scratch<T>(2 * slots())),
        slopes(memory.scratch<T>(slots() * op.dimensions)) {}

  LZ_INLINE int64_t pairs() const { return op.batch[0].clouds; }
  LZ_INLINE int64_t slots() const { return 2 * (op.batch[0].rows + op.batch[1].rows); }

  // Sides are 0 for x and 1 for y.
  LZ_INLINE int64_t length(int64_t pair, int side) const { return op.batch[side].length(pair); }
  LZ_INLINE int64_t first_value(int64_t pair, int side) const {
    return op.batch[side].start(pair) * op.dimensions;
  }
  LZ_INLINE const T* cloud(int64_t pair, int side) const {
    return op.points[side] + first_value(pair, side);
  }

  LZ_INLINE int64_t first_slot(int64_t pair, int from, int to) const {
    const int64_t rows_before = op.batch[0].start(pair + from) + op.batch[1].start(pair);
    return 2 * rows_before + (op.batch[from].start(pair + to) - op.batch[from].start(pair));
  }
  LZ_INLINE T* written_by(int64_t pass) const { return potentials + pass % 2 * slots(); }

  LZ_INLINE Softmin<T> softmin(int64_t pair, int64_t pass, int from, int to) const {
    const Schedule<T>& schedule = schedules[pair];
    const bool is_first = pass == 0, is_last = pass == schedule.passes - 1;
    const int64_t own = first_slot(pair, from, to), partner = first_slot(pair, to, from);
    return {.rows = cloud(pair, from),
            .columns = cloud(pair, to),
            .row_count = length(pair, from),
            .column_count = length(pair, to),
            .dimensions = op.dimensions,
            .inverse_unit = schedule.inverse_unit,
            .sharpness = schedule.sharpness(pass),
            .column_potentials = is_first ? nullptr : written_by(pass - 1) + partner,
            .old_potentials = is_first || is_last ? nullptr : written_by(pass - 1) + own,
            .new_potentials = written_by(pass) + own,
            .slopes = is_last ? slopes + own * op.dimensions : nullptr};
  }

  // Writes the gradient of every `stride`th point from `first` on, and returns their share of the
  // divergence.
  LZ_INLINE double conclude(int64_t pair, int side, int64_t first, int64_t stride) const {
    const Schedule<T> schedule = schedules[pair];
    const int64_t count = length(pair, side), dimensions = op.dimensions;
    const int64_t across = first_slot(pair, side, 1 - side), within = first_slot(pair, side, side);
    const T unsolved = schedule.is_finite ? 0 : std::numeric_limits<T>::quiet_NaN();
    const double weight = schedule.passes ? schedule.unit / count : 0;
    double sum = 0;
    T* const gradients = op.gradient[side] + first_value(pair, side);
    for (int64_t i = first, room = room_of(op.batch[side], pair); i < room; i += stride) {
      T* gradient = gradients + i * dimensions;
      if (i >= count || schedule.passes == 0) {
        for (int64_t axis = 0; axis < dimensions; ++axis) gradient[axis] = i < count ? unsolved : 0;
        continue;
      }
      const T* solved = written_by(schedule.passes - 1);
      sum += solved[across + i] - solved[within + i];
      for (int64_t axis = 0; axis < dimensions; ++axis) {
        gradient[axis] = weight * (slopes[(across + i) * dimensions + axis] -
                                   slopes[(within + i) * dimensions + axis]);
      }
    }
    return schedule.passes ? sum / (2 * count) * schedule.unit * schedule.unit : unsolved;
  }
};

// The least and greatest of some coordinates. A NaN makes the extent infinite.
template <typename T>
struct Interval {
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  T low = kInfinity, high = -kInfinity;

  LZ_INLINE void include(T value) {
    low = value < low ? value : low;
    high = value != value ? kInfinity : value > high ? value : high;
  }
  LZ_INLINE double extent() const { return double{high} - double{low}; }
};

}  // namespace layerzoo
