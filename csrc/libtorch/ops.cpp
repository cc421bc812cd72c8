// The C++ counterpart of layerzoo/ops: schemas, autograd and checks. Each op's bind.cpp registers
// its kernels, as it does for Python. All ops share this file since LibTorch's headers compile
// slowly.
#include "layerzoo/ops.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace layerzoo {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Maps = std::tuple<Tensor, Tensor, Tensor>;
using Target = std::optional<Tensor>;

// Calls the op `name`, whose signature is that of `kAutogradKernel`.
template <auto& kAutogradKernel, typename... Arguments>
auto call_op(const char* name, const Arguments&... arguments) {
  using Signature = std::remove_reference_t<decltype(kAutogradKernel)>;
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  return op.call(arguments...);
}

Maps fill(const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& neighbors);
Maps unfill(const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& neighbors,
            c10::SymInt points, bool deterministic);

// Both ops are linear and each is the other's adjoint, which gives derivatives of any order.
struct NeighborFill : torch::autograd::Function<NeighborFill> {
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& y,
                               const Tensor& z, const Tensor& neighbors) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [nx, ny, nz] = call_op<fill>("layerzoo::neighbor_fill", x, y, z, neighbors);
    context->save_for_backward({neighbors});
    context->saved_data["points"] = x.size(2);
    return {nx, ny, nz};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto [x, y, z] = unfill(grads[0], grads[1], grads[2], context->get_saved_variables()[0],
                                  context->saved_data["points"].toInt(),
                                  at::globalContext().deterministicAlgorithms());
    return {x, y, z, {}};
  }
};

struct NeighborUnfill : torch::autograd::Function<NeighborUnfill> {
  static variable_list forward(AutogradContext* context, const Tensor& nx, const Tensor& ny,
                               const Tensor& nz, const Tensor& neighbors, int64_t points,
                               bool deterministic) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [x, y, z] = call_op<unfill>("layerzoo::neighbor_fill_backward", nx, ny, nz,
                                           neighbors, points, deterministic);
    context->save_for_backward({neighbors});
    return {x, y, z};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto [nx, ny, nz] = fill(grads[0], grads[1], grads[2], context->get_saved_variables()[0]);
    return {nx, ny, nz, {}, {}, {}};
  }
};

Maps fill(const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& neighbors) {
  const variable_list maps = NeighborFill::apply(x, y, z, neighbors);
  return {maps[0], maps[1], maps[2]};
}

Maps unfill(const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& neighbors,
            c10::SymInt points, bool deterministic) {
  const variable_list maps =
      NeighborUnfill::apply(x, y, z, neighbors, points.expect_int(), deterministic);
  return {maps[0], maps[1], maps[2]};
}

Tensor loss(const Tensor& input, const Target& target, double scale, std::string_view reduction);

Tensor loss_backward(const Tensor& grad, const Tensor& input, const Target& target, double scale,
                     std::string_view reduction) {
  if (!at::GradMode::is_enabled()) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call_op<loss_backward>("layerzoo::quadratic_loss_backward", grad, input, target, scale,
                                  reduction);
  }
  // Under create_graph autograd must see the formula, to differentiate it again.
  const Tensor wide = input.to(grad.scalar_type());
  const double factor = 2 * scale / (reduction == "mean" ? input.numel() : 1);
  return (target ? wide.sub(*target) : wide).mul(grad.mul(factor)).to(input.scalar_type());
}

struct QuadraticLossFunction : torch::autograd::Function<QuadraticLossFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Target& target,
                        double scale, std::string_view reduction) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({input, target.value_or(Tensor())});
    context->saved_data["scale"] = scale;
    context->saved_data["reduction"] = std::string(reduction);
    return call_op<loss>("layerzoo::quadratic_loss", input, target, scale, reduction);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list saved = context->get_saved_variables();
    const Target target = saved[1].defined() ? Target(saved[1]) : std::nullopt;
    const Tensor gradient =
        loss_backward(grads[0], saved[0], target, context->saved_data["scale"].toDouble(),
                      context->saved_data["reduction"].toStringRef());
    return {gradient, target && context->needs_input_grad(1) ? gradient.neg() : Tensor(), {}, {}};
  }
};

