#include <bit>

#include "primitives/sort.cuh"
#include "spatial/curve.cuh"
#include "spatial/tree.cuh"

namespace layerzoo::spatial {
namespace {

constexpr int kMaxAxisBits = 21;  // what a float32 place resolves

template <typename T>
__device__ const T* cloud_at(const Search& search, int64_t start) {
  return static_cast<const T*>(search.points) + start * search.dimensions;
}

// A warp per cloud.
template <typename T, int D>
__global__ void fit_rulers(Search search, Ruler<T, D>* rulers) {
  const int cloud = blockIdx.x, length = search.batch.length(cloud);
  rulers[cloud].fit(cloud_at<T>(search, search.batch.start(cloud)), length, search.dimensions);
}

// A thread per row. The key holds the cloud above the code, so one sort serves the batch. Padding
// gets the last code, and so stays behind its cloud's points.
template <typename T, int D>
__global__ void make_keys(Search search, const Ruler<T, D>* rulers, int axis_bits, uint64_t* keys,
                          int* rows) {
  const Batch& batch = search.batch;
  if (global_thread() >= batch.rows) return;
  const int row = global_thread(), cloud = cloud_of_row(batch, row);
  const int length = batch.length(cloud), start = batch.start(cloud);
  const int code_bits = axis_bits * search.dimensions;
  uint64_t code = row < start ? 0 : (uint64_t{1} << code_bits) - 1;
  if (row >= start && row - start < length) {
    const auto point =
        Point<T, D>::read(cloud_at<T>(search, start), row - start, search.dimensions);
    const uint32_t cells = 1u << axis_bits;
    uint32_t cell[D];
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      const float place = rulers[cloud].place_of(point.x[axis], axis);
      cell[axis] = min(static_cast<uint32_t>(place * cells), cells - 1);
    }
    if (point.is_finite()) code = hilbert_code(cell, search.dimensions, axis_bits);
  }
  keys[row] = static_cast<uint64_t>(cloud) << code_bits | code;
  rows[row] = row;
}

// A warp per box, and a lane per child. Level 0 also copies the points into their leaves.
template <typename T, int D>
__global__ void make_boxes(Search search, const __grid_constant__ Tree<T, D> tree, int level) {
  using P = Point<T, D>;
  const Batch& batch = search.batch;
  const int64_t slot = global_thread() / kWarp;
  const auto first = [&](int cloud) { return first_box(batch.start(cloud), cloud, level); };
  const int cloud = find_cloud(batch, slot, first);
  const int length = batch.length(cloud), start = batch.start(cloud);
  const int64_t position = slot - first(cloud);
  if (position < 0 || position >= box_count(length, level)) return;

  const int64_t child = position * kWarp + lane_id();
  auto box = Box<T, D>::between(P::at(kInfinity<T>), P::at(-kInfinity<T>));
  if (level == 0) {
    P point = P::at(kInfinity<T>);
    if (child < length) {
      const int index = tree.order[start + child] - start;
      point = P::read(cloud_at<T>(search, start), index, search.dimensions);
    }
    tree.points[slot * kWarp + lane_id()] = point;
    if (point.is_finite()) box = Box<T, D>::between(point, point);
  } else if (child < box_count(length, level - 1)) {
    box = tree.levels[level - 1][first_box(start, cloud, level - 1) + child];
  }
  P low, high;
#pragma unroll
  for (int axis = 0; axis < D; ++axis) {
    low.x[axis] = warp_reduce(box.low[axis], [](T a, T b) { return fmin(a, b); });
    high.x[axis] = warp_reduce(box.high[axis], [](T a, T b) { return fmax(a, b); });
  }
  low.index = warp_min(static_cast<uint32_t>(box.lowest_index));
  if (lane_id() == 0) tree.levels[level][slot] = Box<T, D>::between(low, high);
}

template <typename T, int D>
const int* sort_along_curve(const Search& search, CudaRuntime& runtime) {
  const Batch& batch = search.batch;
  auto* rulers = runtime.scratch<Ruler<T, D>>(batch.clouds);
  launch(fit_rulers<T, D>, {batch.clouds, kWarp}, runtime, search, rulers);

  // Enough cells to tell the leaves of a line apart. More would only lengthen the sort.
  const int wanted_bits = std::bit_width(static_cast<uint64_t>(batch.capacity / 4)) + 1;
  const int cloud_bits = std::bit_width(static_cast<uint64_t>(batch.clouds - 1));
  const int axis_bits =
      std::min({wanted_bits, kMaxAxisBits, (63 - cloud_bits) / search.dimensions});
  auto* keys = runtime.scratch<uint64_t>(2 * batch.rows);
  auto* rows = runtime.scratch<int>(2 * batch.rows);
  launch(make_keys<T, D>, thread_per_item(batch.rows), runtime, search, rulers, axis_bits, keys,
         rows);
  return sort_rows(keys, rows, batch.rows, cloud_bits + axis_bits * search.dimensions, runtime);
}

}  // namespace

template <typename T, int D>
Tree<T, D> build_tree(const Search& search, CudaRuntime& runtime) {
  const Batch& batch = search.batch;
  Tree<T, D> tree{.order = sort_along_curve<T, D>(search, runtime)};
  for (int level = 0; level == 0 || box_count(batch.capacity, level - 1) > kWarp; ++level) {
    const int64_t slots = first_box(batch.rows, batch.clouds, level);
    if (level == 0) tree.points = runtime.scratch<Point<T, D>>(slots * kWarp);
    tree.levels[level] = runtime.scratch<Box<T, D>>(slots);
    launch(make_boxes<T, D>, thread_per_item(slots * kWarp), runtime, search, tree, level);
  }
  return tree;
}

template Tree<float, 3> build_tree(const Search&, CudaRuntime&);
template Tree<double, 3> build_tree(const Search&, CudaRuntime&);
template Tree<float, kMaxSearchDimensions> build_tree(const Search&, CudaRuntime&);
template Tree<double, kMaxSearchDimensions> build_tree(const Search&, CudaRuntime&);

}  // namespace layerzoo::spatial
