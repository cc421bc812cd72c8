// One forward or backward pass through a layer.
//
// A forward pass pushes what its gradient needs onto a tape, which Python keeps, and the backward
// pass pops it in reverse. Casts and other rearrangements of weights queue up for a single launch.
#pragma once

#include "eager_layers/cublas.h"
#include "eager_layers/kernels.h"
#include "eager_layers/tape.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

using namespace batch_norm;
using Optional = std::optional<Array>;
using Arrays = std::vector<Array>;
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
  Optional cast_weight;
  bool has_norm_gradients = false;  // from the backward pass of the next unit

  int64_t channels() const { return weight.rows; }
};

// What leaves a pass needs a tensor of its own.
enum class Use { kInside, kResult };

inline Indices indices_of(const Optional& array) {
  if (!array) return {};
  require(array->type == ScalarType::Int || array->type == ScalarType::Long,
          "int32 or int64 indices");
  return {array->data(), array->type == ScalarType::Long};
}

// The lists in which Python describes a layer; layerzoo/nn/_eager.py writes them.
struct Description {
  const Tensors &inputs, &parameters, &buffers;
  const std::vector<double>& settings;
};

class Pass {
  Call call_;
  // A tape holds whole slabs, so its own are small: they take weights and moments.
  Arena passing_, kept_;

 public:
  ArenaRuntime runtime{call_, passing_};
  const ScalarType type, wide;
  const DType dtype;
  const bool keeps_tape;
  std::vector<Unit> units;
  Arrays inputs, parameters, tape;
  bool needs_weights = true;

  Pass(const Description& layer, ScalarType type, bool keeps_tape)
      : call_(layer.inputs.at(0)),
        passing_(arena_of(64 * (bytes_in(layer.inputs) + bytes_in(layer.parameters)))),
        kept_(arena_of(2 * bytes_in(layer.parameters))),
        type(type),
        wide(type == ScalarType::Double ? type : ScalarType::Float),
        dtype(float_type(type)),
        keeps_tape(keeps_tape),
        gradients_(layer.parameters.size()) {
    for (const Tensor& input : layer.inputs) inputs.push_back(dense(input));
    for (const Tensor& parameter : layer.parameters) parameters.push_back(dense(parameter));
    read_units(layer);
  }

  // Contiguous, on this device, and starting on 16 bytes, which the kernels load at a time.
  Array dense(const Tensor& tensor) {
    const Tensor rows = tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
    const bool is_aligned = reinterpret_cast<uintptr_t>(call_.input(rows)) % 16 == 0;
    return Array::of(is_aligned ? rows : torch::stable::clone(rows));
  }
  const void* coordinates(const Array& points, const Sizes& sizes) const {
    require(points.type == wide && points.sizes == sizes, "tensors of matching shapes and dtypes");
    return points.data();
  }
  SortedSlots sorted_slots(const Array& table, bool is_deterministic) {
    return is_deterministic ? call_.sorted_slots(borrow(table), true) : SortedSlots{};
  }

  Array empty(const Sizes& sizes, ScalarType of, Use use = Use::kInside) {
    if (use == Use::kResult) return Array::of(call_.empty(sizes, of));
    return (keeps_tape ? kept_ : passing_).empty(sizes, of);
  }
  Array empty(const Sizes& sizes, Use use = Use::kInside) { return empty(sizes, type, use); }
  Array empty_wide(const Sizes& sizes) { return empty(sizes, wide); }
  // Of the same rows as `array`.
  Array empty_like(const Array& array, int64_t channels, Use use = Use::kInside) {
    Sizes sizes = array.sizes;
    sizes.back() = channels;
    return empty(sizes, use);
  }

  Array push(const Array& array) { return tape.emplace_back(array); }
  Array pop() {
    require(!tape.empty(), "the tape of this layer's forward pass");
    popped_.push_back(tape.back());
    tape.pop_back();
    return popped_.back();
  }

  // Queues `to = from`, and returns the copy for further settings.
  Copy& copy(const Matrix& to, const Matrix& from) {
    Copy& queued = clear(to);
    queued.from = copied_.emplace_back(from).data(), queued.from_type = from.dtype();
    queued.from_stride = from.stride, queued.from_column_stride = from.column_stride;
    return queued;
  }
  // Queues `to = from + scale * other`.
  void add(const Matrix& to, const Matrix& from, double scale, const Matrix& other) {
    Copy& queued = copy(to, from);
    queued.other = copied_.emplace_back(other).data();
    queued.other_stride = other.stride, queued.other_scale = scale;
  }
  Copy& clear(const Matrix& to) {
    if (copies_.size() == kCopiesAtOnce) make_copies();
    void* data = copied_.emplace_back(to).data();
    return copies_.emplace_back(
        Copy{to.rows, to.columns, data, to.stride, nullptr, 0, 0, to.dtype(), to.dtype()});
  }
  void make_copies() {
    Run::copy(copies_.data(), copies_.size(), runtime);
    copies_.clear(), copied_.clear();
  }

