// The rules of the auction, which are the same on every device.
//
// A point's value to a bidder is its distance plus its price. A bid raises the price of the best
// point until it is `step` worse than the second best. A phase lasts until every bidder holds a
// point; the next has a smaller step, and releases the pairs that are more than a step from best.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>

#include "common/dtype.h"
#include "matching/matching.h"

namespace layerzoo::auction {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <typename T>
constexpr T kRounding = std::numeric_limits<T>::epsilon();

// The two lowest values that a bidder has seen, and the point with the lowest.
template <typename T>
struct Choice {
  T best, second;
  int point;

  static LZ_INLINE Choice none() { return {kInfinity<T>, kInfinity<T>, 0}; }

  LZ_INLINE void merge(const Choice& other) {
    second = std::min(std::min(second, other.second), std::max(best, other.best));
    point = other.best < best ? other.point : point;
    best = std::min(best, other.best);
  }

  // Above `price` even where rounding would swallow the step, so that a phase always ends.
  LZ_INLINE T bid(T price, T step) const {
    return price + std::max(second - best + step, 2 * kRounding<T> * std::abs(price));
  }
};

// Sums over the pairs of a complete matching.
struct Totals {
  double cost = 0, bound = 0, magnitude = 0;

  LZ_INLINE void add(double distance, double price, double best_value) {
    cost += distance;
    bound += best_value - price;
    magnitude += std::abs(best_value) + std::abs(price);
  }
};

template <typename T>
class Schedule {
 public:
  // No point of either cloud is farther than `reach` from the first of x.
  LZ_INLINE Schedule(const Matching<T>& op, T reach)
      : op_(op), step_(reach / 4), finest_(4 * kRounding<T> * reach) {}

  LZ_INLINE T step() const { return step_; }
  LZ_INLINE double error() const { return error_; }

  // Judges the matching so far, and says whether another phase should follow.
  LZ_INLINE bool advance(const Totals& totals) {
    const double summing = kRounding<T> + op_.count * kRounding<double>;
    const double measuring = (op_.dimensions + 6) * double{kRounding<T>} + summing;
    bound_ = std::max(bound_, totals.bound - summing * totals.magnitude);
    error_ = totals.cost == 0 ? 0 : totals.cost * (1 + measuring) / bound_ - 1;
    if (error_ <= op_.tolerance || step_ <= finest_) return false;
    // On ModelNet40, a pair ends up a little over half a step from its best on average.
    const T enough = static_cast<T>(1.4 * op_.tolerance * bound_ / op_.count);
    step_ = std::max(std::min(std::max(enough, step_ / 5), step_ / 2), finest_);
    return true;
  }

 private:
  const Matching<T>& op_;
  T step_, finest_;
  double bound_ = 0, error_ = kInfinity<double>;
};

// Any two points are within twice the reach, and the square of that must not overflow.
template <typename T>
LZ_INLINE bool can_measure(T distance) {
  return 8 * distance * distance < kInfinity<T>;
}

template <typename T>
LZ_INLINE void report(const Matching<T>& op, int64_t cloud, double error) {
  op.error[cloud] = static_cast<T>(error);
  if (op.print_failure && error > op.tolerance) {
    printf("earth_movers_distance proved a relative error of %.3g for pair %lld, not %.3g\n", error,
           static_cast<long long>(cloud), op.tolerance);
  }
}

}  // namespace layerzoo::auction
