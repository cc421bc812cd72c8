#ifdef USE_CUDA

#include "common/aligned.h"
#include "common/torch.h"
#include "linear/linear.h"

namespace layerzoo {
namespace {

using Optional = std::optional<Tensor>;

// The map of a weight (N, C), on as many rows as `rows` has.
class Layer {
 public:
  Layer(Call& call, const Tensor& rows, const Tensor& weight, const Optional& bias)
      : call_(call), type_(rows.scalar_type()) {
    require(rows.dim() == 2 && size_of(dtype_of(rows)) == 2, "rows (R, C) of a half type");
    require(weight.dim() == 2 && weight.scalar_type() == ScalarType::Float && weight.numel() > 0,
            "a float32 weight of shape (N, C)");
    require(rows.size(0) < 1 << 29 && std::max(weight.size(0), weight.size(1)) <= 1 << 14,
            "fewer than 2^29 rows, of at most 2^14 channels");
    const auto size = [](const Tensor& tensor, int axis) { return int(tensor.size(axis)); };
    there = {dtype_of(rows), size(rows, 0), size(weight, 1), size(weight, 0)};
    back = {there.dtype, there.rows, there.out_channels, there.channels};
    weight_ = call.input<float>(weight);
    bias_ = call.input<float>(bias, ScalarType::Float, {there.out_channels});
  }

  Sizing there, back;

  const void* input(Tensor& rows) const { return rows_of(rows, there.channels); }
  const void* like_output(Tensor& rows) const { return rows_of(rows, there.out_channels); }
  Tensor new_output() const { return call_.empty({there.rows, there.out_channels}, type_); }
  void* scratch_output() const {
    return call_.scratch<uint16_t>(int64_t{there.rows} * there.out_channels);
  }
  Factors forward(const void* rows) const { return {rows, weight_, bias_, false}; }
  Factors backward(const void* grads) const { return {grads, weight_, nullptr, true}; }

  Tensor grad_rows(const void* grads, bool is_needed) const {
    Tensor result = call_.empty({is_needed ? there.rows : 0, there.channels}, type_);
    if (is_needed) linear(back, {.factors = backward(grads), .out = output(result)}, call_);
    return result;
  }

  std::pair<Tensor, Tensor> grad_parameters(const void* rows, const void* grads,
                                            const void* scale = nullptr) const {
    Tensor weight = call_.empty({there.out_channels, there.channels}, ScalarType::Float);
    Tensor bias = call_.empty({there.out_channels}, ScalarType::Float);
    differentiate(there,
                  ParameterGradient{rows, grads, scale, output<float>(weight), output<float>(bias)},
                  call_);
    return {weight, bias};
  }

 private:
  const void* rows_of(Tensor& rows, int channels) const {
    return aligned_input(call_, rows, type_, {there.rows, channels});
  }

  Call& call_;
  ScalarType type_;
  const float *weight_, *bias_;
};

Tensor map_rows(Tensor rows, Tensor weight, Optional bias) {
  Call call(rows);
  const Layer layer(call, rows, weight, bias);
  Tensor out = layer.new_output();
  linear(layer.there, {.factors = layer.forward(layer.input(rows)), .out = output(out)}, call);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> map_back(Tensor grad, Tensor rows, Tensor weight,
                                            bool needs_rows) {
  Call call(rows);
  const Layer layer(call, rows, weight, std::nullopt);
  const void* grads = layer.like_output(grad);
  const auto [grad_weight, grad_bias] = layer.grad_parameters(layer.input(rows), grads);
  return {layer.grad_rows(grads, needs_rows), grad_weight, grad_bias};
}

void require_pair(const Layer& expand, const Layer& contract) {
  require(contract.there.channels == expand.there.out_channels &&
              contract.there.out_channels == expand.there.channels &&
              expand.there.channels % 4 == 0,
          "weights of shapes (N, C) and (C, N), with C a multiple of 4");
}

Tensor feed_forward(Tensor rows, Tensor first, Tensor first_bias, Tensor second, Tensor second_bias,
                    Tensor residual, Optional scale) {
  Call call(rows);
  const Layer expand(call, rows, first, first_bias), contract(call, rows, second, second_bias);
  require_pair(expand, contract);
  void* hidden = expand.scratch_output();
  Tensor out = contract.new_output();
  linear(expand.there,
         {.factors = expand.forward(expand.input(rows)), .has_gelu = true, .out = hidden}, call);
  linear(contract.there,
         {.factors = contract.forward(hidden),
          .residual = contract.like_output(residual),
          .scale = call.input(scale, rows.scalar_type(), {rows.size(0)}),
          .out = output(out)},
         call);
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> feed_back(Tensor grad, Tensor rows, Tensor first,
                                                             Tensor first_bias, Tensor second,
                                                             Optional scale) {
  Call call(rows);
  const Layer expand(call, rows, first, first_bias), contract(call, rows, second, std::nullopt);
  require_pair(expand, contract);
  const void *inputs = expand.input(rows), *grads = contract.like_output(grad);
  const void* scales = call.input(scale, rows.scalar_type(), {rows.size(0)});
  void *hidden = expand.scratch_output(), *grad_hidden = expand.scratch_output();
  differentiate(
      expand.there,
      GeluGradient{expand.forward(inputs), contract.backward(grads), scales, hidden, grad_hidden},
      call);
  const auto [grad_second, grad_second_bias] = contract.grad_parameters(hidden, grads, scales);
  const auto [grad_first, grad_first_bias] = expand.grad_parameters(inputs, grad_hidden);
  return {expand.grad_rows(grad_hidden, true), grad_first, grad_first_bias, grad_second,
          grad_second_bias};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("_linear", TORCH_BOX(&map_rows));
  library.impl("_linear_backward", TORCH_BOX(&map_back));
  library.impl("_feed_forward", TORCH_BOX(&feed_forward));
  library.impl("_feed_forward_backward", TORCH_BOX(&feed_back));
}

}  // namespace layerzoo

#endif