  // As the given type, once the copies are made.
  Array cast(const Array& array, ScalarType to, Use use = Use::kInside) {
    if (array.type == to) return array;
    const Array converted = empty(array.sizes, to, use);
    copy(converted, array);
    return converted;
  }
  Array cast(const Array& array) { return cast(array, type); }
  Array cast(const Matrix& part) {
    const Array converted = empty({part.rows, part.columns});
    copy(converted, part);
    return converted;
  }

  Array gradient(size_t place) { return gradient(place, parameters[place].type); }
  Array gradient(size_t place, ScalarType as) {
    if (!gradients_[place]) gradients_[place] = empty(parameters[place].sizes, as, Use::kResult);
    return *gradients_[place];
  }

  void multiply(const Matrix& left, const Matrix& right, const Matrix& product) {
    if (Cublas::is_available()) return cublas_.multiply(left, right, product, false);
    call_torch("aten::mm", "out", borrow(left), borrow(right), borrow(product));
  }

  // y = x * weightᵀ + bias
  void project(const Matrix& x, const Matrix& weight, const Array& bias, const Matrix& y) {
    if (Cublas::is_available()) {
      copy(y, Matrix(bias).repeated(y.rows));
      make_copies();
      return cublas_.multiply(x, weight.transposed(), y, true);
    }
    const Array like_y = cast(bias);
    make_copies();
    call_torch("aten::linear", "out", borrow(x), borrow(weight), std::optional(borrow(like_y)),
               borrow(y));
  }

  // Writes the gradient of the weight in `y = x * weightᵀ`, perhaps by a queued copy.
  void weight_gradient(const Matrix& to, const Matrix& grad_y, const Matrix& x) {
    if (!needs_weights) return;
    const bool takes_type =
        to.dtype() == x.dtype() || (Cublas::is_available() && to.dtype() == widened(x.dtype()));
    const bool is_direct = takes_type && to.stride == x.columns;
    const Matrix product = is_direct ? to : Matrix(empty({grad_y.columns, x.columns}));
    multiply(grad_y.transposed(), x, product);
    if (!is_direct) copy(to, product.column_range(0, to.columns));
  }

  // The input's gradient, if there is one, and then the parameters', if they are needed.
  Tensors finish(const Optional& grad_input) {
    make_copies();
    Tensors all;
    if (grad_input) all.push_back(grad_input->tensor());
    for (size_t place = 0; needs_weights && place < gradients_.size(); ++place) {
      all.push_back(gradients_[place].value().tensor());
    }
    return all;
  }

 private:
  enum Setting { kHasBias, kHasNorm, kOfBatch, kEps, kMomentum, kSlope, kDropout, kSettings };

  Arena arena_of(int64_t bytes) const {
    const int64_t slab = std::min<int64_t>(bytes, 16 << 20);
    return {call_, slab, slab / 4};
  }

  static int64_t bytes_in(const Tensors& tensors) {
    int64_t bytes = 0;
    for (const Tensor& tensor : tensors) bytes += tensor.numel() * tensor.element_size();
    return bytes;
  }

  void read_units(const Description& layer) {
    size_t next = 0, buffer = 0;
    for (size_t at = 0; at + kSettings <= layer.settings.size(); at += kSettings) {
      const double* own = layer.settings.data() + at;
      const Array& weight = parameters.at(next);
      require(weight.sizes.size() == 2 && weight.count() > 0, "a weight of two dimensions");
      Unit unit = {.place = next++,
                   .weight = weight,
                   .has_norm = own[kHasNorm] != 0,
                   .of_batch = own[kOfBatch] != 0,
                   .norm = {.eps = own[kEps], .slope = own[kSlope]},
                   .dropout = own[kDropout]};
      if (own[kHasBias] != 0) {
        unit.bias = parameters.at(next++);
        require(unit.bias->count() == unit.channels(), "a bias as wide as its weight");
      }
      if (unit.has_norm) {
        unit.norm.weight = per_channel(parameters.at(next++).owner, unit);
        unit.norm.bias = per_channel(parameters.at(next++).owner, unit);
        unit.norm.mean = unit.running.mean = per_channel(layer.buffers.at(buffer++), unit);
        unit.norm.variance = unit.running.variance = per_channel(layer.buffers.at(buffer++), unit);
        unit.running.batches = const_cast<int64_t*>(
            call_.input<int64_t>(layer.buffers.at(buffer++), ScalarType::Long, {}));
        unit.running.momentum = own[kMomentum];
      }
      units.push_back(std::move(unit));
    }
  }

  void* per_channel(const Tensor& tensor, const Unit& unit) {
    require(
        tensor.numel() == unit.channels() && tensor.scalar_type() == wide && tensor.is_contiguous(),
        "a norm as wide as the linear map before it, with all its tensors of one dtype");
    return const_cast<void*>(call_.input(tensor));
  }

  Arrays popped_;  // which units point into
  std::vector<Optional> gradients_;
  std::vector<Copy> copies_;
  std::vector<Matrix> copied_;
  Cublas cublas_;
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
