// Any cloud: a team of blocks accepts up to thousands of samples in each round.
//
// A point's distance is final, and it may be accepted out of turn, unless some point that precedes
// it is nearer to it than to the samples so far: no other point can lower it, and it can't lower
// one that comes earlier. Sorting the accepted points by key restores the order. A round:
//
//   1. lowers each distance by the last round's samples, and counts the keys into a histogram;
//   2. gathers the leading points, as many as fit, into a window;
//   3. accepts those that no point of the window blocks.
//
// The team meets after each step. 30,000 samples of a LiDAR sweep take about 60 rounds.
#pragma once

#include "farthest_point_sample/workspace.cuh"
#include "primitives/in_block/scan.cuh"

namespace layerzoo::in_rounds {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kJudged = 128;  // points of the window that a block judges at a time

template <typename Real, typename Point>
class Team {
  using Bins = KeyBins<Real>;
  using Tally = typename TeamCounters<Real>::Tally;
  static constexpr int kPerLane = Point::kPerLane, kAtOnce = Point::kAtOnce;
  static constexpr int kChunk = kChunkOf<Point>;
  static constexpr int kPerThread = Point::kMaxWindow / kThreads;

  // The points of the window that a thread holds: slots threadIdx.x + i * kThreads.
  struct Share {
    Point points[kPerThread];
    Key<Real> keys[kPerThread];
  };

 public:
  struct Shared {
    Point samples[Point::kMaxWindow];
    int sample_count;
    int histogram[Bins::kCount];
    int warp_totals[kWarps];
    int first_bin, end_bin;
    Point judged[kJudged];
    Key<Real> judged_keys[kJudged];
    bool blocked[kJudged];
  };

  __device__ Team(const Sampling& sampling, const Workspace<Real>& space, Shared& shared)
      : sampling_(sampling),
        space_(space),
        shared_(shared),
        team_(blockIdx.x / space.team_size),
        member_(blockIdx.x % space.team_size) {}

  __device__ void sample_own_clouds() {
    for (int bin = threadIdx.x; bin < Bins::kCount; bin += kThreads) shared_.histogram[bin] = 0;
    for (int64_t b = team_; b < sampling_.batch.clouds; b += space_.teams) {
      cloud_ = sampling_.cloud<Real>(b);
      if (cloud_.length < space_.shortest || cloud_.length > space_.longest || cloud_.count == 0)
        continue;
      const int64_t first_row = sampling_.batch.start(b);
      coordinates_ = space_.coordinates + first_row * sampling_.dimensions;
      keys_ = space_.keys + first_row;
      accepted_ = space_.accepted + first_row;
      boxes_ = space_.boxes + first_row / kChunk + b;
      const int accepted = run_rounds(first_row);
      write_in_order(accepted_, accepted, cloud_, member_ * kThreads + threadIdx.x,
                     space_.team_size * kThreads);
    }
  }

 private:
  // Returns how many points were accepted: the samples, and less than a window more.
  __device__ int run_rounds(int64_t first_row) {
    const int start = has_valid_start(cloud_, sampling_.dimensions) ? cloud_.start : -1;
    int accepted = start >= 0;
    load_cloud(start, first_row);

    Bins bins{{kInfiniteBits<Real>, 0}};
    Key<Real> bottom = bins.top;
    while (true) {
      Tally& tally = counters().tallies[round_];
      round_ = (round_ + 1) % 3;
      lower_distances(bins, tally);
      meet();
      if (member_ == 0) clear(counters().tallies[(round_ + 1) % 3]);
      find_window_bins(tally);
      if (shared_.first_bin == Bins::kCount) return accepted;

      // With enough points accepted, the window stays where it is until it has emptied.
      const bool wants_more = accepted < cloud_.count;
      const Key<Real> top = bins.first_key(shared_.first_bin);
      const Key<Real> end = bins.first_key(shared_.end_bin);
      bins.top = top;
      if (wants_more && shared_.end_bin == shared_.first_bin)
        continue;  // look again, with finer bins
      if (wants_more && bottom.precedes(end)) bottom = end;
      if (!top.precedes(bottom)) return accepted;

      gather_window(bottom, tally);
      meet();
      const int size = tally.gathered;
      if (size == 0) return accepted;
      const Share share = load_share(size);
      judge(share, size);
      meet();
      accepted += collect(share, size, accepted, top, bottom);
    }
  }

