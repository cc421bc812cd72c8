// The arrays that a forward pass leaves for its backward pass, as tensors that autograd can keep.
//
// Those are the arrays' owners, and then a table on the host with a row for each array: the number
// of its owner, its offset, type and number of dimensions, and its sizes.
#pragma once

#include "arena/arena.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

using Tensors = std::vector<Tensor>;

inline Tensors pack_tape(const std::vector<Array>& arrays) {
  Tensors owners;
  std::vector<int64_t> table;
  for (const Array& array : arrays) {
    size_t number = 0;
    while (number < owners.size() && owners[number].get() != array.owner.get()) ++number;
    if (number == owners.size()) owners.push_back(array.owner);
    table.insert(table.end(), {static_cast<int64_t>(number), array.offset,
                               static_cast<int64_t>(array.type), std::ssize(array.sizes)});
    table.insert(table.end(), array.sizes.begin(), array.sizes.end());
  }
  const int64_t size = table.size(), stride = 1;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_int64(),
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  std::copy(table.begin(), table.end(), output<int64_t>(owners.emplace_back(handle)));
  return owners;
}

inline std::vector<Array> unpack_tape(const std::vector<Array>& owners, const Tensor& table) {
  constexpr const char* kExpected = "the tape of this layer's forward pass";
  require(table.is_cpu() && table.scalar_type() == ScalarType::Long && table.is_contiguous(),
          kExpected);
  const int64_t *row = static_cast<const int64_t*>(table.const_data_ptr()),
                *end = row + table.numel();
  std::vector<Array> arrays;
  for (; row < end; row += 4 + row[3]) {
    require(end - row >= 4 && row[3] >= 0 && row[3] <= end - row - 4, kExpected);
    const Array& owner = owners.at(row[0]);
    const Array array = {owner.owner, row[1], ScalarType(row[2]), {row + 4, row + 4 + row[3]}};
    const int64_t room = bytes_of(owner.sizes, owner.type) - array.offset;
    require(array.offset >= 0 && bytes_of(array.sizes, array.type) <= room, kExpected);
    arrays.push_back(array);
  }
  return arrays;
}

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
