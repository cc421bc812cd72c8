// BatchNorm and a leaky ReLU over channel-last values y, fused with what makes or pools them.
//
// Each kind of input has the steps of norm_steps/norm.h, and `moments` also pools what can be
// pooled before they are known. Norm and activation are monotone in each channel, so a max over
// them needs only the max of y, or its min under a negative weight. Ties, and a weight of 0, go to
// the first slot.
#pragma once

#include "norm_steps/norm.h"

namespace layerzoo::batch_norm {

// y = x, or if gathered: y[b, e] = x[b, index[b, e]] + offset_weight · offsets[b, e].
struct Rows {
  DType dtype;
  int64_t clouds, rows, channels;  // B, E, C
  const void* x;                   // (B, points, C)
  int64_t points;                  // may be 0 if gathered: then x adds nothing
  Indices index;                   // (B, E), or null: row e of x
  bool is_gathered = false;
  const void* offsets = nullptr;        // (B, E, 3), wide
  const void* offset_weight = nullptr;  // (C, 3), wide
  const int32_t* degree = nullptr;  // (B, E), or null: rows of degree 0 give 0, with no gradient
};

template <typename Runtime>
struct RowSteps {
  static void moments(const Rows& y, const Moments& moments, Runtime& runtime);
  static void apply(const Rows& y, const Norm& norm, void* result, Runtime& runtime);
  static void sums(const Rows& y, const Norm& norm, const void* grad, const NormSums& sums,
                   Runtime& runtime);
  // grad_y (B, E, C) may be null. grad_offset_weight is (3, C), wide.
  static void backward(const Rows& y, const Norm& norm, const void* grad, const NormSums& sums,
                       void* grad_y, void* grad_offset_weight, Runtime& runtime);
};

// Groups are pooled in pieces of this many rows, which gives a GPU enough threads for long ones.
constexpr int kPiece = 64;

// y = x, pooled over K. Pooled arrays are (R, pieces, C); a slot counts from its piece's start.
struct Groups {
  DType dtype;
  int64_t groups, size, channels;  // R, K, C
  const void* x;

  LZ_INLINE int64_t pieces() const { return ceil_div(size, kPiece); }
};

struct PooledGradient {
  const void* of_max;
  const int16_t* slot;
  const void* of_mean;  // wide, or null
};

// The max needs no step of its own: it is RowSteps::apply on `best`.
template <typename Runtime>
struct PoolSteps {
  static void moments(const Groups& y, const void* weight, const Moments& moments, void* best,
                      int16_t* slot, Runtime& runtime);
  // Each piece's share of its group's mean, wide.
  static void mean(const Groups& y, const Norm& norm, void* mean, Runtime& runtime);
  static void sums(const Groups& y, const Norm& norm, const PooledGradient& grad,
                   const NormSums& sums, Runtime& runtime);
  static void backward(const Groups& y, const Norm& norm, const PooledGradient& grad,
                       const NormSums& sums, void* grad_y, Runtime& runtime);
};

// y = x · projectionᵀ, pooled over K without being stored. A GPU has kernels for common shapes in
// half types; they act as PoolSteps does, with no mean.
struct ProjectedGroups {
  Groups y;                // whose x is (R, K, in_channels)
  const void* projection;  // (C, in_channels)
  int64_t in_channels;
  // For `projected_moments`: if it has a mean, it and its activation come before the projection.
  Norm before = {};
};

bool has_projecting_kernel(const ProjectedGroups& input);
void projected_moments(const ProjectedGroups& input, const void* weight, const Moments& moments,
                       void* best, int16_t* slot, CudaRuntime& runtime);
// Stores y instead of pooling it.
void projected_rows(const ProjectedGroups& input, const Moments& moments, void* y,
                    CudaRuntime& runtime);
void projected_backward(const ProjectedGroups& input, const Norm& norm, const PooledGradient& grad,
                        const void* best, const NormSums& sums, void* grad_y, CudaRuntime& runtime);

// y[b, i, k] = u[b, index[b, i, k]] + v[b, i], pooled over k. Empty slots count nowhere.
struct Edges {
  DType dtype;
  int64_t clouds, points, slots, channels;  // B, N, K, C
  const void* uv;                           // (B, N, 2C): u, then v
  Indices index;                            // (B, N, K)
};

// All that the gradient needs of a point's edges.
struct EdgeSummary {
  void* best;       // (B, N, C)
  int16_t* slot;    // (B, N, C)
  void* mean;       // (B, N, C)
  int32_t* degree;  // (B, N)
};

// `apply` and `sums` are those of RowSteps, on `best` and `degree`.
template <typename Runtime>
struct EdgeSteps {
  static void moments(const Edges& y, const void* weight, const Moments& moments,
                      const EdgeSummary& summary, Runtime& runtime);
  // `order` (B, N * K) is each cloud's stable argsort of `index`, or null. A GPU needs it for
  // results that repeat bit for bit.
  static void backward(const Edges& y, const EdgeSummary& summary, const Norm& norm,
                       const void* grad, const NormSums& sums, const int64_t* order, void* grad_uv,
                       Runtime& runtime);
};

struct Neighborhoods {
  DType dtype;
  int64_t clouds, points, slots, channels;  // B, N, K, C
  Indices index;                            // (B, N, K)
  const void* coordinates;                  // (B, N, 3), wide
};

// largest[b, i] = the max over the neighbours j of features[b, j] + weight · (the offset of j from
// i), or 0. `winners` has the slot of the first NaN or else the first maximum, or -1. All are (B,
// N, C).
template <typename Runtime>
struct OffsetMax {
  // `weight` is (C, 3), wide.
  static void forward(const Neighborhoods& in, const void* features, const void* weight,
                      void* largest, int32_t* winners, Runtime& runtime);
  // `result` is (3, C), wide.
  static void weight_gradient(const Neighborhoods& in, const void* grad, const int32_t* winners,
                              void* result, Runtime& runtime);
};

}  // namespace layerzoo::batch_norm
