// Two-dimensional views of arrays, and calls of torch's ops on them.
#pragma once

#include "arena/arena.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

inline DType float_type(ScalarType type) {
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  if (type == ScalarType::Float) return DType::kFloat32;
  require(type == ScalarType::Double, "float16, bfloat16, float32 or float64 values");
  return DType::kFloat64;
}

struct Matrix {
  Array array;
  int64_t rows, columns, stride, column_stride = 1, start = 0;

  // The leading dimensions are the rows.
  Matrix(const Array& array) : Matrix(array, array.sizes.back()) {}
  Matrix(const Array& array, int64_t columns)
      : array(array), rows(array.count() / columns), columns(columns), stride(columns) {}

  DType dtype() const { return float_type(array.type); }
  void* data() const { return array.data<char>() + start * size_of(dtype()); }

  Matrix transposed() const {
    Matrix other = *this;
    std::swap(other.rows, other.columns);
    std::swap(other.stride, other.column_stride);
    return other;
  }
  Matrix row_range(int64_t first, int64_t count) const {
    Matrix part = *this;
    part.start += first * stride, part.rows = count;
    return part;
  }
  Matrix column_range(int64_t first, int64_t count) const {
    Matrix part = *this;
    part.start += first * column_stride, part.columns = count;
    return part;
  }
  // Of a single row.
  Matrix repeated(int64_t count) const {
    Matrix all = *this;
    all.stride = 0, all.rows = count;
    return all;
  }
};

// A tensor for one of torch's ops, which doesn't keep the memory alive.
inline Tensor borrow(const Array& array, void* data, const Sizes& sizes, const Sizes& strides) {
  int32_t device;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(array.owner.get(), &device));
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      data, sizes.size(), sizes.data(), strides.data(), 0, type_code(array.type), device,
      array.owner.get_device_index(), &handle));
  return Tensor(handle);
}

inline Tensor borrow(const Array& array) {
  Sizes strides(array.sizes.size(), 1);
  for (size_t axis = strides.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * array.sizes[axis];
  }
  return borrow(array, array.data(), array.sizes, strides);
}

inline Tensor borrow(const Matrix& matrix) {
  return borrow(matrix.array, matrix.data(), {matrix.rows, matrix.columns},
                {matrix.stride, matrix.column_stride});
}

// Calls one of torch's ops that returns `kResults` tensors.
template <size_t kResults = 1, typename... Arguments>
std::vector<Tensor> call_torch(const char* name, const char* overload,
                               const Arguments&... arguments) {
  namespace detail = torch::stable::detail;
  StableIValue stack[] = {detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION));
  std::vector<Tensor> results;
  for (size_t i = 0; i < kResults; ++i) results.push_back(detail::to<Tensor>(stack[i]));
  return results;
}

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
