// One forward or backward pass through a layer.
//
// A forward pass pushes what its gradient needs onto a tape, which Python keeps, and the backward
// pass pops it in reverse. Casts and other rearrangements of weights queue up for a single launch.
#pragma once

#include "eager_layers/kernels.h"
#include "eager_layers/matrix.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

using namespace batch_norm;
using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Run = Kernels<DeviceRuntime>;

// A linear map, then perhaps BatchNorm with a leaky ReLU, then perhaps dropout.
struct Unit {
  size_t place;  // of its weight among the parameters; the bias and the norm's two follow
  Matrix weight;
  Optional bias;
  bool has_norm, of_batch;
  Norm norm;
  Running running;
  double dropout;
  Optional cast_weight, cast_bias;

  int64_t channels() const { return weight.rows; }
};

// The lists in which Python describes a layer's units; layerzoo/nn/_eager.py writes them.
struct Description {
  const Tensors &parameters, &buffers;
  const std::vector<double>& settings;
};

class Pass {
 public:
  Call call;
  const ScalarType type, wide;
  const DType dtype;
  std::vector<Unit> units;
  Tensors parameters, tape;
  bool needs_weights = true;

  Pass(const Tensor& first, ScalarType type, const Description& layer, Tensors tape = {})
      : call(first),
        type(type),
        wide(type == ScalarType::Double ? type : ScalarType::Float),
        dtype(type == ScalarType::Half       ? DType::kFloat16
              : type == ScalarType::BFloat16 ? DType::kBFloat16
              : type == ScalarType::Float    ? DType::kFloat32
                                             : DType::kFloat64),
        tape(std::move(tape)),
        gradients_(layer.parameters.size()) {
    for (const Tensor& parameter : layer.parameters) parameters.push_back(dense(parameter));
    read_units(layer);
  }

  // Contiguous, on this device, and starting on 16 bytes, which the kernels load at a time.
  Tensor dense(const Tensor& tensor) {
    const Tensor rows = tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
    return reinterpret_cast<uintptr_t>(call.input(rows)) % 16 ? torch::stable::clone(rows) : rows;
  }

  Tensor empty(const Sizes& sizes) { return call.empty(sizes, type); }
  Tensor empty_wide(const Sizes& sizes) { return call.empty(sizes, wide); }
  // Of the same rows as `tensor`.
  Tensor empty_like(const Tensor& tensor, int64_t channels) {
    Sizes sizes = sizes_of(tensor);
    sizes.back() = channels;
    return empty(sizes);
  }

  Tensor push(const Tensor& tensor) { return tape.emplace_back(tensor); }
  Tensor pop() {
    require(!tape.empty(), "the tape of this layer's forward pass");
    popped_.push_back(dense(tape.back()));
    tape.pop_back();
    return popped_.back();
  }

  // Queues `to = from`, and returns the copy for further settings.
  Copy& copy(const Matrix& to, const Matrix& from) {
    Copy& queued = clear(to);
    queued.from = kept_.emplace_back(from).data(), queued.from_type = from.dtype();
    queued.from_stride = from.stride, queued.from_column_stride = from.column_stride;
    return queued;
  }
  // Queues `to = from + scale * other`.
  void add(const Matrix& to, const Matrix& from, double scale, const Matrix& other) {
    Copy& queued = copy(to, from);
    queued.other = kept_.emplace_back(other).data();
    queued.other_stride = other.stride, queued.other_scale = scale;
  }
  Copy& clear(const Matrix& to) {
    if (copies_.size() == kCopiesAtOnce) make_copies();
    void* data = kept_.emplace_back(to).data();
    return copies_.emplace_back(
        Copy{to.rows, to.columns, data, to.stride, nullptr, 0, 0, to.dtype(), to.dtype()});
  }
  void make_copies() {
    Run::copy(copies_.data(), copies_.size(), call);
    copies_.clear(), kept_.clear();
  }

  // As the given type, once the copies are made.
  Tensor cast(const Tensor& tensor, ScalarType to) {
    if (tensor.scalar_type() == to) return tensor;
    const Tensor converted = call.empty(sizes_of(tensor), to);
    copy(converted, tensor);
    return converted;
  }
  Tensor cast(const Tensor& tensor) { return cast(tensor, type); }
  Tensor cast(const Matrix& part) {
    const Tensor converted = empty({part.rows, part.columns});
    copy(converted, part);
    return converted;
  }

  Tensor gradient(size_t place) { return gradient(place, parameters[place].scalar_type()); }
  Tensor gradient(size_t place, ScalarType as) {
    if (!gradients_[place]) gradients_[place] = call.empty(sizes_of(parameters[place]), as);
    return *gradients_[place];
  }

  // Writes the gradient of the weight in `y = x * weightᵀ`, perhaps by a queued copy.
  void weight_gradient(const Matrix& to, const Matrix& grad_y, const Matrix& x) {
    if (!needs_weights) return;
    const bool is_direct = to.dtype() == x.dtype() && to.stride == x.columns;
    const Matrix product = is_direct ? to : Matrix(empty({grad_y.columns, x.columns}));
    multiply(grad_y.transposed(), x, product);
    if (!is_direct) copy(to, product.column_range(0, to.columns));
  }

  // The input's gradient, if there is one, and then the parameters', if they are needed.
  Tensors finish(const Optional& grad_input) {
    make_copies();
    Tensors all;
    if (grad_input) all.push_back(*grad_input);
    for (size_t place = 0; needs_weights && place < gradients_.size(); ++place) {
      all.push_back(gradients_[place].value());
    }
    return all;
  }

 private:
  enum Setting { kHasBias, kHasNorm, kOfBatch, kEps, kMomentum, kSlope, kDropout, kSettings };

  void read_units(const Description& layer) {
    size_t next = 0, buffer = 0;
    for (size_t at = 0; at + kSettings <= layer.settings.size(); at += kSettings) {
      const double* own = layer.settings.data() + at;
      const Tensor& weight = parameters.at(next);
      require(weight.dim() == 2 && weight.numel() > 0, "a weight of two dimensions");
      Unit unit = {.place = next++,
                   .weight = weight,
                   .has_norm = own[kHasNorm] != 0,
                   .of_batch = own[kOfBatch] != 0,
                   .norm = {.eps = own[kEps], .slope = own[kSlope]},
                   .dropout = own[kDropout]};
      if (own[kHasBias] != 0) {
        unit.bias = parameters.at(next++);
        require(unit.bias->numel() == unit.channels(), "a bias as wide as its weight");
      }
      if (unit.has_norm) {
        unit.norm.weight = per_channel(parameters.at(next++), unit);
        unit.norm.bias = per_channel(parameters.at(next++), unit);
        unit.norm.mean = unit.running.mean = per_channel(layer.buffers.at(buffer++), unit);
        unit.norm.variance = unit.running.variance = per_channel(layer.buffers.at(buffer++), unit);
        unit.running.batches = const_cast<int64_t*>(
            call.input<int64_t>(layer.buffers.at(buffer++), ScalarType::Long, {}));
        unit.running.momentum = own[kMomentum];
      }
      units.push_back(std::move(unit));
    }
  }

  void* per_channel(const Tensor& tensor, const Unit& unit) {
    require(
        tensor.numel() == unit.channels() && tensor.scalar_type() == wide && tensor.is_contiguous(),
        "a norm as wide as the linear map before it, with all its tensors of one dtype");
    return const_cast<void*>(call.input(tensor));
  }

  Tensors popped_;  // which may be copies, while units point into them
  std::vector<Optional> gradients_;
  std::vector<Copy> copies_;
  std::vector<Matrix> kept_;
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
