#include "eager_layers/filter.h"
#include "eager_layers/moves.h"
#include "norm_steps/sweep_cpu.h"

namespace layerzoo::eager_layers {

template <typename Body>
void for_each(int64_t count, CpuRuntime& runtime, const Body& body) {
  runtime.parallel_for(count, grain_for(8), [&](int64_t begin, int64_t end) {
    const Body own = body;  // a copy that its stores can't alias
    for (int64_t at = begin; at < end; ++at) own(at);
  });
}

template <typename W>
void copy_rows(const Copy copy, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = 0; column < copy.columns; ++column) {
      const W value = copied_value<W>(copy, row, column);
      write_as(copy.to, copy.to_type, row * copy.to_stride + column, value);
    }
  }
}

template <typename Runtime>
void Kernels<Runtime>::copy(const Copy* copies, int count, Runtime& runtime) {
  for (const Copy* copy = copies; copy < copies + count; ++copy) {
    const auto run = needs_double(*copy) ? copy_rows<double> : copy_rows<float>;
    runtime.parallel_for(copy->rows, grain_for(copy->columns),
                         [&](int64_t begin, int64_t end) { run(*copy, begin, end); });
  }
}

template struct Kernels<CpuRuntime>;

}  // namespace layerzoo::eager_layers
