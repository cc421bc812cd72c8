// Pooling steps that make y on the tensor cores and use it straight from their accumulators.
//
// A warp keeps the weights of 32 channels in registers, and multiplies them with the rows of one
// group after another, which its block streams through shared memory. The product is transposed,
// so a thread holds 4 neighbouring channels of a quarter of the rows: it pools them on its own,
// and meets three other threads once a group.
#include <cuda_pipeline_primitives.h>

#include <numeric>

#include "common/generation.cuh"
#include "fused_layers/fused_layers.h"
#include "fused_layers/norm_in_place.cuh"
#include "fused_layers/tensor_cores.cuh"
#include "norm_steps/sweep.cuh"

namespace layerzoo::batch_norm {
namespace {

constexpr int kWarps = 8, kWarpChannels = 32, kV = 4;
constexpr int kRowsAtOnce = 16;  // two matrix tiles of 8
constexpr int kStages = 4, kStageBytes = 16 * 1024;

// On a multiprocessor: wider weights need the registers of two blocks.
LZ_INLINE constexpr int resident_blocks(int in_channels) { return in_channels <= 64 ? 2 : 1; }

using Row = Lanes<float, kV>;

// A block is `teams` of `team_warps` warps. A team takes a group, and its warps split the channels.
struct Plan {
  int team_warps, teams, stage_groups, columns, stripes;
};

// Thread `quarter` of four holds values 8 * quarter and the next seven of each 32, of weights and
// rows alike. That isn't the order the instruction names, but a dot product doesn't mind.
template <typename T, int kIn>
struct Weights {
  uint4 parts[kV][kIn / 32];

  __device__ Weights(const void* projection, int64_t channel, int quarter) {
    const uint4* rows = static_cast<const uint4*>(projection) + channel * (kIn / 8) + quarter;
    LZ_EACH(i, kV) {
      LZ_EACH(part, kIn / 32) parts[i][part] = __ldg(rows + i * (kIn / 8) + 4 * part);
    }
  }

  // read(tile, part) gives this thread's share of row lane / 4 of a tile. Of each tile, the results
  // are rows 2 * quarter and the next.
  template <int kTiles, typename Read>
  __device__ __forceinline__ void times(const Read& read, Row (&results)[kTiles][2]) const {
    float c[kTiles][kV / 2][4] = {};
    LZ_EACH(part, kIn / 32) {
      LZ_EACH(tile, kTiles) {
        const uint4 b = read(tile, part);
        LZ_EACH(pair, kV / 2) {
          const uint4 low = parts[2 * pair][part], high = parts[2 * pair + 1][part];
          multiply_add<T>(c[tile][pair], low.x, high.x, low.y, high.y, b.x, b.y);
          multiply_add<T>(c[tile][pair], low.z, high.z, low.w, high.w, b.z, b.w);
        }
      }
    }
    LZ_EACH(tile, kTiles) {
      LZ_EACH(i, kV) {
        results[tile][0][i] = c[tile][i / 2][2 * (i % 2)];
        results[tile][1][i] = c[tile][i / 2][2 * (i % 2) + 1];
      }
    }
  }
};

struct MomentsArguments {
  const void* weight;
  Moments moments;
  void* best;
  int16_t* slot;
  float* partial;
};

template <typename T>
struct MomentsPass {
  using Arguments = MomentsArguments;
  using Group = GroupScan<float, kV>;
  static constexpr bool kTakesNorm = true;
  const Arguments& to;
  const int64_t channels, channel;
  const Pooling<float, kV> pooling;
  Sums<float, kV, 2> sums;

  __device__ MomentsPass(const Arguments& to, const Groups& y, int64_t channel, const Row& first)
      : to(to), channels(y.channels), channel(channel), pooling(first, to.weight, channel) {}

  __device__ Nothing fetch(int64_t) const { return {}; }
  __device__ Group begin(Nothing) const { return {}; }
  __device__ void add(Group& scan, const Row& y, int slot, int64_t) const {
    scan.add(y, slot, pooling.pivot, pooling.direction);
  }

