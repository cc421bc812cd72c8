// Every method gives a query to a warp, whose lanes measure 32 points or boxes at once and hold
// the best candidates between them. No query waits for another, and none needs memory of its own.
#include "spatial/tiled_scan.cuh"
#include "spatial/walk.cuh"

namespace layerzoo::spatial {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

// Where building a tree starts to pay, on an H100 with clouds of scanned objects.
bool prefers_tree(const Search& search) {
  if (search.method != SearchMethod::kAuto) return search.method == SearchMethod::kTree;
  const int64_t length = search.batch.capacity;
  return length > 16384 || (length > 2048 && search.query_batch.rows * length > (1 << 28));
}

template <typename T, int D>
__global__ void __launch_bounds__(kThreads) search_by_scan(const __grid_constant__ Search search) {
  const int64_t row = global_thread() / kWarp;
  if (row >= search.query_batch.rows) return;
  Query<T, D> query(search, row);
  if (search.by_index) {
    query.scan_by_index(false);
  } else {
    query.select({}, false, [&](WarpBest<T>& best) { query.scan_nearest(best); });
  }
  query.clear_spare_slots();
}

__global__ void __launch_bounds__(kThreads)
    search_by_tiles(const __grid_constant__ Search search, int groups_per_cloud,
                    const PointGroup* groups) {
  const int64_t row = global_thread() / kWarp;
  if (row >= search.query_batch.rows) return;
  Query<float, 3> query(search, row);
  groups += int64_t{query.cloud} * groups_per_cloud;
  query.select({}, false, [&](WarpBest<float>& best) { scan_tiles(groups, query, best); });
  query.clear_spare_slots();
}

// With `order`, queries that follow each other find their leaves in the cache.
template <typename T, int D>
__global__ void __launch_bounds__(kThreads)
    search_by_tree(const __grid_constant__ Search search, const __grid_constant__ Tree<T, D> tree,
                   const int* order) {
  __shared__ Pending<T> pending[kWarps];
  const int64_t position = global_thread() / kWarp;
  if (position >= search.query_batch.rows) return;
  Query<T, D> query(search, order ? order[position] : position);
  // A ball that holds much of the cloud fills up sooner than its many leaves are visited.
  const int scanned = search.by_index ? query.scan_by_index(true) : 0;
  if (scanned < query.length) {
    query.select(Candidate<T>::of(0, scanned), search.by_index, [&](WarpBest<T>& best) {
      walk(tree, query, search.by_index, pending[threadIdx.x / kWarp], best);
    });
  }
  query.clear_spare_slots();
}

template <typename T, int D>
void search_clouds(const Search& search, CudaRuntime& runtime) {
  const Batch& batch = search.batch;
  if (search.query_batch.rows == 0 || search.k == 0) return;
  const Grid warp_per_query{ceil_div(search.query_batch.rows, kWarps), kThreads};
  if (batch.rows > 0 && prefers_tree(search)) {
    const Tree<T, D> tree = build_tree<T, D>(search, runtime);
    const int* order = search.queries_are_points() ? tree.order : nullptr;
    launch(search_by_tree<T, D>, warp_per_query, runtime, search, tree, order);
  } else if (std::is_same_v<T, float> && D == 3 && !search.by_index && !batch.starts &&
             batch.capacity > PointGroup::kSize / 2) {
    const int per_cloud = ceil_div(batch.capacity, PointGroup::kSize);
    auto* groups = runtime.scratch<PointGroup>(batch.clouds * per_cloud);
    launch(make_groups, {batch.clouds * per_cloud, PointGroup::kSize}, runtime, search, per_cloud,
           groups);
    launch(search_by_tiles, warp_per_query, runtime, search, per_cloud, groups);
  } else {
    launch(search_by_scan<T, D>, warp_per_query, runtime, search);
  }
}

}  // namespace
}  // namespace layerzoo::spatial

void layerzoo::find_neighbors(const Search& search, CudaRuntime& runtime) {
  dispatch_space(search,
                 [&]<typename T, int D>() { spatial::search_clouds<T, D>(search, runtime); });
}