Tensor loss(const Tensor& input, const Target& target, double scale, std::string_view reduction) {
  return QuadraticLossFunction::apply(input, target, scale, reduction);
}

void check_floats(const char* name, const Tensor& tensor, const Tensor& first) {
  TORCH_CHECK_TYPE(tensor.defined() && tensor.is_floating_point(), name,
                   " must be a floating tensor, got ", tensor.toString());
  TORCH_CHECK_VALUE(tensor.device() == first.device(), name, " must be on ", first.device(),
                    ", got ", tensor.device());
}

// Checks the arguments of the loss, and returns them in one type.
std::pair<Tensor, Target> loss_operands(const Tensor& input, const Target& target,
                                        const std::string& reduction) {
  check_floats("input", input, input);
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none",
                    "reduction must be mean, sum or none, got ", reduction);
  if (!target || !target->defined()) return {input, std::nullopt};
  check_floats("target", *target, input);
  TORCH_CHECK_VALUE(target->sizes() == input.sizes(), "target must have shape ", input.sizes(),
                    ", got ", target->sizes());
  const auto type = c10::promoteTypes(input.scalar_type(), target->scalar_type());
  return {input.to(type), target->to(type)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(layerzoo, library) {
  library.def(
      "neighbor_fill(Tensor x, Tensor y, Tensor z, Tensor neighbors) -> (Tensor, Tensor, Tensor)");
  library.def(
      "neighbor_fill_backward(Tensor x, Tensor y, Tensor z, Tensor neighbors, SymInt points, "
      "bool deterministic) -> (Tensor, Tensor, Tensor)");
  library.def("quadratic_loss(Tensor input, Tensor? target, float scale, str reduction) -> Tensor");
  library.def(
      "quadratic_loss_backward(Tensor grad, Tensor input, Tensor? target, float scale, "
      "str reduction) -> Tensor");
}

TORCH_LIBRARY_IMPL(layerzoo, Autograd, library) {
  library.impl("neighbor_fill", &fill);
  library.impl("neighbor_fill_backward", &unfill);
  library.impl("quadratic_loss", &loss);
  library.impl("quadratic_loss_backward", &loss_backward);
}

Maps neighbor_fill(const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& neighbors) {
  check_floats("x", x, x);
  auto type = x.scalar_type();
  TORCH_CHECK_VALUE(x.dim() == 3, "x must have shape (B, C, N), got ", x.sizes());
  for (const auto& [name, map] : {std::pair("y", y), std::pair("z", z)}) {
    check_floats(name, map, x);
    TORCH_CHECK_VALUE(map.dim() == 3 && map.size(0) == x.size(0) && map.size(2) == x.size(2), name,
                      " must have shape (", x.size(0), ", C, ", x.size(2), "), got ", map.sizes());
    type = c10::promoteTypes(type, map.scalar_type());
  }
  TORCH_CHECK_TYPE(neighbors.dtype() == at::kInt || neighbors.dtype() == at::kLong,
                   "neighbors must be int32 or int64, got ", neighbors.toString());
  TORCH_CHECK_VALUE(neighbors.dim() == 3 && neighbors.size(0) == x.size(0),
                    "neighbors must have shape (", x.size(0), ", M, K), got ", neighbors.sizes());
  TORCH_CHECK_VALUE(neighbors.device() == x.device(), "neighbors must be on ", x.device(), ", got ",
                    neighbors.device());
  return fill(x.to(type), y.to(type), z.to(type), neighbors);
}

Tensor quadratic_loss(const Tensor& input, const Target& target, double scale,
                      const std::string& reduction) {
  const auto [a, b] = loss_operands(input, target, reduction);
  return loss(a, b, scale, reduction);
}

Tensor quadratic_loss_gradient(const Tensor& input, const Target& target, double scale,
                               const std::string& reduction) {
  at::NoGradGuard no_grad;
  const auto [a, b] = loss_operands(input, target, reduction);
  const auto wide = c10::promoteTypes(a.scalar_type(), at::kFloat);
  const Tensor one = a.new_ones({}, a.options().dtype(wide));
  return loss_backward(one, a, b, scale, reduction == "mean" ? "mean" : "sum")
      .to(input.scalar_type());
}

}  // namespace layerzoo
