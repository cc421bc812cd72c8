#include "common/torch.h"
#include "cross_entropy/cross_entropy.h"

namespace layerzoo {
namespace {

CrossEntropy describe(Call& call, const Tensor& logits, const Tensor& target,
                      const std::optional<Tensor>& weight, int64_t ignore_index,
                      double label_smoothing, double focal_gamma, const std::string& reduction) {
  Sizes sizes = sizes_of(logits);
  require(!sizes.empty() && sizes.back() < INT32_MAX - 32, "logits of shape (..., C)");
  const int64_t classes = sizes.back();
  sizes.pop_back();
  require(sizes_of(target) == sizes, "a target for each row of logits");
  return {.dtype = dtype_of(logits),
          .rows = target.numel(),
          .classes = classes,
          .logits = call.input(logits),
          .target = call.indices(target),
          .weight = call.input(weight, wide_type(logits), {classes}),
          .ignore_index = ignore_index,
          .label_smoothing = label_smoothing,
          .focal_gamma = focal_gamma,
          .reduction = parse_reduction(reduction)};
}

Sizes value_sizes(const CrossEntropy& loss, const Tensor& target) {
  return loss.reduction == Reduction::kNone ? sizes_of(target) : Sizes{};
}

std::tuple<Tensor, Tensor> forward(Tensor logits, Tensor target, std::optional<Tensor> weight,
                                   int64_t ignore_index, double label_smoothing, double focal_gamma,
                                   std::string reduction) {
  Call call(logits);
  const CrossEntropy loss =
      describe(call, logits, target, weight, ignore_index, label_smoothing, focal_gamma, reduction);
  Tensor value = call.empty(value_sizes(loss, target), wide_type(logits));
  Tensor total_weight = call.empty({}, wide_type(logits));
  cross_entropy(loss, {output(value), output(total_weight)}, call);
  return {value, total_weight};
}

Tensor backward(Tensor grad, Tensor total_weight, Tensor logits, Tensor target,
                std::optional<Tensor> weight, int64_t ignore_index, double label_smoothing,
                double focal_gamma, std::string reduction) {
  Call call(logits);
  const CrossEntropy loss =
      describe(call, logits, target, weight, ignore_index, label_smoothing, focal_gamma, reduction);
  const CrossEntropyUpstream upstream{
      call.input(grad, wide_type(logits), value_sizes(loss, target)),
      call.input(total_weight, wide_type(logits), {})};
  Tensor grad_logits = call.empty(sizes_of(logits), logits.scalar_type());
  cross_entropy_backward(loss, upstream, output(grad_logits), call);
  return grad_logits;
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("cross_entropy", TORCH_BOX(&forward));
  library.impl("cross_entropy_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo
