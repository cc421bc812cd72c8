// Brute force. A task measures a block of queries against its cloud, stored in panels by axis, with
// a tile of sums in vector registers. Sums run in axis order, so they equal the reference's.
#include <algorithm>
#include <bit>
#include <limits>
#include <tuple>
#include <vector>

#include "feature_knn/feature_knn.h"

namespace layerzoo {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectors = 4;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectors = 2;
#else
constexpr int kVectorBytes = 16, kVectors = 2;
#endif
constexpr int kTogether = 4;  // queries that share each load of a panel
constexpr int kBlock = 16;    // queries that share each pass over the cloud

template <typename Real>
constexpr int kPanel = kVectors * kVectorBytes / sizeof(Real);  // points

// queries (kTogether, D) and a panel (D, kPanel) -> distances (kTogether, kPanel), rows `stride`
// apart.
template <typename Real>
void measure(const Real* queries, const Real* panel, int64_t dimensions, Real* distances,
             int64_t stride) {
  typedef Real Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
  Vector sums[kTogether][kVectors] = {};
  for (int64_t axis = 0; axis < dimensions; ++axis) {
    const Vector* points = reinterpret_cast<const Vector*>(panel + axis * kPanel<Real>);
    for (int query = 0; query < kTogether; ++query) {
      for (int i = 0; i < kVectors; ++i) {
        const Vector difference = points[i] - queries[query * dimensions + axis];
        sums[query][i] += difference * difference;
      }
    }
  }
  for (int query = 0; query < kTogether; ++query) {
    for (int i = 0; i < kVectors; ++i) {
      reinterpret_cast<Vector*>(distances + query * stride)[i] = sums[query][i];
    }
  }
}

// Picks the k least of a row of distances, of those that are finite.
template <typename Real>
class Selector {
 public:
  void operator()(const Real* row, int64_t length, int64_t k, int64_t* index, Real* distance) {
    const Real bound = bound_on_kth(row, length, k);
    found_.clear();
    for (int64_t first = 0; first < length; first += 32) {
      const int count = std::min<int64_t>(32, length - first);
      uint32_t passed = 0;
      for (int i = 0; i < count; ++i) passed |= uint32_t{row[first + i] <= bound} << i;
      for (; passed != 0; passed &= passed - 1) {
        const int64_t point = first + std::countr_zero(passed);
        found_.emplace_back(row[point], point);
      }
    }
    const int64_t kept = std::min<int64_t>(k, found_.size());
    if (found_.size() > 2 * size_t(kept)) {
      std::ranges::nth_element(found_, found_.begin() + kept);
      found_.resize(kept);
    }
    std::ranges::sort(found_);
    for (int64_t slot = 0; slot < kept; ++slot)
      std::tie(distance[slot], index[slot]) = found_[slot];
  }

 private:
  // The k-th least of the minima of a few times k columns, which few more than k distances reach.
  Real bound_on_kth(const Real* row, int64_t length, int64_t k) {
    const int64_t columns = round_up(2 * k, 16);
    minima_.assign(columns, std::numeric_limits<Real>::max());
    for (int64_t first = 0; first < length; first += columns) {
      const int64_t count = std::min(columns, length - first);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        minima_[i] = row[first + i] < minima_[i] ? row[first + i] : minima_[i];
      }
    }
    std::ranges::nth_element(minima_, minima_.begin() + k - 1);
    return minima_[k - 1];
  }

  std::vector<Real> minima_;
  std::vector<std::pair<Real, int32_t>> found_;
};

// (panels, D, kPanel); the last panel of a cloud is filled up with zeros.
template <typename T>
const Wide<T>* make_panels(const FeatureKnn& search, CpuRuntime& runtime) {
  using Real = Wide<T>;
  const Batch& batch = search.point_batch;
  const int64_t panels = tile_count(batch, kPanel<Real>);
  const int64_t size = int64_t{kPanel<Real>} * search.dimensions;
  Real* memory = runtime.scratch<Real>(panels * size);
  runtime.parallel_for(panels, grain_for(size), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const auto [cloud, own_panel] = locate_tile(batch, panel, kPanel<Real>);
      const int64_t first = own_panel * kPanel<Real>;
      const int64_t count = std::min<int64_t>(kPanel<Real>, batch.length(cloud) - first);
      if (count < kPanel<Real>) std::fill_n(memory + panel * size, size, 0);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = batch.start(cloud) + first + i;
        const T* point = static_cast<const T*>(search.points) + row * search.dimensions;
        for (int64_t axis = 0; axis < search.dimensions; ++axis) {
          memory[panel * size + axis * kPanel<Real> + i] = point[axis];
        }
      }
    }
  });
  return memory;
}

template <typename T>
void search_all(const FeatureKnn& search, CpuRuntime& runtime) {
  using Real = Wide<T>;
  const Batch& batch = search.query_batch;
  const int64_t dimensions = search.dimensions, k = search.k;
  const Real* panels = make_panels<T>(search, runtime);

  const int64_t grain = grain_for(typical_length(search.point_batch) * dimensions);
  runtime.parallel_for(tile_count(batch, kBlock), grain, [&](int64_t begin, int64_t end) {
    std::vector<Real> queries(kBlock * dimensions);
    std::vector<Real> distances;
    Selector<Real> select;
    for (int64_t block = begin; block < end; ++block) {
      const auto [cloud, own_block] = locate_tile(batch, block, kBlock);
      const int64_t first = own_block * kBlock, room = room_of(batch, cloud);
      if (first >= room) continue;
      const int64_t length = search.point_batch.length(cloud), row = batch.start(cloud) + first;
      const int64_t count = std::min<int64_t>(kBlock, batch.length(cloud) - first);
      int64_t* index = search.index + row * k;
      Real* distance = static_cast<Real*>(search.distance) + row * k;
      const int64_t slots = std::min<int64_t>(kBlock, room - first) * k;
      std::fill_n(index, slots, -1);
      std::fill_n(distance, slots, std::numeric_limits<Real>::infinity());

      if (count <= 0) continue;
      const int64_t stride = round_up(length, kPanel<Real>);
      const int64_t first_point =
          first_tile(search.point_batch, cloud, kPanel<Real>) * kPanel<Real>;
      distances.resize(std::max<size_t>(distances.size(), round_up(count, kTogether) * stride));
      std::copy_n(static_cast<const T*>(search.query) + row * dimensions, count * dimensions,
                  queries.begin());
      for (int64_t point = 0; point < length; point += kPanel<Real>) {
        for (int64_t i = 0; i < count; i += kTogether) {
          measure(queries.data() + i * dimensions, panels + (first_point + point) * dimensions,
                  dimensions, &distances[i * stride + point], stride);
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        Real* own = distances.data() + i * stride;
        if (search.exclude_self && first + i < length) {
          own[first + i] = std::numeric_limits<Real>::infinity();
        }
        select(own, length, k, index + i * k, distance + i * k);
      }
      const int64_t first_index = search.first_index(cloud);
      for (int64_t slot = 0; slot < slots; ++slot) index[slot] += index[slot] < 0 ? 0 : first_index;
    }
  });
}

}  // namespace

void feature_knn(const FeatureKnn& search, CpuRuntime& runtime) {
  dispatch(search.dtype, [&]<typename T>() { search_all<T>(search, runtime); });
}

}  // namespace layerzoo
