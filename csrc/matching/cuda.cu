// A block holds the whole auction of a pair, in shared memory if it fits. Up to 32 points bid in a
// round, a warp each; the last few of a phase get several warps each. The first warp then settles
// the bids, with no atomics, so results repeat. Most rounds have one bidder, and a loop of their
// own.
#include "matching/market.cuh"

namespace layerzoo {
namespace auction {
namespace {

constexpr int kThreads = kWarp * kWarp;
constexpr int kPointsPerWarp = 128;  // a shorter scan saves less than merging its result costs

template <typename T>
struct Round {
  int size;
  int bidder[kWarp];
  Choice<T> choice[kWarp];  // one a warp
  T bid[kWarp];
};

// By the first warp. Returns how many bidders now wait.
template <typename T, typename Market>
__device__ int release(const Market& market, T step) {
  const int lane = threadIdx.x;
  int released = 0;
  for (int first = 0; first < market.count; first += kWarp) {
    const int j = first + lane;
    const bool leaves = j < market.count && market.slack[j] > step;
    const unsigned leaving = __ballot_sync(kAllLanes, leaves);
    if (leaves) {
      market.waiting[released + __popc(leaving & ((1u << lane) - 1))] = market.owner[j];
      market.owner[j] = -1;
    }
    released += __popc(leaving);
  }
  return released;
}

// By the first warp. Returns who bids next in this lane's place: a loser again, the owner that a
// winner displaced, or -1.
template <typename T, typename Market>
__device__ int settle(const Market& market, Round<T>& round, int size, int team, T step) {
  const int lane = threadIdx.x;
  if (lane >= size) return -1;
  const int bidder = round.bidder[lane];
  Choice<T> choice = round.choice[lane * team];
  for (int member = 1; member < team; ++member) choice.merge(round.choice[lane * team + member]);
  T& price = market.y[choice.point][Market::kPrice];
  const T bid = choice.bid(price, step);
  const unsigned bidding = kAllLanes >> (kWarp - size);
  round.bid[lane] = bid;
  __syncwarp(bidding);
  unsigned rivals = __match_any_sync(bidding, choice.point) & ~(1u << lane);
  for (; rivals != 0; rivals &= rivals - 1) {
    const int rival = __ffs(rivals) - 1;
    if (round.bid[rival] > bid || (round.bid[rival] == bid && rival < lane)) return bidder;
  }
  const int displaced = market.owner[choice.point];
  market.owner[choice.point] = bidder;
  price = bid;
  return displaced;
}

// The end of a phase, in which each bidder displaces the next, by the first `team` warps. A point's
// price and owner belong to the thread that scans it, so one barrier a bid is enough.
template <typename T, typename Market>
__device__ void follow_chain(const Market& market, int bidder, int team, T step) {
  struct Offer {
    Choice<T> choice;
    T price;
    int owner;
  };
  __shared__ Offer offers[2][kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, threads = team * kWarp;
  for (int turn = 0; bidder >= 0; turn ^= 1) {
    Choice<T> mine = market.scan(market.x, bidder, market.y, threadIdx.x, threads);
    T price = 0;
    int owner = -1;
    if (threadIdx.x < market.count) {
      price = market.y[mine.point][Market::kPrice];
      owner = market.owner[mine.point];
    }
    if (choose_in_warp(mine) == lane) offers[turn][warp] = {mine, price, owner};
    asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
    Choice<T> of_warp = lane < team ? offers[turn][lane].choice : Choice<T>::none();
    Offer best = offers[turn][choose_in_warp(of_warp)];
    best.choice.second = of_warp.second;
    if ((best.choice.point & (threads - 1)) == threadIdx.x) {
      market.y[best.choice.point][Market::kPrice] = best.choice.bid(best.price, step);
      market.owner[best.choice.point] = bidder;
    }
    bidder = best.owner;
  }
}

template <typename T, typename Market>
__device__ void run_phase(const Market& market, T step) {
  __shared__ Round<T> round;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int widest_shift = 31 - __clz(max(market.count / kPointsPerWarp, 1));
  int waiting = warp == 0 ? release(market, step) : 0, next = -1;
  while (true) {
    if (warp == 0) {
      __syncwarp();
      const unsigned staying = __ballot_sync(kAllLanes, next >= 0);
      const int kept = __popc(staying), joining = min(kWarp - kept, waiting);
      waiting -= joining;
      if (next >= 0) round.bidder[__popc(staying & ((1u << lane) - 1))] = next;
      if (lane < joining) round.bidder[kept + lane] = market.waiting[waiting + lane];
      if (lane == 0) round.size = kept + joining;
    }
    __syncthreads();
    const int size = round.size;
    if (size == 0) return;
    const int shift = min(__clz(size - 1) - __clz(kWarp - 1), widest_shift), team = 1 << shift;
    if (size == 1) {
      if (warp < team) follow_chain(market, round.bidder[0], team, step);
      __syncthreads();
      return;
    }
    if (const int place = warp >> shift; place < size) {
      const int first = threadIdx.x & (team * kWarp - 1);
      Choice<T> mine = market.scan(market.x, round.bidder[place], market.y, first, team * kWarp);
      if (choose_in_warp(mine, place) == lane) round.choice[warp] = mine;
    }
    __syncthreads();
    if (warp == 0) next = settle(market, round, size, team, step);
  }
}

template <typename T, typename Market>
__device__ Totals survey(const Market& market) {
  const int lane = threadIdx.x % kWarp;
  Totals totals;
  for (int j = threadIdx.x / kWarp; j < market.count; j += kWarp) {
    const int bidder = market.owner[j];
    const T best = warp_min(market.scan(market.x, bidder, market.y, lane, kWarp).best);
    if (lane == 0) {
      const T held = market.distance(market.x, bidder, market.y, j);
      const T price = market.y[j][Market::kPrice];
      market.slack[j] = held + price - best;
      totals.add(held, price, best);
    }
  }
  return {block_sum(totals.cost), block_sum(totals.bound), block_sum(totals.magnitude)};
}

// Returns the proven error.
template <typename T, typename Market>
__device__ double solve(const Matching<T>& op, const Market& market) {
  const int lane = threadIdx.x % kWarp;
  T reach = 0;
  for (int i = lane; i < market.count; i += kWarp) {  // every warp finds it by itself
    const T to_x = market.distance(market.x, 0, market.x, i);
    const T to_y = market.distance(market.x, 0, market.y, i);
    reach = can_measure(to_x) && can_measure(to_y) ? max(reach, max(to_x, to_y)) : kInfinity<T>;
  }
  reach = -warp_min(-reach);
  if (reach == kInfinity<T>) return kInfinity<double>;
  __syncthreads();

  // Each point is worth 0 to its nearest bidder, so remote points are wanted from the start.
  for (int j = threadIdx.x / kWarp; j < market.count; j += kWarp) {
    const T nearest = warp_min(market.scan(market.y, j, market.x, lane, kWarp).best);
    __syncwarp();
    if (lane == 0) market.y[j][Market::kPrice] = -nearest;
  }
  __syncthreads();

  Schedule<T> schedule(op, reach);
  while (schedule.advance(survey<T>(market))) run_phase(market, schedule.step());
  return schedule.error();
}

// kInShared implies D <= 3.
template <typename T, bool kInShared>
__global__ void __launch_bounds__(kThreads) hold_auctions(const Matching<T> op, char* scratch) {
  using Arrays = Market<T, kInShared>;
  const int64_t cloud = blockIdx.x, first_row = cloud * op.count;
  char* memory =
      kInShared ? dynamic_shared<char>() : scratch + cloud * Arrays::bytes(op.count, op.dimensions);
  const Arrays market(memory, op.count, op.dimensions);
  for (int i = threadIdx.x; i < op.count; i += kThreads) {
    market.store(market.x, i, op.x + (first_row + i) * op.dimensions, op.dimensions);
    market.store(market.y, i, op.y + (first_row + i) * op.dimensions, op.dimensions);
    market.owner[i] = i;
  }
  __syncthreads();
  const double error = solve(op, market);
  for (int j = threadIdx.x; j < op.count; j += kThreads) op.match[first_row + market.owner[j]] = j;
  if (threadIdx.x == 0) report(op, cloud, error);
}

}  // namespace
}  // namespace auction

template <typename T>
void match_points(const Matching<T>& op, CudaRuntime& runtime) {
  using namespace auction;
  constexpr int64_t kStaticSharedBytes = 4096;
  const int64_t bytes = Market<T, true>::bytes(op.count, op.dimensions);
  if (op.dimensions <= 3 && bytes + kStaticSharedBytes <= max_shared_bytes()) {
    const Grid grid{op.clouds, kThreads, static_cast<size_t>(bytes)};
    launch(hold_auctions<T, true>, grid, runtime, op, static_cast<char*>(nullptr));
  } else {
    char* scratch =
        runtime.scratch<char>(op.clouds * Market<T, false>::bytes(op.count, op.dimensions));
    launch(hold_auctions<T, false>, Grid{op.clouds, kThreads}, runtime, op, scratch);
  }
}

template void match_points(const Matching<float>&, CudaRuntime&);
template void match_points(const Matching<double>&, CudaRuntime&);

}  // namespace layerzoo
