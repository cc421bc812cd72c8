#include "common/torch.h"
#include "quadratic_loss/quadratic_loss.h"

namespace layerzoo {
namespace {

QuadraticLoss describe(Call& call, const Tensor& input, const std::optional<Tensor>& target,
                       double scale, const std::string& reduction) {
  return {.dtype = dtype_of(input),
          .count = input.numel(),
          .input = call.input(input),
          .target = call.input(target, input.scalar_type(), sizes_of(input)),
          .scale = scale,
          .reduction = parse_reduction(reduction)};
}

Sizes value_sizes(const QuadraticLoss& loss, const Tensor& input) {
  return loss.reduction == Reduction::kNone ? sizes_of(input) : Sizes{};
}

Tensor forward(Tensor input, std::optional<Tensor> target, double scale, std::string reduction) {
  Call call(input);
  const QuadraticLoss loss = describe(call, input, target, scale, reduction);
  Tensor value = call.empty(value_sizes(loss, input), wide_type(input));
  quadratic_loss(loss, output(value), call);
  return value;
}

Tensor backward(Tensor grad, Tensor input, std::optional<Tensor> target, double scale,
                std::string reduction) {
  Call call(input);
  const QuadraticLoss loss = describe(call, input, target, scale, reduction);
  Tensor grad_input = call.empty(sizes_of(input), input.scalar_type());
  quadratic_loss_backward(loss, call.input(grad, wide_type(input), value_sizes(loss, input)),
                          output(grad_input), call);
  return grad_input;
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("quadratic_loss", TORCH_BOX(&forward));
  library.impl("quadratic_loss_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo
