#ifdef USE_CUDA

#include "common/aligned.h"
#include "common/torch.h"
#include "layer_norm/layer_norm.h"

namespace layerzoo {
namespace {

const float* parameter(Call& call, Tensor& tensor, const Tensor& input) {
  return static_cast<const float*>(aligned_input(call, tensor, ScalarType::Float, {input.size(1)}));
}

const void* rows_like(Call& call, Tensor& tensor, const Tensor& input) {
  return aligned_input(call, tensor, input.scalar_type(), sizes_of(input));
}

Tensor empty_like(Call& call, const Tensor& input) {
  return call.empty(sizes_of(input), input.scalar_type());
}

LayerNorm describe(Call& call, Tensor& input, const std::optional<Tensor>& scale, Tensor& weight,
                   double eps) {
  require(input.dim() == 2 && dtype_of(input) != DType::kFloat64,
          "rows of shape (R, C), in float32 or a half type");
  const int64_t channels = input.size(1);
  require(channels > 0 && channels % 4 == 0 && channels <= kWidestLayerNorm,
          "channels that are a multiple of 4, up to 512");
  return {.dtype = dtype_of(input),
          .rows = input.size(0),
          .channels = static_cast<int>(channels),
          .input = aligned_input(call, input),
          .scale = call.input(scale, input.scalar_type(), {input.size(0)}),
          .weight = parameter(call, weight, input),
          .eps = static_cast<float>(eps)};
}

std::tuple<Tensor, Tensor> add_and_normalize(Tensor input, Tensor branch,
                                             std::optional<Tensor> scale, Tensor weight,
                                             Tensor bias, double eps) {
  Call call(input);
  const LayerNorm norm = describe(call, input, scale, weight, eps);
  Tensor sum = empty_like(call, input), result = empty_like(call, input);
  layer_norm(norm,
             {.bias = parameter(call, bias, input),
              .branch = rows_like(call, branch, input),
              .sum = output(sum),
              .result = output(result)},
             call);
  return {sum, result};
}

Tensor normalize_and_add(Tensor input, std::optional<Tensor> residual, Tensor weight, Tensor bias,
                         double eps) {
  Call call(input);
  const LayerNorm norm = describe(call, input, std::nullopt, weight, eps);
  Tensor result = empty_like(call, input);
  layer_norm(norm,
             {.bias = parameter(call, bias, input),
              .residual = residual ? rows_like(call, *residual, input) : nullptr,
              .result = output(result)},
             call);
  return result;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(Tensor grad_result,
                                                    std::optional<Tensor> grad_sum, Tensor input,
                                                    std::optional<Tensor> scale, Tensor weight,
                                                    double eps) {
  Call call(input);
  const LayerNorm norm = describe(call, input, scale, weight, eps);
  Tensor grad_input = empty_like(call, input);
  Tensor grad_branch = call.empty({scale ? norm.rows : 0, norm.channels}, input.scalar_type());
  Tensor grad_weight = empty_like(call, weight), grad_bias = empty_like(call, weight);
  layer_norm_backward(norm,
                      {.grad_result = rows_like(call, grad_result, input),
                       .grad_sum = grad_sum ? rows_like(call, *grad_sum, input) : nullptr,
                       .grad_input = output(grad_input),
                       .grad_branch = scale ? output(grad_branch) : nullptr,
                       .grad_weight = output<float>(grad_weight),
                       .grad_bias = output<float>(grad_bias)},
                      call);
  return {grad_input, grad_branch, grad_weight, grad_bias};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("_add_layer_norm", TORCH_BOX(&add_and_normalize));
  library.impl("_layer_norm_add", TORCH_BOX(&normalize_and_add));
  library.impl("_layer_norm_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo

#endif
