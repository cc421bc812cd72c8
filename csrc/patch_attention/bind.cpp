#ifdef USE_CUDA

#include <cmath>
#include <numbers>

#include "common/aligned.h"
#include "common/torch.h"
#include "patch_attention/patch_attention.h"

namespace layerzoo {
namespace {

PatchAttention describe(Call& call, Tensor& qkv, const Tensor& order,
                        const std::optional<Tensor>& offsets, const std::optional<Tensor>& coords,
                        int64_t patch_size, double rotary_base) {
  require(qkv.dim() == 4 && qkv.size(1) == 3 && size_of(dtype_of(qkv)) == 2,
          "qkv of a half type and shape (P, 3, H, D)");
  const int64_t rows = qkv.size(0), channels = qkv.size(3);
  require(channels == 18 || (channels == 16 && !coords), "heads of 18, or of 16 without coords");
  require(rows < 1 << 29 && patch_size > 0, "fewer than 2^29 rows, and a patch_size above 0");
  require(sizes_of(order) == Sizes{rows}, "an order of shape (P,)");
  require(!offsets || (offsets->dim() == 1 && offsets->size(0) > (rows > 0)),
          "offsets of shape (B + 1,)");
  require(!coords || sizes_of(*coords) == Sizes{rows, 3}, "coords of shape (P, 3)");
  PatchAttention op{.dtype = dtype_of(qkv),
                    .rows = static_cast<int>(rows),
                    .heads = static_cast<int>(qkv.size(2)),
                    .channels = static_cast<int>(channels),
                    .clouds = offsets ? static_cast<int>(offsets->size(0) - 1) : 1,
                    .patch_size = static_cast<int>(std::clamp<int64_t>(rows, 1, patch_size)),
                    .qkv = aligned_input(call, qkv),
                    .order = call.indices(order),
                    .offsets = call.indices(offsets),
                    .coords = call.indices(coords)};
  for (int j = 0; j < 3; ++j) op.turns[j] = std::pow(rotary_base, -j / 3.) / (2 * std::numbers::pi);
  return op;
}

std::tuple<Tensor, Tensor> forward(Tensor qkv, Tensor order, std::optional<Tensor> offsets,
                                   std::optional<Tensor> coords, int64_t patch_size,
                                   double rotary_base) {
  Call call(qkv);
  const PatchAttention op = describe(call, qkv, order, offsets, coords, patch_size, rotary_base);
  Tensor attended = call.empty({op.rows, op.heads, op.channels}, qkv.scalar_type());
  Tensor log_sums = call.empty({op.heads, op.rows}, ScalarType::Float);
  patch_attention(op, {output(attended), output<float>(log_sums)}, call);
  return {attended, log_sums};
}

Tensor backward(Tensor grad, Tensor attended, Tensor log_sums, Tensor qkv, Tensor order,
                std::optional<Tensor> offsets, std::optional<Tensor> coords, int64_t patch_size,
                double rotary_base) {
  Call call(qkv);
  const PatchAttention op = describe(call, qkv, order, offsets, coords, patch_size, rotary_base);
  const Sizes sizes{op.rows, op.heads, op.channels};
  const PatchAttentionUpstream upstream{
      aligned_input(call, grad, qkv.scalar_type(), sizes),
      aligned_input(call, attended, qkv.scalar_type(), sizes),
      call.input<float>(log_sums, ScalarType::Float, {op.heads, op.rows})};
  Tensor grad_qkv = call.empty(sizes_of(qkv), qkv.scalar_type());
  patch_attention_backward(op, upstream, output(grad_qkv), call);
  return grad_qkv;
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("patch_attention", TORCH_BOX(&forward));
  library.impl("patch_attention_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo

#endif
