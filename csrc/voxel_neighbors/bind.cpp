#include "common/torch.h"
#include "voxel_neighbors/voxel_neighbors.h"

namespace layerzoo {
namespace {

constexpr int64_t kMostSlots = 1 << 20;

// `window` holds D kernel sizes, strides, paddings and dilations.
Tensor forward(Tensor query, Tensor coords, std::optional<Tensor> query_offsets,
               std::optional<Tensor> offsets, Sizes window, bool inverse) {
  require(query.dim() == 2 && coords.dim() == 2, "coordinates of shape (V, D)");
  const int64_t dimensions = coords.size(1), queries = query.size(0), rows = coords.size(0);
  require(dimensions >= 1 && dimensions <= kAxes && std::ssize(window) == 4 * dimensions,
          "1 to 4 axes, and a window of four numbers for each");
  require(rows <= INT32_MAX && queries <= INT32_MAX, "fewer than 2^31 voxels");
  require(offsets ? query_offsets && offsets->dim() == 1 && offsets->size(0) > 0 &&
                        sizes_of(*query_offsets) == sizes_of(*offsets)
                  : !query_offsets,
          "offsets of shape (B + 1,) for both sets of voxels, or for neither");
  const int64_t clouds = offsets ? offsets->size(0) - 1 : 1;

  Call call(query);
  VoxelSearch search = {.dimensions = static_cast<int>(dimensions),
                        .slots = 1,
                        .inverse = inverse,
                        .query_clouds = {clouds, queries, call.indices(query_offsets)},
                        .clouds = {clouds, rows, call.indices(offsets)},
                        .query = call.input<int>(query, ScalarType::Int, {queries, dimensions}),
                        .coords = call.input<int>(coords, ScalarType::Int, {rows, dimensions})};
  for (int64_t axis = 0; axis < dimensions; ++axis) {
    const auto number = [&](int which, int64_t lowest) {
      const int64_t value = window[which * dimensions + axis];
      require(value >= lowest && value <= kMostSlots, "a window of positive sizes up to 2^20");
      return static_cast<int>(value);
    };
    const Axis& added = search.window[kAxes - dimensions + axis] = {number(0, 1), number(1, 1),
                                                                    number(2, 0), number(3, 1)};
    require((search.slots *= added.taps) <= kMostSlots, "a window of at most 2^20 cells");
  }
  Tensor index = call.empty({queries, search.slots}, ScalarType::Int);
  search.index = output<int>(index);
  voxel_neighbors(search, call);
  return index;
}

}  // namespace

LZ_REGISTER(library) { library.impl("voxel_neighbors", TORCH_BOX(&forward)); }

}  // namespace layerzoo
