#include "batch_norm_act/batch_norm_act.h"
#include "norm_steps/arguments.h"

namespace layerzoo::batch_norm {
namespace {

using Steps = ActivationSteps<DeviceRuntime>;

int64_t channels_of(const Tensor& x) {
  require(x.dim() > 0 && x.size(x.dim() - 1) > 0, "values of one channel or more");
  return x.size(x.dim() - 1);
}

// All leading dimensions of `x` count as rows.
class Arguments : public NormArguments {
 public:
  const Sizes sizes;
  const ActivatedRows y;

  Arguments(const Tensor& x, const Optional& residual, const Optional& counted, bool is_gelu)
      : NormArguments(x, channels_of(x)),
        sizes(sizes_of(x)),
        y{dtype_of(x),
          x.numel() / channels,
          channels,
          rows(x),
          rows(residual),
          call.input<bool>(counted, ScalarType::Bool, {sizes.begin(), sizes.end() - 1}),
          is_gelu} {}

  const void* rows(const Optional& tensor) { return input(tensor, type, sizes); }
  Tensor empty_rows(bool is_needed = true) {
    return call.empty(is_needed ? sizes : Sizes{0}, type);
  }

  Tensor measure(const Running& running) {
    Tensor moments = per_channel(4);
    Steps::moments(y, {output(moments), running}, call);
    return moments;
  }

  Tensor apply(const Norm& norm) {
    Tensor result = empty_rows();
    Steps::apply(y, norm, output(result), call);
    return result;
  }
};

Tensor moments_of(Tensor x, Optional counted) {
  return Arguments(x, {}, counted, false).measure({});
}

Tensor apply(Tensor x, Optional residual, Optional counted, Optional weight, Optional bias,
             Optional moments, Optional mean, Optional variance, double eps, double slope,
             bool is_gelu, std::string) {
  Arguments with(x, residual, counted, is_gelu);
  return with.apply(with.norm(moments, mean, variance, weight, bias, eps, slope));
}

std::tuple<Tensor, Tensor> train(Tensor x, Optional residual, Optional counted, Optional weight,
                                 Optional bias, Optional mean, Optional variance, Optional batches,
                                 double momentum, double eps, double slope, bool is_gelu) {
  Arguments with(x, residual, counted, is_gelu);
  Tensor moments = with.measure(with.running(mean, variance, batches, momentum));
  return {with.apply(with.norm(moments, weight, bias, eps, slope)), moments};
}

// The gradients of x, residual, weight and bias; the first two are empty if there is no need for
// them. `shared_sums` take the place of the batch's own.
std::tuple<Tensor, Tensor, Tensor, Tensor> gradient(Tensor grad, Optional shared_sums, bool needs_x,
                                                    Tensor x, Optional residual, Optional counted,
                                                    Optional weight, Optional bias,
                                                    Optional moments, Optional mean,
                                                    Optional variance, double eps, double slope,
                                                    bool is_gelu) {
  Arguments with(x, residual, counted, is_gelu);
  Norm norm = with.norm(moments, mean, variance, weight, bias, eps, slope);
  const void* upstream = with.rows(grad);
  Tensor grad_x = with.empty_rows(needs_x), gated = with.empty_rows(residual.has_value());
  Tensor grad_weight = with.per_channel(), grad_bias = with.per_channel();
  NormSums sums = {output(grad_bias), output(grad_weight)};
  Steps::sums(with.y, norm, upstream, residual ? output(gated) : nullptr, sums, with.call);
  if (needs_x) {
    ActivatedRows y = with.y;
    if (residual) upstream = output(gated), y.residual = nullptr, y.is_gelu = false, norm.slope = 1;
    if (shared_sums || !norm.count) sums = with.sums(shared_sums, norm);
    Steps::backward(y, norm, upstream, sums, output(grad_x), with.call);
  }
  return {grad_x, gated, grad_weight, grad_bias};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("_norm_act_moments", TORCH_BOX(&moments_of));
  library.impl("_norm_act_apply", TORCH_BOX(&apply));
  library.impl("_norm_act_train", TORCH_BOX(&train));
  library.impl("_norm_act_gradient", TORCH_BOX(&gradient));
}

}  // namespace layerzoo::batch_norm
