// Every method gives a query to a warp, whose lanes measure 32 points or boxes at once and hold
// the best candidates between them. No query waits for another, and none needs memory of its own.
#include "spatial/tiled_scan.cuh"
#include "spatial/walk.cuh"

namespace layerzoo::spatial {
namespace {

// Where building a tree starts to pay, on an H200 with clouds of scanned objects.
bool prefers_tree(const Search& search) {
  if (search.method != SearchMethod::kAuto) return search.method == SearchMethod::kTree;
  const int64_t length = typical_length(search.batch), queries = search.query_batch.rows;
  // One cloud of a packed batch may hold nearly all its rows; its scan must stay near a
  // millisecond.
  if (length < search.batch.capacity && queries * search.batch.capacity > int64_t{1} << 32) {
    return true;
  }
  return length > 16384 || (length > 2048 && queries * length > (1 << 28));
}

template <typename T, int D, bool kByIndex>
__global__ void __launch_bounds__(kThreads)
    search_by_scan(const __grid_constant__ Search search, int queries_per_block) {
  for_each_query<T, D>(search, queries_per_block, nullptr, [&](Query<T, D>& query, int) {
    if constexpr (kByIndex) {
      query.template scan_by_index<false>();
    } else {
      query.template select<false>({}, [&](auto& best) { query.scan_nearest(best); });
    }
  });
}

// Six blocks a multiprocessor leave registers enough for a tile.
__global__ void __launch_bounds__(kThreads, 6)
    search_by_tiles(const __grid_constant__ Search search, int queries_per_block,
                    const PointGroup* groups) {
  __shared__ int queues[kWarps][kWarp];
  for_each_query<float, 3>(
      search, queries_per_block, nullptr, [&](Query<float, 3>& query, int warp) {
        const PointGroup* cloud = groups + first_tile(search.batch, query.cloud, PointGroup::kSize);
        query.select<false>({}, [&](auto& best) { scan_tiles(cloud, query, queues[warp], best); });
      });
}

// With `order`, queries that follow each other find their leaves in the cache.
template <typename T, int D, bool kByIndex>
__global__ void __launch_bounds__(kThreads)
    search_by_tree(const __grid_constant__ Search search, int queries_per_block,
                   const __grid_constant__ Tree<T, D> tree, const int* order) {
  __shared__ Pending<T> pending[kWarps];
  for_each_query<T, D>(search, queries_per_block, order, [&](Query<T, D>& query, int warp) {
    // A ball that holds much of the cloud fills up sooner than its many leaves are visited.
    const int scanned = kByIndex ? query.template scan_by_index<true>() : 0;
    if (scanned >= query.length) return;
    query.template select<kByIndex>(Candidate<T>::of(0, scanned),
                                    [&](auto& best) { walk(tree, query, pending[warp], best); });
  });
}

// As many as still leave every multiprocessor a few rounds of blocks.
int queries_per_block(int64_t queries) {
  const int64_t per_warp = queries / (multiprocessors() * 128);
  return kWarps * std::clamp<int64_t>(per_warp, 1, kWarp / kWarps);
}

template <typename T, int D>
void search_clouds(const Search& search, CudaRuntime& runtime) {
  const Batch& batch = search.batch;
  if (search.query_batch.rows == 0 || search.k == 0) return;
  const int per_block = queries_per_block(search.query_batch.rows);
  const Grid grid{ceil_div(search.query_batch.rows, per_block), kThreads};
  // Each cloud's last group is padded, so groups don't suit a batch of very short clouds.
  const int64_t group_count = tile_count(batch, PointGroup::kSize);
  const bool fits_tiles = typical_length(batch) > PointGroup::kSize;
  if (batch.rows > 0 && prefers_tree(search)) {
    const Tree<T, D> tree = build_tree<T, D>(search, runtime);
    launch(search.by_index ? search_by_tree<T, D, true> : search_by_tree<T, D, false>, grid,
           runtime, search, per_block, tree, search.queries_are_points() ? tree.order : nullptr);
  } else if (std::is_same_v<T, float> && D == 3 && !search.by_index && fits_tiles) {
    auto* groups = runtime.scratch<PointGroup>(group_count);
    launch(make_groups, {group_count, PointGroup::kSize}, runtime, search, groups);
    launch(search_by_tiles, grid, runtime, search, per_block, groups);
  } else {
    launch(search.by_index ? search_by_scan<T, D, true> : search_by_scan<T, D, false>, grid,
           runtime, search, per_block);
  }
}

}  // namespace
}  // namespace layerzoo::spatial

void layerzoo::find_neighbors(const Search& search, CudaRuntime& runtime) {
  dispatch_space(search,
                 [&]<typename T, int D>() { spatial::search_clouds<T, D>(search, runtime); });
}
