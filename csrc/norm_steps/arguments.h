// Turns the tensors of a fused op into what its steps take.
#pragma once

#include "common/torch.h"
#include "norm_steps/norm.h"

namespace layerzoo::batch_norm {
inline namespace LZ_DEVICE {

using Optional = std::optional<Tensor>;

// One call on C channels of values like `x`.
class NormArguments {
 public:
  Call call;
  const ScalarType type, wide;
  const int64_t channels;

  NormArguments(const Tensor& x, int64_t channels)
      : call(x), type(x.scalar_type()), wide(wide_type(x)), channels(channels) {}

  // A view may start anywhere in its storage, while the kernels load 16 bytes at a time.
  template <typename T = void>
  const T* input(const Optional& tensor, ScalarType expected, const Sizes& sizes) {
    const T* values = call.input<T>(tensor, expected, sizes);
    if (reinterpret_cast<uintptr_t>(values) % 16 == 0) return values;
    return call.input<T>(keep(torch::stable::clone(*tensor)));
  }

  Tensor per_channel() { return call.empty({channels}, wide); }
  Tensor per_channel(int64_t rows) { return call.empty({rows, channels}, wide); }
  const void* vector(const Optional& tensor) { return call.input(tensor, wide, {channels}); }

  // Row `number` of a wide array of C columns.
  void* row(const void* array, int number) const {
    const int64_t bytes = channels * (wide == ScalarType::Double ? 8 : 4);
    return const_cast<char*>(static_cast<const char*>(array)) + number * bytes;
  }

  // `moments` are a batch's (4, C), or running ones as (2, C).
  Norm norm(const Tensor& moments, const Optional& weight, const Optional& bias, double eps,
            double slope) {
    const bool of_batch = moments.numel() != 2 * channels;
    const void* rows = call.input(moments, wide, {of_batch ? 4 : 2, channels});
    return {rows,           row(rows, kVariance), of_batch ? row(rows, kCount) : nullptr,
            vector(weight), vector(bias),         eps,
            slope};
  }

  // With the batch's moments if there are any, and else with the running ones.
  Norm norm(const Optional& moments, const Optional& mean, const Optional& variance,
            const Optional& weight, const Optional& bias, double eps, double slope) {
    if (moments) return norm(*moments, weight, bias, eps, slope);
    require(mean && variance, "the batch's moments or running ones");
    return {vector(mean), vector(variance), nullptr, vector(weight), vector(bias), eps, slope};
  }

  NormSums rows_of(const void* sums) const { return {row(sums, 0), row(sums, 1)}; }

  // Of a (2, C) tensor, if there is one.
  NormSums sums(const Optional& sums, const Norm& norm) {
    if (!sums) return {};
    require(norm.count != nullptr, "a batch's moments with its sums");
    return rows_of(call.input(sums, wide, {2, channels}));
  }

  Running running(const Optional& mean, const Optional& variance, const Optional& batches,
                  double momentum) {
    if (!mean) return {};
    require(variance && batches && mean->is_contiguous() && variance->is_contiguous(),
            "contiguous running statistics and their number of batches");
    return {const_cast<void*>(vector(mean)), const_cast<void*>(vector(variance)),
            const_cast<int64_t*>(call.input<int64_t>(batches, ScalarType::Long, {})), momentum};
  }

 protected:
  const Tensor& keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

 private:
  std::vector<Tensor> kept_;
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::batch_norm
