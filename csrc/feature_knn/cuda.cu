// A warp per query measures its shortlist exactly, on the points as given, and keeps the k nearest.
// A query whose shortlist overflowed, as among many equal points, measures the whole cloud instead.
#include "feature_knn/shortlist.cuh"

namespace layerzoo {
namespace {

constexpr int kThreads = 768;
constexpr int kTeam = 8;  // lanes that share a point, so that each load covers 128 bytes of it

// The distance to the point that each lane names; a lane that names none gets any value.
template <int kWidth, typename T>
__device__ __forceinline__ Wide<T> measure(const T* query, const T* points, int row,
                                           int dimensions) {
  using Real = Wide<T>;
  const int member = threadIdx.x % kTeam;
  const T* others[kTeam];
  Real sums[kTeam] = {};
#pragma unroll
  for (int i = 0; i < kTeam; ++i) {
    const int named = __shfl_sync(kAllLanes, row, i, kTeam);
    others[i] = named < 0 ? query : points + int64_t{named} * dimensions;
  }
#pragma unroll 1
  for (int axis = member * kWidth; axis < dimensions; axis += kTeam * kWidth) {
    const auto own = load_pack<kWidth>(query + axis);
    Pack<T, kWidth> other[kTeam];
#pragma unroll
    for (int i = 0; i < kTeam; ++i) other[i] = load_pack<kWidth>(others[i] + axis);
#pragma unroll
    for (int i = 0; i < kTeam; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const Real difference = Real(own[j]) - Real(other[i][j]);
        sums[i] = fma(difference, difference, sums[i]);
      }
    }
  }
  // Each step halves the sums that a lane holds, until member i is left with the total of sum i.
#pragma unroll
  for (int step = 1; 1 << step <= kTeam; ++step) {
    const int half = kTeam >> step;
    const bool is_upper = member & half;
#pragma unroll
    for (int i = 0; i < kTeam / 2; ++i) {
      if (i >= half) continue;
      const Real low = sums[i], high = sums[i + half];
      sums[i] = (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, half);
    }
  }
  return sums[0];
}

template <typename T>
__device__ bool is_finite(const T* query, int dimensions) {
  bool finite = true;
#pragma unroll 1
  for (int axis = threadIdx.x % kWarp; axis < dimensions; axis += kWarp) {
    finite &= isfinite(Wide<T>(query[axis]));
  }
  return __all_sync(kAllLanes, finite);
}

// A query's sorted neighbours. Lane i owns the slots i, i + 32, ...: the first in a register, and
// the others in the result.
template <typename Real>
class NearestList {
 public:
  __device__ NearestList(int64_t* index, Real* distance, int64_t k)
      : index_(index), distance_(distance), k_(k) {
    for (int64_t slot = kWarp + lane(); slot < k; slot += kWarp) store(slot, {});
  }

  __device__ void insert(Neighbor<Real> found) {
    if (!__any_sync(kAllLanes, found < last_)) return;
    found.sort_warp();
    if (size_ == 0) {
      head_ = found;
    } else {
      merge(head_, found, k_ > kWarp);
    }
    Neighbor<Real> tail = head_;
    int64_t first = kWarp;
    for (; first < k_ && first <= size_; first += kWarp) {
      const int64_t slot = first + lane();
      tail = slot < k_ ? Neighbor<Real>{distance_[slot], int(index_[slot])} : Neighbor<Real>{};
      merge(tail, found, first + kWarp < k_);
      store(slot, tail);
    }
    if (first >= k_) last_ = tail.from_lane((k_ - 1) % kWarp);
    size_ += kWarp;
  }

