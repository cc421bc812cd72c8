#include "cross_entropy/row.h"

namespace layerzoo {

void cross_entropy(const CrossEntropy& loss, CrossEntropyResult result, CpuRuntime& runtime) {
  dispatch(loss.dtype, [&]<typename T>() {
    const T* logits = static_cast<const T*>(loss.logits);
    const auto sum_rows = [&](int64_t begin, int64_t end) {
      WeightedLoss<double> sum;
      for (int64_t row = begin; row < end; ++row) {
        sum += row_loss<OneThread>(loss, row, logits + row * loss.classes, result);
      }
      return sum;
    };
    const int64_t block = grain_for(32 * loss.classes);
    write_totals<Wide<T>>(
        loss, sum_in_blocks<WeightedLoss<double>>(loss.rows, block, runtime, sum_rows), result);
  });
}

void cross_entropy_backward(const CrossEntropy& loss, CrossEntropyUpstream upstream,
                            void* grad_logits, CpuRuntime& runtime) {
  dispatch(loss.dtype, [&]<typename T>() {
    runtime.parallel_for(loss.rows, grain_for(8 * loss.classes), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t offset = row * loss.classes;
        row_gradient<OneThread>(loss, row, static_cast<const T*>(loss.logits) + offset, upstream,
                                static_cast<T*>(grad_logits) + offset);
      }
    });
  });
}

}  // namespace layerzoo
