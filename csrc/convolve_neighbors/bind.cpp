#include "convolve_neighbors/arguments.h"

namespace layerzoo {
namespace {

Convolution convolution_of(Call& call, const Tensor& features, const Tensor& weight,
                           const Optional& bias, const Tensor& index, const Optional& order,
                           bool tf32) {
  const int* table = table_of(call, index);
  require(features.dim() == 2 && weight.dim() == 3 && weight.size(0) == index.size(1) &&
              weight.size(1) == features.size(1),
          "features of shape (P, C) and a weight of shape (K, C, N)");
  call.require_device(weight);
  require(features.size(0) < INT32_MAX && std::max(weight.size(1), weight.size(2)) <= 1 << 24,
          "fewer than 2^31 rows, and at most 2^24 channels");
  return {.dtype = dtype_of(features),
          .tf32 = tf32,
          .rows = index.size(0),
          .slots = index.size(1),
          .sources = features.size(0),
          .in_channels = weight.size(1),
          .out_channels = weight.size(2),
          .index = table,
          .order = call.input<int>(order, ScalarType::Int, {index.size(0)}),
          .features = call.input(features),
          .weight = {weight.const_data_ptr(), dtype_of(weight)},
          .weight_strides = {weight.stride(0), weight.stride(1), weight.stride(2)},
          .epilogue = {.bias = per_channel(call, bias, weight.size(2))}};
}

Tensor run(Call& call, Convolution& job, ScalarType type) {
  Tensor out = call.empty({job.rows, job.out_channels}, type);
  job.out = output(out);
  if (out.numel() > 0) convolve_neighbors(job, call);
  return out;
}

// Both ops that have a gradient carry all that is known of the table, for their backward passes.
Tensor convolve(Tensor features, Tensor weight, Optional bias, Tensor index, Optional order,
                Optional reverse, Optional links, Optional reverse_order, Optional /*pairs*/,
                bool mirrored, bool transposed, bool tf32) {
  Call call(features);
  const bool reads_reverse = transposed && !mirrored;
  require(!reads_reverse || reverse, "the reverse of the table");
  Convolution job = convolution_of(call, features, weight, bias, reads_reverse ? *reverse : index,
                                   reads_reverse ? reverse_order : order, tf32);
  job.mirrored = transposed && mirrored;
  if (reads_reverse) {
    job.links = call.input<int>(links, ScalarType::Int, {job.sources * job.slots + 1});
  }
  return run(call, job, features.scalar_type());
}

Tensor convolve_and_normalize(Tensor features, Tensor weight, Optional bias, Tensor index,
                              Optional links, Optional order, Tensor mean, Tensor variance,
                              Optional gain, Optional offset, double epsilon, Optional residual,
                              double negative_slope, bool tf32) {
  Call call(features);
  Convolution job = convolution_of(call, features, weight, bias, index, order, tf32);
  const int64_t channels = job.out_channels;
  job.links = call.input<int>(links, ScalarType::Int, {job.sources * job.slots + 1});
  job.epilogue = {.bias = job.epilogue.bias,
                  .mean = per_channel(call, mean, channels),
                  .variance = per_channel(call, variance, channels),
                  .gain = per_channel(call, gain, channels),
                  .offset = per_channel(call, offset, channels),
                  .epsilon = epsilon,
                  .residual = call.input(residual, features.scalar_type(), {job.rows, channels}),
                  .negative_slope = negative_slope};
  return run(call, job, features.scalar_type());
}

// The gradient of the features over a mirrored table, plus what reaches them by another way.
Tensor convolve_back_and_add(Tensor grads, Tensor weight, Tensor index, Optional order,
                             Tensor addend, bool tf32) {
  Call call(grads);
  Convolution job = convolution_of(call, grads, weight, {}, index, order, tf32);
  job.mirrored = true;
  job.epilogue.residual = call.input(addend, grads.scalar_type(), {job.rows, job.out_channels});
  return run(call, job, grads.scalar_type());
}

Tensor correlate(Tensor features, Tensor grads, Tensor index, Optional /*order*/,
                 Optional /*reverse*/, Optional /*links*/, Optional /*reverse_order*/,
                 Optional pairs, bool /*mirrored*/, bool transposed, bool tf32, bool is_wide) {
  Call call(features);
  const int* table = table_of(call, index);
  const int64_t rows = index.size(0), slots = index.size(1);
  require(features.dim() == 2 && grads.dim() == 2 && dtype_of(features) == dtype_of(grads) &&
              (transposed ? features : grads).size(0) == rows,
          "features and gradients of one dtype that fit the table");
  require(pairs || !features.is_cuda(), "the table's pairs");
  require(std::max(features.size(1), grads.size(1)) <= 1 << 24, "at most 2^24 channels");
  Tensor out = call.empty({slots, features.size(1), grads.size(1)},
                          is_wide ? wide_type(features) : features.scalar_type());
  if (out.numel() == 0) return out;
  weight_gradient({.dtype = dtype_of(features),
                   .tf32 = tf32,
                   .transposed = transposed,
                   .is_wide = is_wide,
                   .rows = rows,
                   .slots = slots,
                   .sources = (transposed ? grads : features).size(0),
                   .in_channels = features.size(1),
                   .out_channels = grads.size(1),
                   .index = table,
                   .pairs = call.input<int>(pairs, ScalarType::Int, {slots, rows + 1, 2}),
                   .features = call.input(features),
                   .grads = call.input(grads),
                   .out = output(out)},
                  call);
  return out;
}

}  // namespace

LZ_BIND_VARIANTS(convolve_neighbors, Convolution, DeviceRuntime)
LZ_BIND_VARIANTS(weight_gradient, WeightGradient, DeviceRuntime)

LZ_REGISTER(library) {
  library.impl("convolve_neighbors", TORCH_BOX(&convolve));
  library.impl("convolve_and_normalize", TORCH_BOX(&convolve_and_normalize));
  library.impl("convolve_back_and_add", TORCH_BOX(&convolve_back_and_add));
  library.impl("correlate_neighbors", TORCH_BOX(&correlate));
}

}  // namespace layerzoo
