#include "quadratic_loss/quadratic_loss.h"

namespace layerzoo {
namespace {

// Calls body<T>(difference), where difference(i) has no branch left in it.
template <typename Body>
void with_differences(const QuadraticLoss& loss, const Body& body) {
  dispatch(loss.dtype, [&]<typename T>() {
    const T* input = static_cast<const T*>(loss.input);
    if (const T* target = static_cast<const T*>(loss.target)) {
      body.template operator()<T>([=](int64_t i) -> Wide<T> { return input[i] - target[i]; });
    } else {
      body.template operator()<T>([=](int64_t i) -> Wide<T> { return input[i]; });
    }
  });
}

template <typename T, typename Function>
void write_each(T* results, int64_t count, CpuRuntime& runtime, const Function& function) {
  runtime.parallel_for(count, grain_for(0), [=](int64_t begin, int64_t end) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) results[i] = function(i);
  });
}

}  // namespace

void quadratic_loss(const QuadraticLoss& loss, void* value, CpuRuntime& runtime) {
  with_differences(loss, [&]<typename T>(auto difference) {
    auto* values = static_cast<Wide<T>*>(value);
    if (loss.reduction == Reduction::kNone) {
      const Wide<T> scale = loss.scale;
      write_each(values, loss.count, runtime,
                 [=](int64_t i) { return scale * difference(i) * difference(i); });
      return;
    }
    const auto sum_of_squares = [=](int64_t begin, int64_t end) {
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t i = begin; i < end; ++i) sum += double{difference(i)} * difference(i);
      return sum;
    };
    *values = loss.factor() * sum_in_blocks<double>(loss.count, 8192, runtime, sum_of_squares);
  });
}

void quadratic_loss_backward(const QuadraticLoss& loss, const void* grad, void* grad_input,
                             CpuRuntime& runtime) {
  with_differences(loss, [&]<typename T>(auto difference) {
    const auto* grads = static_cast<const Wide<T>*>(grad);
    const Wide<T> factor = 2 * loss.factor();
    T* results = static_cast<T*>(grad_input);
    if (loss.reduction == Reduction::kNone) {
      write_each(results, loss.count, runtime,
                 [=](int64_t i) { return factor * grads[i] * difference(i); });
    } else {
      write_each(results, loss.count, runtime,
                 [=, slope = factor * *grads](int64_t i) { return slope * difference(i); });
    }
  });
}

}  // namespace layerzoo
