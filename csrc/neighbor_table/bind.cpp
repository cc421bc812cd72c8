#include "common/torch.h"
#include "neighbor_table/neighbor_table.h"

namespace layerzoo {
namespace {

Entries entries_of(Call& call, const Tensor& index, int64_t sources) {
  require(index.dim() == 2 && index.scalar_type() == ScalarType::Int, "an int32 table (Q, K)");
  require(index.size(0) < INT32_MAX && sources >= 0, "fewer than 2^31 rows");
  return {index.size(0), index.size(1), sources, call.input<int>(index)};
}

Tensor flatten(Tensor index, int64_t points) {
  require(index.dim() == 3 && points >= 0, "an index of shape (B, M, K)");
  const int64_t clouds = index.size(0), rows = index.size(1), slots = index.size(2);
  require(clouds * std::max(rows, points) < INT32_MAX, "fewer than 2^31 rows");
  Call call(index);
  Tensor flat = call.empty({clouds * rows, slots}, ScalarType::Int);
  flatten_table({clouds, rows * slots, points, call.indices(index), output<int>(flat)}, call);
  return flat;
}

std::tuple<Tensor, Tensor> transpose(Tensor index, int64_t sources, bool chains, bool ascending) {
  Call call(index);
  const Entries table = entries_of(call, index, sources);
  Tensor reverse = call.empty({sources, table.slots}, ScalarType::Int);
  Tensor links = call.empty({chains ? index.numel() + 1 : 0}, ScalarType::Int);
  transpose_table({table, ascending, output<int>(reverse), chains ? output<int>(links) : nullptr},
                  call);
  return {reverse, links};
}

#ifdef USE_CUDA
Tensor order(Tensor index) {
  Call call(index);
  const Entries table = entries_of(call, index, 0);
  require(table.slots >= 1 && table.slots <= 32, "a table of 1 to 32 slots");
  Tensor rows = call.empty({table.rows}, ScalarType::Int);
  order_rows(table, output<int>(rows), call);
  return rows;
}

Tensor pairs(Tensor index) {
  Call call(index);
  const Entries table = entries_of(call, index, 0);
  Tensor listed = call.empty({table.slots, table.rows + 1, 2}, ScalarType::Int);
  list_pairs(table, output<Pair>(listed), call);
  return listed;
}
#endif

}  // namespace

LZ_REGISTER(library) {
  library.impl("flatten_table", TORCH_BOX(&flatten));
  library.impl("transpose_table", TORCH_BOX(&transpose));
#ifdef USE_CUDA  // the CPU's convolution needs neither
  library.impl("order_table_rows", TORCH_BOX(&order));
  library.impl("list_table_pairs", TORCH_BOX(&pairs));
#endif
}

}  // namespace layerzoo