  __device__ void end(Group& scan, int64_t group) {
    scan.close(sums);
    LZ_EACH(i, kV) {
      LZ_EACH(round, 2) {
        const float best = __shfl_xor_sync(kAllLanes, scan.best[i], 1 << round);
        const int slot = __shfl_xor_sync(kAllLanes, scan.slot[i], 1 << round);
        const float margin = (best - scan.best[i]) * pooling.direction[i];
        const bool is_earlier_tie = !(margin < 0) & (slot < scan.slot[i]) & !isnan(scan.best[i]);
        if ((margin > 0) | is_earlier_tie | isnan(best)) scan.best[i] = best, scan.slot[i] = slot;
      }
    }
    if (threadIdx.x % 4 != 0) return;
    store<T, kV>(to.best, group * channels + channel, scan.best);
    store<int16_t, kV>(to.slot, group * channels + channel, scan.slot);
  }

  __device__ void finish(int64_t team) {
    LZ_EACH(row, 2) { LZ_EACH(i, kV) sums[row][i] = warp_sum(sums[row][i], 4); }
    if (threadIdx.x % 4 != 0) return;
    LZ_EACH(row, 2) store<float, kV>(to.partial, (2 * team + row) * channels + channel, sums[row]);
    if (team == 0) leave_pivot(to.moments, channel, pooling.pivot);
  }
};

// Stores every row in `best`. The moments are those of the rounded values.
template <typename T>
struct RowsPass : MomentsPass<T> {
  using MomentsPass<T>::MomentsPass;
  static constexpr bool kTakesNorm = false;

  __device__ Nothing begin(Nothing) const { return {}; }
  __device__ void add(Nothing, const Row& y, int, int64_t row) {
    Stored<T, kV> rounded;
    rounded.assign(y);
    LZ_EACH(i, kV) {
      const float centred = rounded[i] - this->pooling.pivot[i];
      this->sums[0][i] += centred;
      this->sums[1][i] += centred * centred;
    }
    store<T, kV>(this->to.best, row * this->channels + this->channel, y);
  }
  __device__ void end(Nothing, int64_t) const {}
};

struct BackwardArguments {
  Norm norm;
  PooledGradient grad;
  const void* best;
  NormSums sums;
  void* grad_y;
};

template <typename T>
struct BackwardPass {
  using Arguments = BackwardArguments;
  static constexpr bool kTakesNorm = false;
  struct Fetched {
    Stored<T, kV> grad, best;
    Stored<int16_t, kV> slot;
  };
  struct Group {
    Row at_best;  // takes the place of Gradient::constant in the slot that won
    Lanes<int, kV> slot;
  };
  const Arguments& from;
  const int64_t channels, channel;
  const Gradient<float, kV> gradient;

  __device__ BackwardPass(const Arguments& from, const Groups& y, int64_t channel, const Row&)
      : from(from),
        channels(y.channels),
        channel(channel),
        gradient(from.norm, from.sums, channel) {}

  __device__ Fetched fetch(int64_t group) const {
    const int64_t offset = group * channels + channel;
    return {load<T, kV>(from.grad.of_max, offset), load<T, kV>(from.best, offset),
            load<int16_t, kV>(from.grad.slot, offset)};
  }

  __device__ Group begin(const Fetched& pooled) const {
    Group group;
    LZ_EACH(i, kV) {
      const float gated = pooled.grad[i] * gradient.gate(i, pooled.best[i]);
      group.at_best[i] = gradient.scale[i] * gated + gradient.constant[i];
      group.slot[i] = pooled.slot[i];
    }
    return group;
  }

  __device__ void add(const Group& group, const Row& y, int slot, int64_t row) const {
    Row result;
    LZ_EACH(i, kV) {
      const float high = group.at_best[i], low = gradient.constant[i];
      result[i] = gradient.per_y[i] * y[i] + (slot == group.slot[i] ? high : low);
    }
    store<T, kV>(from.grad_y, row * channels + channel, result);
  }

