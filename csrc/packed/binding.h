// Packed batches as a bind.cpp makes them from tensors.
#pragma once

#include <array>

#include "common/torch.h"
#include "packed/offsets.h"

namespace layerzoo {
inline namespace LZ_DEVICE {

// Of (P, D) points. `name` is the argument's, for messages.
inline Batch checked_batch(Call& call, const Tensor& points, const Tensor& offsets,
                           const char* name = "offsets") {
  require(points.dim() == 2, "points of shape (P, D)");
  require(offsets.numel() <= INT32_MAX, "at most two billion clouds");
  Batch batch = call.packed_batch(points.size(0), offsets, points.size(0));
  batch.name = name;
  check_offsets(batch, call);
  return batch;
}

// Of the queries and the points of a search. Offsets that they share are checked once.
inline std::array<Batch, 2> checked_search_batches(Call& call, const Tensor& query,
                                                   const Tensor& points,
                                                   const Tensor& query_offsets,
                                                   const Tensor& offsets) {
  require(sizes_of(query_offsets) == sizes_of(offsets), "as many query clouds as point clouds");
  const Batch batch = checked_batch(call, points, offsets);
  const bool is_shared = query.dim() == 2 && query.size(0) == batch.rows &&
                         query_offsets.scalar_type() == offsets.scalar_type() &&
                         query_offsets.is_contiguous() &&
                         query_offsets.const_data_ptr() == batch.starts.data;
  return {is_shared ? batch : checked_batch(call, query, query_offsets, "query_offsets"), batch};
}

// Of a loss between clouds. The bounds are offsets for (P, D) points, and else lengths.
inline std::array<Batch, 2> paired_batches(Call& call, const Tensor& x, const Tensor& y,
                                           const std::optional<Tensor>& x_bounds,
                                           const std::optional<Tensor>& y_bounds) {
  const std::array<Batch, 2> batches =
      x.dim() == 2 && x_bounds && y_bounds
          ? std::array{checked_batch(call, x, *x_bounds, "x_offsets"),
                       checked_batch(call, y, *y_bounds, "y_offsets")}
          : std::array{call.padded_batch(x, x_bounds, "x_lengths"),
                       call.padded_batch(y, y_bounds, "y_lengths")};
  require(batches[0].clouds == batches[1].clouds && sizes_of(x).back() == sizes_of(y).back() &&
              x.scalar_type() == y.scalar_type(),
          "tensors of matching shapes and dtypes");
  require(x.scalar_type() == wide_type(x), "float32 or float64 points");
  require(sizes_of(x).back() > 0, "points with at least one coordinate");
  return batches;
}

}  // namespace LZ_DEVICE
}  // namespace layerzoo
