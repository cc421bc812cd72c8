// Products by the cuBLAS that torch has loaded, on torch's handle, which carries its stream, its
// workspace and whether TF32 is allowed. That spares three tensors and a dispatch for each.
#pragma once

#include <dlfcn.h>

#include "eager_layers/matrix.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

class Cublas {
 public:
  // Not on the CPU, nor with a torch that has cuBLAS linked in statically.
  static bool is_available() {
    return std::is_same_v<DeviceRuntime, CudaRuntime> && functions().gemm != nullptr;
  }

  // product = left * right, or += if it `adds`. A product of half types may be float32.
  void multiply(const Matrix& left, const Matrix& right, const Matrix& product, bool adds) {
    require(std::max({left.rows, left.columns, right.columns}) <= INT32_MAX,
            "matrices of at most two billion rows");
    if (!handle_) open();
    const bool is_double = left.dtype() == DType::kFloat64;
    // Sums over a few channels gain nothing from TF32, and those are usually coordinates.
    const bool is_tf32 = left.dtype() == DType::kFloat32 && allows_tf32_ && left.columns >= 16;
    const float floats[] = {1, adds ? 1.f : 0.f};
    const double doubles[] = {floats[0], floats[1]};
    const auto factor = [&](int i) { return is_double ? doubles + i : (const void*)(floats + i); };
    // To cuBLAS every matrix is its transpose, so the factors swap.
    const Operand a(right), b(left), c(product);
    check(functions().gemm(handle_, a.is_transposed, b.is_transposed, product.columns, product.rows,
                           left.columns, factor(0), a.data, a.type, a.stride, b.data, b.type,
                           b.stride, factor(1), c.data, c.type, c.stride,
                           is_double ? kCompute64
                           : is_tf32 ? kComputeTf32
                                     : kCompute32,
                           kAnyAlgorithm));
  }

 private:
  // From cublas_api.h, which only some toolkits have.
  enum { kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77, kAnyAlgorithm = -1 };
  enum { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14 };
  enum { kTf32Math = 3, kNoHalfSums = 16 };

  struct Functions {
    int (*current_handle)(void** handle);
    int (*get_math)(void* handle, int* mode);
    int (*set_math)(void* handle, int mode);
    int (*gemm)(void* handle, int transposes_a, int transposes_b, int m, int n, int k,
                const void* alpha, const void* a, int a_type, int lda, const void* b, int b_type,
                int ldb, const void* beta, void* c, int c_type, int ldc, int compute,
                int algorithm);
  };

  struct Operand {
    void* data;
    int is_transposed, stride, type;

    explicit Operand(const Matrix& matrix)
        : data(matrix.data()),
          is_transposed(matrix.column_stride != 1 || matrix.stride < matrix.columns),
          stride(is_transposed ? matrix.column_stride : matrix.stride),
          type(matrix.dtype() == DType::kFloat16    ? kFloat16
               : matrix.dtype() == DType::kBFloat16 ? kBFloat16
               : matrix.dtype() == DType::kFloat32  ? kFloat32
                                                    : kFloat64) {}
  };

  static const Functions& functions() {
    static const Functions all = [] {
      Functions found = {};
      void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
      const auto find = [&]<typename Function>(Function& function, const char* name) {
        return (function = reinterpret_cast<Function>(dlsym(library, name))) != nullptr;
      };
      const bool is_whole =
          library && find(found.current_handle, "torch_get_current_cuda_blas_handle") &&
          find(found.get_math, "cublasGetMathMode") && find(found.set_math, "cublasSetMathMode") &&
          find(found.gemm, "cublasGemmEx");
      return is_whole ? found : Functions{};
    }();
    return all;
  }

  // torch sets the handle's mode anew whenever it takes it.
  void open() {
    TORCH_ERROR_CODE_CHECK(functions().current_handle(&handle_));
    int mode;
    check(functions().get_math(handle_, &mode));
    allows_tf32_ = mode == kTf32Math;
    check(functions().set_math(handle_, kNoHalfSums));
  }

  static void check(int status) {
    if (status != 0) throw std::runtime_error("cuBLAS error " + std::to_string(status));
  }

  void* handle_ = nullptr;
  bool allows_tf32_ = false;
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
