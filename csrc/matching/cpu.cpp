// A thread holds the auction of a pair, one bid at a time, and scans the points in vectors.
#include <numeric>
#include <utility>
#include <vector>

#include "common/distance.h"
#include "matching/auction.h"

namespace layerzoo {
namespace auction {
namespace {

constexpr int kLanes = 16;

template <typename T>
class Auction {
 public:
  Auction(const Matching<T>& op, int64_t cloud)
      : op_(op),
        x_(op.x + cloud * op.count * op.dimensions),
        y_(op.y + cloud * op.count * op.dimensions),
        padded_(round_up(op.count, kLanes)),
        axes_(padded_ * op.dimensions),
        price_(padded_, kInfinity<T>),
        squared_(padded_),
        slack_(op.count),
        owner_(op.count) {
    std::iota(owner_.begin(), owner_.end(), 0);
    for (int j = 0; j < op.count; ++j) {
      for (int d = 0; d < op.dimensions; ++d) axes_[d * padded_ + j] = row(y_, j)[d];
    }
  }

  // Returns the proven error.
  double solve() {
    T reach = 0;
    for (int i = 0; i < op_.count; ++i) {
      for (const T far : {distance(x_, row(x_, i)), distance(x_, row(y_, i))}) {
        if (!can_measure(far)) return kInfinity<double>;
        reach = std::max(reach, far);
      }
    }
    set_opening_prices();
    Schedule<T> schedule(op_, reach);
    while (schedule.advance(survey())) run_phase(schedule.step());
    return schedule.error();
  }

  void write(int64_t* match) const {
    for (int j = 0; j < op_.count; ++j) match[owner_[j]] = j;
  }

 private:
  const T* row(const T* points, int i) const { return points + i * op_.dimensions; }

  T distance(const T* a, const T* b) const {
    return std::sqrt(squared_distance(a, b, op_.dimensions));
  }

  // Leaves the bidder's squared distance to every point in squared_.
  void measure(int bidder) {
    const T* from = row(x_, bidder);
    T* __restrict squared = squared_.data();
    const int64_t size = padded_;
    const T* axis = axes_.data();
    if (op_.dimensions == 3) {
      const T x = from[0], y = from[1], z = from[2];
      for (int64_t j = 0; j < size; ++j) {
        squared[j] = squared_norm(x - axis[j], y - axis[size + j], z - axis[2 * size + j]);
      }
      return;
    }
    std::fill_n(squared, size, T{0});
    for (int d = 0; d < op_.dimensions; ++d, axis += size) {
      for (int64_t j = 0; j < size; ++j) squared[j] = add_square(squared[j], from[d] - axis[j]);
    }
  }

  Choice<T> choose(int bidder) {
    measure(bidder);
    T best[kLanes], second[kLanes];
    int group[kLanes] = {};
    std::fill_n(best, kLanes, kInfinity<T>);
    std::fill_n(second, kLanes, kInfinity<T>);
    for (int first = 0; first < padded_; first += kLanes) {
      const T *squared = &squared_[first], *price = &price_[first];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const T value = std::sqrt(squared[lane]) + price[lane];
        const T lowest = best[lane], next = second[lane], loser = value > lowest ? value : lowest;
        const int is_best = -(value < lowest);
        second[lane] = loser < next ? loser : next;
        group[lane] = (first & is_best) | (group[lane] & ~is_best);
        best[lane] = value < lowest ? value : lowest;
      }
    }
    auto choice = Choice<T>::none();
    for (int lane = 0; lane < kLanes; ++lane) {
      choice.merge({best[lane], second[lane], group[lane] + lane});
    }
    return choice;
  }

  // Each point is worth 0 to its nearest bidder, so remote points are wanted from the start.
  void set_opening_prices() {
    for (int i = 0; i < op_.count; ++i) {
      measure(i);
      for (int j = 0; j < op_.count; ++j) price_[j] = std::min(T{price_[j]}, T{squared_[j]});
    }
    for (int j = 0; j < op_.count; ++j) price_[j] = -std::sqrt(price_[j]);
  }

  Totals survey() {
    Totals totals;
    for (int j = 0; j < op_.count; ++j) {
      const T best = choose(owner_[j]).best, held = std::sqrt(squared_[j]);
      slack_[j] = held + price_[j] - best;
      totals.add(held, price_[j], best);
    }
    return totals;
  }

  void run_phase(T step) {
    std::vector<int> bidders, outbid;
    for (int j = 0; j < op_.count; ++j) {
      if (slack_[j] > step) bidders.push_back(std::exchange(owner_[j], -1));
    }
    for (; !bidders.empty(); bidders.swap(outbid)) {
      outbid.clear();
      for (const int bidder : bidders) {
        const Choice<T> choice = choose(bidder);
        price_[choice.point] = choice.bid(price_[choice.point], step);
        const int previous = std::exchange(owner_[choice.point], bidder);
        if (previous >= 0) outbid.push_back(previous);
      }
    }
  }

  const Matching<T>& op_;
  const T *x_, *y_;
  int64_t padded_;
  std::vector<T> axes_;  // y as (D, padded)
  std::vector<T> price_, squared_, slack_;
  std::vector<int> owner_;  // the bidder that holds each point of y, or -1
};

}  // namespace
}  // namespace auction

template <typename T>
void match_points(const Matching<T>& op, CpuRuntime& runtime) {
  runtime.parallel_for(op.clouds, 1, [&](int64_t begin, int64_t end) {
    for (int64_t cloud = begin; cloud < end; ++cloud) {
      auction::Auction<T> pair(op, cloud);
      auction::report(op, cloud, pair.solve());
      pair.write(op.match + cloud * op.count);
    }
  });
  if (op.print_failure) std::fflush(stdout);
}

template void match_points(const Matching<float>&, CpuRuntime&);
template void match_points(const Matching<double>&, CpuRuntime&);

}  // namespace layerzoo
