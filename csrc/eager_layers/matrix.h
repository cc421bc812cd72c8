// Two-dimensional views of tensors, and their products, which torch computes.
#pragma once

#include "common/torch.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct Matrix {
  Tensor owner;
  int64_t rows, columns, stride, column_stride = 1, start = 0;

  // Of a contiguous tensor, whose leading dimensions are the rows.
  Matrix(const Tensor& tensor) : Matrix(tensor, tensor.size(tensor.dim() - 1)) {}
  Matrix(const Tensor& tensor, int64_t columns)
      : owner(tensor), rows(tensor.numel() / columns), columns(columns), stride(columns) {}

  DType dtype() const { return dtype_of(owner); }
  void* data() const {
    return const_cast<char*>(static_cast<const char*>(owner.const_data_ptr())) +
           start * size_of(dtype());
  }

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

  Tensor as_tensor() const {
    const int64_t sizes[] = {rows, columns}, strides[] = {stride, column_stride};
    AtenTensorHandle view;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(owner.get(), 2, sizes, strides, start, &view));
    return Tensor(view);
  }
};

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

inline void multiply(const Matrix& left, const Matrix& right, const Matrix& product) {
  call_torch("aten::mm", "out", left.as_tensor(), right.as_tensor(), product.as_tensor());
}

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