  // Chunks are dealt out across blocks first, which spreads a dense region's work.
  template <typename Body>
  __device__ void for_own_chunks(const Body& body) const {
    const int chunks = ceil_div(cloud_.length, kChunk), step = kWarps * space_.team_size;
    for (int chunk = threadIdx.x / kWarp * space_.team_size + member_; chunk < chunks;
         chunk += step) {
      body(chunk, chunk * kChunk + static_cast<int>(threadIdx.x % kWarp));
    }
  }

  __device__ Point point_at(int row) const {
    return {coordinates_ + min(row, cloud_.length - 1), cloud_.length, sampling_.dimensions};
  }
  __device__ Key<Real> key_at(int row) const {
    return row < cloud_.length ? keys_[row] : Key<Real>{kUnavailable, 0};
  }

  __device__ void load_cloud(int start, int64_t cloud_row) {
    const int dimensions = sampling_.dimensions;
    for_own_chunks([&](int chunk, int first_row) {
      Box<Real> box{{INFINITY, INFINITY, INFINITY}, {-INFINITY, -INFINITY, -INFINITY}};
      for (int row = first_row; row < min(cloud_.length, (chunk + 1) * kChunk); row += kWarp) {
        const int index = space_.order ? space_.order[cloud_row + row] - cloud_row : row;
        const Real* source = cloud_.points + int64_t{index} * dimensions;
        const bool available = is_finite_point(source, dimensions) && index != start;
        keys_[row] = {available ? kInfiniteBits<Real> : kUnavailable, static_cast<uint32_t>(index)};
        for (int axis = 0; axis < dimensions; ++axis) {
          coordinates_[int64_t{axis} * cloud_.length + row] = source[axis];
        }
        if (!available) continue;
        const Point point(source, 1, dimensions);
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
          box.low[axis] = min(box.low[axis], point[axis]);
          box.high[axis] = max(box.high[axis], point[axis]);
        }
      }
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        box.low[axis] = -warp_max(-box.low[axis]);
        box.high[axis] = warp_max(box.high[axis]);
      }
      if (threadIdx.x % kWarp == 0) boxes_[chunk] = box;
    });
    if (threadIdx.x == 0) {
      shared_.sample_count = start >= 0;
      if (start >= 0) {
        shared_.samples[0] = Point(cloud_.points + int64_t{start} * dimensions, 1, dimensions);
        constexpr Bits<Real> kFirst = kInfiniteBits<Real> + 1;
        const Key<Real> key{kFirst, static_cast<uint32_t>(start)};
        if (member_ == 0) accepted_[0] = {key, key, {kFirst - 1, 0}};
      }
    }
    __syncthreads();
  }

  __device__ void lower_distances(const Bins& bins, Tally& tally) {
    const int samples = shared_.sample_count, lane = threadIdx.x % kWarp;
    for_own_chunks([&](int chunk, int first_row) {
      const Box<Real> box = boxes_[chunk];
      Point points[kPerLane];
      Key<Real> keys[kPerLane];
      Bits<Real> nearest[kPerLane], farthest = kUnavailable;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        points[i] = point_at(first_row + i * kWarp);
        keys[i] = key_at(first_row + i * kWarp);
        nearest[i] = keys[i].distance;
        farthest = max(farthest, nearest[i]);
      }
      farthest = warp_max(farthest);

      for (int first = 0; first < samples; first += kWarp) {
        const Point& tested = shared_.samples[min(first + lane, samples - 1)];
        const bool reaches = first + lane < samples && bits_of(box.distance_to(tested)) < farthest;
        for (unsigned left = __ballot_sync(kAllLanes, reaches); left != 0;) {
          Point batch[kAtOnce];  // filled up with the first sample, which does no harm
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            batch[j] = shared_.samples[first + max(__ffs(left) - 1, 0)];
            left &= left - 1;
          }
#pragma unroll
          for (int i = 0; i < kPerLane; ++i) {
            Real distance[kAtOnce];
            points[i].measure(batch, sampling_.dimensions, distance);
#pragma unroll
            for (int j = 0; j < kAtOnce; ++j) nearest[i] = min(nearest[i], bits_of(distance[j]));
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (keys[i].distance < 0) continue;
        if (nearest[i] != keys[i].distance) keys_[first_row + i * kWarp].distance = nearest[i];
        atomicAdd(&shared_.histogram[bins.bin_of({nearest[i], keys[i].index})], 1);
      }
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < Bins::kCount; bin += kThreads) {
      if (shared_.histogram[bin] != 0) atomicAdd(&tally.histogram[bin], shared_.histogram[bin]);
      shared_.histogram[bin] = 0;
    }
    if (threadIdx.x == 0) {
      shared_.sample_count = 0;
      shared_.first_bin = shared_.end_bin = Bins::kCount;
    }
  }

  __device__ void clear(Tally& tally) const {
    for (int bin = threadIdx.x; bin < Bins::kCount; bin += kThreads) tally.histogram[bin] = 0;
    if (threadIdx.x == 0) tally.gathered = 0;
  }

  // Finds the first bin that holds a point, and the first that no longer fits in the window.
  __device__ void find_window_bins(const Tally& tally) {
    constexpr int kBinsPerThread = ceil_div(Bins::kCount, kThreads);
    const int first = threadIdx.x * kBinsPerThread;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    int counts[kBinsPerThread], own = 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      counts[i] = first + i < Bins::kCount ? tally.histogram[first + i] : 0;
      own += counts[i];
    }
    const int through = inclusive_warp_scan(own);
    if (lane == kWarp - 1) shared_.warp_totals[warp] = through;
    __syncthreads();
    int before = through - own;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) before += i < warp ? shared_.warp_totals[i] : 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      const int after = before + counts[i];
      if (before == 0 && after > 0) shared_.first_bin = first + i;
      if (before <= space_.window && after > space_.window) shared_.end_bin = first + i;
      before = after;
    }
    __syncthreads();
  }

  __device__ int64_t window_slot(int slot) const { return int64_t{team_} * space_.window + slot; }
  __device__ Real* window_coordinates(int slot) const {
    return space_.window_coordinates + window_slot(0) * sampling_.dimensions + slot;
  }
  __device__ Point window_point(int slot) const {
    return {window_coordinates(slot), space_.window, sampling_.dimensions};
  }

  __device__ void gather_window(Key<Real> bottom, Tally& tally) const {
    for_own_chunks([&](int, int first_row) {
      Point points[kPerLane];
      Key<Real> keys[kPerLane];
      bool leads[kPerLane];
      int slots[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        keys[i] = key_at(first_row + i * kWarp);
        leads[i] = keys[i].precedes(bottom);
      }
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (leads[i]) points[i] = point_at(first_row + i * kWarp);
      }
      claim_slots(leads, &tally.gathered, slots);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (!leads[i]) continue;
        space_.window_keys[window_slot(slots[i])] = keys[i];
        space_.window_rows[window_slot(slots[i])] = first_row + i * kWarp;
        points[i].store(window_coordinates(slots[i]), space_.window, sampling_.dimensions);
      }
    });
  }

  __device__ Share load_share(int size) const {
    Share share;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int slot = threadIdx.x + i * kThreads;
      share.points[i] = window_point(min(slot, size - 1));
      share.keys[i] =
          slot < size ? space_.window_keys[window_slot(slot)] : Key<Real>{kUnavailable, 0};
    }
    return share;
  }

  // Each block holds the whole window, and judges its part of it.
  __device__ void judge(const Share& share, int size) {
    const int part = (size + space_.team_size - 1) / space_.team_size;
    const int end = min(size, (member_ + 1) * part);
    for (int first = member_ * part; first < end; first += kJudged) {
      const int count = min(end - first, kJudged);
      const bool is_judged = threadIdx.x < count;
      const int judged = min(first + static_cast<int>(threadIdx.x), end - 1);
      const int64_t slot = window_slot(judged);
      int row = 0;
      if (threadIdx.x < kJudged) {  // the last point fills up the last batch
        row = space_.window_rows[slot];
        shared_.judged[threadIdx.x] = window_point(judged);
        shared_.judged_keys[threadIdx.x] = space_.window_keys[slot];
        shared_.blocked[threadIdx.x] = false;
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (threadIdx.x / kWarp * kWarp + i * kThreads >= size) break;
        find_blocked(share.points[i], share.keys[i], count);
      }
      __syncthreads();
      if (is_judged) {
        const bool accepts = !shared_.blocked[threadIdx.x];
        space_.window_accepts[slot] = accepts;
        if (accepts) keys_[row].distance = kUnavailable;
      }
    }
  }

  // Marks which of the judged points this one blocks.
  __device__ void find_blocked(const Point& point, Key<Real> key, int count) {
    constexpr int kBatch = 8;
    for (int first = 0; first < count; first += kBatch) {
      Point batch[kBatch];
      Real distance[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) batch[j] = shared_.judged[first + j];
      point.measure(batch, sampling_.dimensions, distance);
      unsigned near = 0;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) near |= (bits_of(distance[j]) < key.distance) << j;
      for (; near != 0; near &= near - 1) {
        const int j = first + __ffs(near) - 1;
        if (key.precedes(shared_.judged_keys[j])) shared_.blocked[j] = true;
      }
    }
  }

  // Every block copies the round's samples to its shared memory, and the first one records them.
  __device__ int collect(const Share& share, int size, int accepted, Key<Real> top,
                         Key<Real> bottom) {
    bool accepts[kPerThread];
    int slots[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int slot = threadIdx.x + i * kThreads;
      accepts[i] = slot < size && space_.window_accepts[window_slot(slot)];
    }
    claim_slots(accepts, &shared_.sample_count, slots);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (!accepts[i]) continue;
      shared_.samples[slots[i]] = share.points[i];
      if (member_ == 0) accepted_[accepted + slots[i]] = {share.keys[i], top, bottom};
    }
    __syncthreads();
    return shared_.sample_count;
  }

  // A barrier for the team, which also publishes its writes. The launch is cooperative.
  __device__ void meet() {
    __syncthreads();
    if (space_.team_size == 1) return;
    arrivals_ += space_.team_size;
    if (threadIdx.x == 0) {
      unsigned* counter = &counters().arrivals;
      unsigned arrived;
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(arrived)
                     : "l"(counter)
                     : "memory");
      } while (static_cast<int>(arrived - arrivals_) < 0);
    }
    __syncthreads();
  }

  __device__ TeamCounters<Real>& counters() const { return space_.counters[team_]; }

  const Sampling& sampling_;
  const Workspace<Real>& space_;
  Shared& shared_;
  const int team_, member_;
  unsigned arrivals_ = 0;
  int round_ = 0;  // modulo 3

  CloudToSample<Real> cloud_;
  Real* coordinates_;
  Key<Real>* keys_;
  Accepted<Real>* accepted_;
  Box<Real>* boxes_;
};

template <typename Real, typename Point>
__global__ __launch_bounds__(kThreads,
                             1) void sample(const __grid_constant__ Sampling sampling,
                                            const __grid_constant__ Workspace<Real> space) {
  __shared__ typename Team<Real, Point>::Shared shared;
  Team<Real, Point>(sampling, space, shared).sample_own_clouds();
}

template <typename Real, typename Point>
void run(Sampling sampling, Lengths lengths, const int* order, CudaRuntime& runtime) {
  Workspace<Real> space = make_workspace<Real, Point>(sampling, lengths, order, runtime);
  void* arguments[] = {&sampling, &space};
  check_cuda(cudaLaunchCooperativeKernel(reinterpret_cast<void*>(sample<Real, Point>),
                                         space.teams * space.team_size, kThreads, arguments, 0,
                                         runtime.stream()));
}

}  // namespace layerzoo::in_rounds