  __device__ void end(const Group&, int64_t) const {}
  __device__ void finish(int64_t) const {}
};

// Odd rows swap their halves of each 128 bytes, so that two rows read together share no bank.
template <int kIn>
__device__ __forceinline__ int staged_at(int vector) {
  return kIn == 32 ? vector : vector ^ (vector / (kIn / 8) % 2 * 4);
}

template <typename T, int kIn, typename Pass>
__global__ void __launch_bounds__(kWarps* kWarp, resident_blocks(kIn))
    project_groups(ProjectedGroups input, Plan plan,
                   const __grid_constant__ typename Pass::Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  constexpr int kRowVectors = kIn / 8;
  const Groups& y = input.y;
  const int warp = threadIdx.x / kWarp, line = threadIdx.x % kWarp / 4, quarter = threadIdx.x % 4;
  const int team = warp / plan.team_warps, stripe = blockIdx.x / plan.columns, size = y.size;
  const int64_t channel =
      (blockIdx.x % plan.columns * plan.team_warps + warp % plan.team_warps) * kWarpChannels +
      line * kV;
  const uint4* x = static_cast<const uint4*>(y.x);
  uint4* stages = dynamic_shared<uint4>();
  const int group_vectors = size * kRowVectors, stage_vectors = plan.stage_groups * group_vectors;
  const int64_t stride = int64_t{plan.stripes} * plan.stage_groups;
  const int64_t start = int64_t{stripe} * plan.stage_groups;

  const auto vectors_from = [&](int64_t first_group) -> int {
    const int64_t left = (y.groups - first_group) * group_vectors;
    return left < 0 ? 0 : left < stage_vectors ? left : stage_vectors;
  };
  const auto request = [&](int64_t first_group, int stage) {
    const int vectors = vectors_from(first_group);
    for (int vector = threadIdx.x; vector < vectors; vector += kWarps * kWarp) {
      __pipeline_memcpy_async(stages + stage * stage_vectors + staged_at<kIn>(vector),
                              x + first_group * group_vectors + vector, sizeof(uint4));
    }
    __pipeline_commit();
  };
  for (int stage = 0; stage < kStages - 1; ++stage) request(start + stage * stride, stage);

  const Weights<T, kIn> weights(input.projection, channel, quarter);
  auto& before = *reinterpret_cast<SharedNorm<kIn>*>(stages + kStages * stage_vectors);
  const bool has_norm = Pass::kTakesNorm && input.before.mean;
  if (has_norm) before.read(input.before);
  Row first_row[1][2];
  weights.times(
      [&](int, int part) {
        const int vector = 4 * part + quarter;
        const uint4 given = __ldg(x + vector);
        return has_norm ? activated<T>(given, before.from(input.before, 8 * vector)) : given;
      },
      first_row);
  Pass pass(arguments, y, channel, first_row[0][0]);
  const auto fetch = [&](int64_t group) { return pass.fetch(group < y.groups ? group : 0); };
  auto upcoming = fetch(start + team);

  int stage = 0;
  for (int64_t first = start; first < y.groups; first += stride, stage = (stage + 1) % kStages) {
    __pipeline_wait_prior(kStages - 2);
    if (has_norm) {  // on the vectors that this thread asked for, which share their channels
      const Affine<float, 8> norm = before.from(input.before, threadIdx.x % kRowVectors * 8);
      const int vectors = vectors_from(first);
      for (int vector = threadIdx.x; vector < vectors; vector += kWarps * kWarp) {
        uint4& place = stages[stage * stage_vectors + staged_at<kIn>(vector)];
        place = activated<T>(place, norm);
      }
    }
    __syncthreads();  // this stage has arrived, and all are done with the one before
    request(first + (kStages - 1) * stride, (stage + kStages - 1) % kStages);

    for (int at = team; at < plan.stage_groups && first + at < y.groups; at += plan.teams) {
      const int64_t group = first + at;
      auto state = pass.begin(upcoming);
      const bool is_last = at + plan.teams >= plan.stage_groups;
      upcoming = fetch(is_last ? first + stride + team : group + plan.teams);

      for (int slot = 0; slot < size; slot += kRowsAtOnce) {
        const uint4* rows = stages + stage * stage_vectors + (at * size + slot) * kRowVectors;
        Row results[2][2];
        weights.times(
            [&](int tile, int part) {
              const int own = staged_at<kIn>(line * kRowVectors + quarter + part % 2 * 4);
              return rows[own + 8 * tile * kRowVectors + part / 2 * 8];
            },
            results);
        LZ_EACH(i, 4) {
          const int own_slot = slot + i / 2 * 8 + 2 * quarter + i % 2;
          pass.add(state, results[i / 2][i % 2], own_slot, group * size + own_slot);
        }
      }
      pass.end(state, group);
    }
  }
  pass.finish(int64_t{stripe} * plan.teams + team);
#endif
}

Plan plan_for(const ProjectedGroups& input) {
  const Groups& y = input.y;
  const int warps = y.channels / kWarpChannels, team_warps = std::gcd(warps, kWarps);
  const int teams = kWarps / team_warps, columns = warps / team_warps;
  const int rounds = std::max<int>(1, kStageBytes / (teams * y.size * input.in_channels * 2));
  const int blocks = multiprocessors() * resident_blocks(input.in_channels);
  const int stripes =
      std::min<int64_t>(ceil_div(y.groups, teams * rounds), ceil_div(blocks, columns));
  return {team_warps, teams, teams * rounds, columns, stripes};
}

size_t shared_bytes(const ProjectedGroups& input, const Plan& plan) {
  return (kStages * plan.stage_groups * input.y.size * 2 + 3 * sizeof(float)) * input.in_channels;
}

template <typename T, typename Pass>
void run(const ProjectedGroups& input, const Plan& plan, const typename Pass::Arguments& arguments,
         CudaRuntime& runtime) {
  const auto kernel = input.in_channels == 32    ? project_groups<T, 32, Pass>
                      : input.in_channels == 64  ? project_groups<T, 64, Pass>
                      : input.in_channels == 128 ? project_groups<T, 128, Pass>
                                                 : project_groups<T, 256, Pass>;
  launch(kernel, {plan.stripes * plan.columns, kWarps * kWarp, shared_bytes(input, plan)}, runtime,
         input, plan, arguments);
}

template <template <typename> typename Pass>
void measure(const ProjectedGroups& input, MomentsArguments to, CudaRuntime& runtime) {
  const Groups& y = input.y;
  const Plan plan = plan_for(input);
  const int teams = plan.stripes * plan.teams;
  to.partial = runtime.scratch<float>(teams * 2 * y.channels);
  const auto pass =
      y.dtype == DType::kFloat16 ? run<Half, Pass<Half>> : run<BFloat16, Pass<BFloat16>>;
  pass(input, plan, to, runtime);
  finish_sums<2>(to.partial, teams, y.channels, runtime,
                 MomentsTotal<float>{to.moments, y.channels, y.groups * y.size});
}

}  // namespace

bool has_projecting_kernel(const ProjectedGroups& input) {
  const Groups& y = input.y;
  const int64_t in = input.in_channels;
  if (size_of(y.dtype) != 2 || !(in == 32 || in == 64 || in == 128 || in == 256)) return false;
  if (y.groups == 0 || y.size % kRowsAtOnce != 0 || y.size > kPiece) return false;
  if (y.channels == 0 || y.channels % kWarpChannels != 0) return false;
  return running_generation() >= kAmpere &&
         shared_bytes(input, plan_for(input)) <= static_cast<size_t>(max_shared_bytes());
}

void projected_moments(const ProjectedGroups& input, const void* weight, const Moments& moments,
                       void* best, int16_t* slot, CudaRuntime& runtime) {
  measure<MomentsPass>(input, {weight, moments, best, slot}, runtime);
}

void projected_rows(const ProjectedGroups& input, const Moments& moments, void* y,
                    CudaRuntime& runtime) {
  measure<RowsPass>(input, {nullptr, moments, y}, runtime);
}

void projected_backward(const ProjectedGroups& input, const Norm& norm, const PooledGradient& grad,
                        const void* best, const NormSums& sums, void* grad_y,
                        CudaRuntime& runtime) {
  const auto pass = input.y.dtype == DType::kFloat16 ? run<Half, BackwardPass<Half>>
                                                     : run<BFloat16, BackwardPass<BFloat16>>;
  pass(input, plan_for(input), {norm, grad, best, sums, grad_y}, runtime);
}

}  // namespace layerzoo::batch_norm
