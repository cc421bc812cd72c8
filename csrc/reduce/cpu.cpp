// Threads share out the neighbourhoods; the loops over channels are the vector code.
#include <algorithm>
#include <vector>

#include "reduce/reduce.h"

namespace layerzoo {
namespace {

// Calls body(k, features) for each slot of the row that isn't empty, and returns their number.
template <typename T, typename Body>
int64_t for_neighbors(const Neighborhoods& table, int64_t row, const Body& body) {
  const int64_t first_point = row / table.queries * table.points;
  int64_t count = 0;
  for (int64_t k = 0; k < table.neighbors; ++k) {
    const int64_t point = checked_index(table.index[row * table.neighbors + k], table.points);
    if (point < 0) continue;
    body(k, static_cast<const T*>(table.features) + (first_point + point) * table.channels);
    ++count;
  }
  return count;
}

// Calls body<T>(row, totals) with a thread's own C zeros of the wide type.
template <typename Body>
void for_rows(const Neighborhoods& table, CpuRuntime& runtime, const Body& body) {
  dispatch(table.dtype, [&]<typename T>() {
    const int64_t grain = grain_for(table.neighbors * table.channels);
    runtime.parallel_for(table.clouds * table.queries, grain, [&](int64_t begin, int64_t end) {
      std::vector<Wide<T>> totals;
      for (int64_t row = begin; row < end; ++row) {
        totals.assign(table.channels, 0);
        body.template operator()<T>(row, totals.data());
      }
    });
  });
}

}  // namespace

void reduce_neighbors(const Neighborhoods& table, const Sum& sum, CpuRuntime& runtime) {
  const int64_t channels = table.channels;
  for_rows(table, runtime, [&]<typename T>(int64_t row, Wide<T>* totals) {
    const auto* weights = static_cast<const Wide<T>*>(sum.weights);
    const int64_t count = for_neighbors<T>(table, row, [=](int64_t k, const T* features) {
      const Wide<T> weight = weights ? weights[row * table.neighbors + k] : 1;
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) totals[c] += weight * features[c];
    });
    const Wide<T> divisor = sum.is_mean ? std::max<int64_t>(count, 1) : 1;
    T* reduced = static_cast<T*>(sum.reduced) + row * channels;
    for (int64_t c = 0; c < channels; ++c) reduced[c] = totals[c] / divisor;
  });
}

void reduce_neighbors(const Neighborhoods& table, const Extreme& extreme, CpuRuntime& runtime) {
  const int64_t channels = table.channels;
  for_rows(table, runtime, [&]<typename T>(int64_t row, Wide<T>* best) {
    const Wide<T> sign = extreme.is_min ? -1 : 1;
    int32_t* winners = extreme.winners + row * channels;
    std::fill_n(winners, channels, -1);
    const int64_t count = for_neighbors<T>(table, row, [=](int32_t k, const T* features) {
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        const Wide<T> value = sign * features[c];
        const bool wins = (winners[c] < 0) | beats(value, best[c]);
        best[c] = wins ? value : best[c];
        winners[c] = wins ? k : winners[c];
      }
    });
    T* reduced = static_cast<T*>(extreme.reduced) + row * channels;
    for (int64_t c = 0; c < channels; ++c) reduced[c] = count ? sign * best[c] : 0;
  });
}

void dot_neighbors(const Neighborhoods& table, const Dot& dot, CpuRuntime& runtime) {
  const int64_t channels = table.channels;
  for_rows(table, runtime, [&]<typename T>(int64_t row, Wide<T>* values) {
    std::copy_n(static_cast<const T*>(dot.rows) + row * channels, channels, values);
    Wide<T>* dots = static_cast<Wide<T>*>(dot.dots) + row * table.neighbors;
    std::fill_n(dots, table.neighbors, 0);
    for_neighbors<T>(table, row, [=](int64_t k, const T* features) {
      Wide<T> total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t c = 0; c < channels; ++c) total += values[c] * features[c];
      dots[k] = total;
    });
  });
}

}  // namespace layerzoo