  __device__ void finish(int64_t first_index) const {
    store(lane(), head_);
    for (int64_t slot = lane(); first_index > 0 && slot < k_; slot += kWarp) {
      if (index_[slot] >= 0) index_[slot] += first_index;
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }

  // Of two sorted runs, `kept` gets the nearer half and `passed` the rest, if that is of use.
  __device__ static void merge(Neighbor<Real>& kept, Neighbor<Real>& passed, bool passes_on) {
    const Neighbor<Real> mirrored = passed.from_lane(kWarp - 1 - lane());
    const bool swaps = mirrored < kept;
    passed = swaps ? kept : mirrored;
    kept = swaps ? mirrored : kept;
    kept.sort_bitonic(kWarp);
    if (passes_on) passed.sort_bitonic(kWarp);
  }

  __device__ void store(int64_t slot, Neighbor<Real> neighbor) const {
    if (slot >= k_) return;
    index_[slot] = neighbor.index;
    distance_[slot] = neighbor.distance;
  }

  int64_t* index_;
  Real* distance_;
  int64_t k_;
  int size_ = 0;  // slots that may be filled
  Neighbor<Real> head_, last_;
};

template <typename T, int kWidth>
__device__ __forceinline__ void rank_query(const FeatureKnn& search, const Shortlists& lists,
                                           int64_t cloud, int own_row) {
  using Real = Wide<T>;
  const int lane = threadIdx.x % kWarp, dimensions = search.dimensions;
  const int64_t result = search.query_batch.start(cloud) + own_row;
  const T* query = static_cast<const T*>(search.query) + result * dimensions;
  const T* points =
      static_cast<const T*>(search.points) + search.point_batch.start(cloud) * dimensions;

  const int* listed = nullptr;
  int count = 0;
  if (own_row < search.query_batch.length(cloud)) {
    const int64_t list =
        first_tile(search.query_batch, cloud, kTile) * kTile + slot_of_row(own_row);
    if (lists.sizes && (count = lists.sizes[list]) <= lists.capacity) {
      listed = lists.rows + list * lists.capacity;
    } else {
      count = is_finite(query, dimensions) ? search.point_batch.length(cloud) : 0;
    }
  }

  NearestList<Real> nearest(search.index + result * search.k,
                            static_cast<Real*>(search.distance) + result * search.k, search.k);
  for (int first = 0; first < count; first += kWarp) {
    const int entry = first + lane;
    int row = entry >= count ? -1 : listed ? listed[entry] : entry;
    if (search.exclude_self && row == own_row) row = -1;
    const Real distance = measure<kWidth>(query, points, row, dimensions);
    nearest.insert(row >= 0 && distance < INFINITY ? Neighbor<Real>{distance, row}
                                                   : Neighbor<Real>{});
  }
  nearest.finish(search.first_index(cloud));
}

// A block fills a multiprocessor and takes consecutive queries, whose cloud so stays in its cache.
template <typename T, int kWidth>
__global__ __launch_bounds__(kThreads, 1) void rank_exactly(FeatureKnn search, Shortlists lists,
                                                            int64_t queries_per_block) {
  const Batch& batch = search.query_batch;
  const int64_t begin = blockIdx.x * queries_per_block;
  const int64_t end = min(begin + queries_per_block, batch.rows);
  int64_t cloud = locate_row(batch, begin).cloud;
  for (int64_t query = begin + uniform_warp(); query < end; query += blockDim.x / kWarp) {
    while (query >= batch.start(cloud + 1)) ++cloud;
    rank_query<T, kWidth>(search, lists, cloud, query - batch.start(cloud));
  }
}

}  // namespace

void feature_knn(const FeatureKnn& search, CudaRuntime& runtime) {
  dispatch(search.dtype, [&]<typename T>() {
    const Shortlists lists = make_shortlists<T>(search, runtime);
    const bool loads_packs = search.dimensions % kPackWidth<T> == 0 &&
                             is_aligned(search.query, 16) && is_aligned(search.points, 16);
    const int64_t queries = search.query_batch.rows;
    const int64_t per_block = ceil_div(queries, multiprocessors());
    launch(loads_packs ? rank_exactly<T, kPackWidth<T>> : rank_exactly<T, 1>,
           {ceil_div(queries, per_block), kThreads}, runtime, search, lists, per_block);
  });
}

}  // namespace layerzoo
