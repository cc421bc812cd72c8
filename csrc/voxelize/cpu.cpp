// Clouds are sorted side by side, and the runs are then numbered chunk by chunk.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "primitives/cpu_sort.h"
#include "voxelize/voxelize.h"

namespace layerzoo {
namespace {

constexpr int64_t kChunk = 1 << 12, kFetchedAhead = 24;

// Counts the voxels that start in each chunk of places, and then writes them.
void number_voxels(const Voxelization& job, const Cell* cells, const int* sorted,
                   CpuRuntime& runtime) {
  using Counts = std::array<int64_t, kMostLevels>;
  std::vector<Counts> counts(job.rows / kChunk + 1);
  const auto sweep = [&](const auto& visit) {
    runtime.parallel_for(counts.size(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * kChunk; at < std::min(end * kChunk, job.rows + 1); ++at) {
        if (at + kFetchedAhead < job.rows) __builtin_prefetch(cells + sorted[at + kFetchedAhead]);
        const Place place(job, cells, sorted, at);
        Counts& voxels = counts[at / kChunk];
        for (int level = 0; level < job.levels; ++level) {
          voxels[level] += place.starts_voxel(level);
          visit(place, level, voxels);
        }
      }
    });
  };
  sweep([](const Place&, int, const Counts&) {});
  for (Counts before = {}; Counts& own : counts) {
    for (int level = 0; level < job.levels; ++level) {
      before[level] += std::exchange(own[level], before[level]);
    }
  }
  sweep([&](const Place& place, int level, const Counts& voxels) {
    place.write(job, level, voxels[level] - 1, level > 0 ? voxels[level - 1] - 1 : 0);
  });
}

}  // namespace

void voxelize(const Voxelization& job, CpuRuntime& runtime) {
  const Clouds& clouds = job.clouds;
  for (int64_t entry = 0; entry <= clouds.count; ++entry) clouds.check(entry, false);

  constexpr uint64_t kInNoVoxel = ~uint64_t{0}, kOutOfRange = kInNoVoxel - 1;
  Cell* cells = runtime.scratch<Cell>(job.rows);
  auto* keys = runtime.scratch<KeyedRow>(job.rows);
  runtime.parallel_for(job.rows, grain_for(50), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      bool is_out;
      cells[row] = job.dtype == DType::kFloat64 ? cell_of<double>(job, row, is_out)
                                                : cell_of<float>(job, row, is_out);
      const uint64_t spare = is_out ? kOutOfRange : kInNoVoxel;
      keys[row] = {cells[row].cloud < clouds.count ? z_order(cells[row]) : spare, row};
    }
  });
  runtime.parallel_for(clouds.count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t cloud = begin; cloud < end; ++cloud) {
      sort_rows(keys + clouds.start(cloud), clouds.start(cloud + 1) - clouds.start(cloud));
    }
  });

  int* sorted = runtime.scratch<int>(job.rows);
  int64_t& fault = job.summary[job.levels * (clouds.count + 1)] = 0;
  int64_t front = 0, back = job.rows;
  for (int64_t i = 0; i < job.rows; ++i) {
    const auto [key, row] = keys[i];
    sorted[key < kOutOfRange ? front++ : --back] = row;
    if (key == kOutOfRange) fault = std::max<int64_t>(fault, row + 1);
  }
  std::sort(sorted + back, sorted + job.rows);

  number_voxels(job, cells, sorted, runtime);
}

}  // namespace layerzoo
