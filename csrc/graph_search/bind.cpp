// From batch vectors to a list of edges in one call, since each step is quicker than a call is.
#include "arena/arena.h"
#include "batch_vector/batch_vector.h"
#include "edge_list/edge_list.h"
#include "spatial/search.h"

namespace layerzoo {
namespace {

// In bytes. One slab takes the search's results, and the offsets and counts around it.
constexpr int64_t kLargestResults = 32 << 20, kSmallArrays = 1 << 20;

Tensor search_edges(Tensor x, Tensor y, std::optional<Tensor> batch_x,
                    std::optional<Tensor> batch_y, int64_t most_clouds, double radius, int64_t k,
                    bool by_index, bool exclude_self, bool neighbors_first) {
  require(
      x.dim() == 2 && y.dim() == 2 && x.size(1) == y.size(1) && x.size(1) <= kMaxSearchDimensions,
      "x and y of shape (N, D), with D at most 8");
  require(x.scalar_type() == wide_type(x) && y.scalar_type() == x.scalar_type(),
          "x and y both of float32 or both of float64");
  require(!batch_x || sizes_of(*batch_x) == Sizes{x.size(0)}, "a batch_x of shape (N,)");
  require(!batch_y || sizes_of(*batch_y) == Sizes{y.size(0)}, "a batch_y of shape (M,)");
  require(k >= 0 && k <= INT32_MAX, "from 0 to two billion neighbours");
  Call call(x);
  const int64_t slots = y.size(0) * k;
  const int64_t slab =
      kSmallArrays + std::min(slots * (8 + int64_t(x.element_size())), kLargestResults);
  Arena arena(call, slab, slab);
  ArenaRuntime runtime(call, arena);
  const CloudNumbers of_x{call.indices(batch_x), x.size(0), "batch_x"};
  const CloudNumbers of_y{call.indices(batch_y), y.size(0), "batch_y"};
  const bool is_shared = of_x.batch.data == of_y.batch.data && of_x.rows == of_y.rows;
  const auto offsets = find_offsets({of_x, is_shared ? CloudNumbers{} : of_y}, runtime);
  require(offsets[0].clouds() <= most_clouds,
          "fewer clouds: batch_size must be at least their number");
  require(offsets[0].clouds() == 1 || (batch_x && batch_y),
          "one cloud: batch_x and batch_y are both needed for more");

  const Search search{.dtype = dtype_of(x),
                      .dimensions = static_cast<int>(x.size(1)),
                      .query = call.input(y),
                      .points = call.input(x),
                      .query_batch = offsets[is_shared ? 0 : 1].batch(),
                      .batch = offsets[0].batch(),
                      .k = k,
                      .radius = radius,
                      .by_index = by_index,
                      .exclude_self = exclude_self,
                      .as_rows = true,
                      .index = runtime.scratch<int64_t>(slots),
                      .squared_distance = runtime.scratch<float>(slots * x.element_size() / 4)};
  find_neighbors(search, runtime);

  std::optional<Tensor> edges;
  const auto allocate = [&](int64_t count) {
    return output<int64_t>(edges.emplace(call.empty({2, count}, ScalarType::Long)));
  };
  list_edges({.index = search.index, .slots = slots, .k = k, .neighbors_first = neighbors_first},
             allocate, runtime);
  return *edges;
}

}  // namespace

LZ_REGISTER(library) { library.impl("search_edges", TORCH_BOX(&search_edges)); }

}  // namespace layerzoo
