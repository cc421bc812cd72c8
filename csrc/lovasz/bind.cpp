#ifdef USE_CUDA

#include "common/torch.h"
#include "lovasz/lovasz.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor> forward(Tensor probabilities, Tensor target, int64_t ignore_index) {
  require(probabilities.dim() == 2 && probabilities.scalar_type() == ScalarType::Float,
          "float32 probabilities of shape (R, C)");
  const int64_t rows = probabilities.size(0), classes = probabilities.size(1);
  require(sizes_of(target) == Sizes{rows}, "a target for each row");
  require(rows < 1 << 29 && rows * classes <= INT32_MAX, "fewer than 2^29 rows and 2^31 values");
  Call call(probabilities);
  Tensor loss = call.empty({}, ScalarType::Float);
  Tensor slopes = call.empty({rows, classes}, ScalarType::Float);
  lovasz({.rows = static_cast<int>(rows),
          .classes = static_cast<int>(classes),
          .probabilities = call.input<float>(probabilities),
          .target = call.indices(target),
          .ignore_index = ignore_index,
          .loss = output<float>(loss),
          .slopes = output<float>(slopes)},
         call);
  return {loss, slopes};
}

}  // namespace

LZ_REGISTER(library) { library.impl("lovasz", TORCH_BOX(&forward)); }

}  // namespace layerzoo

#endif
