// Sorts each cloud's cells along several space-filling curves.
//
// A curve of depth d fills the cube of side 2^d. Unless `given_depth` says otherwise, a cloud's
// depth is the bit length of its largest coordinate + 1. Equal codes stay in the order of their
// rows.
#pragma once

#include <algorithm>
#include <bit>

#include "common/batch.h"
#include "common/runtime.h"

namespace layerzoo {

constexpr int kMostCurves = 4;
constexpr int kSwapsXAndY = 1, kIsHilbert = 2;  // the bits of a curve's number

struct Serialization {
  Batch batch;
  Indices coords;  // (P, 3)
  int curve_count;
  int curves[kMostCurves];
  Indices given_depth;  // (B,), or null
  int32_t* order;       // (curves, P)
  int32_t* depth;       // (B,)

  // A key is the curve and cloud, then the code. Of a deeper curve it holds only the top levels.
  int segment_bits() const { return std::bit_width<uint64_t>(kMostCurves * batch.clouds - 1); }
  int levels() const { return std::min(16, (64 - segment_bits()) / 3); }
};

LZ_INLINE uint32_t checked_coordinate(int64_t value, int depth) {
  const int64_t highest = depth < 31 ? (int64_t{1} << depth) - 1 : INT32_MAX - 1;
#ifdef __CUDA_ARCH__
  assert(value >= 0 && value <= highest && "coords is out of range");
#else
  if (value < 0 || value > highest) throw_out_of_range("coords", value, 0, highest);
#endif
  return static_cast<uint32_t>(value);
}

LZ_INLINE int clamped_depth(int64_t depth) { return depth < 0 ? 0 : depth > 31 ? 31 : depth; }

// Moves bit i of 16 to bit 3 i.
LZ_INLINE uint64_t spread_bits(uint64_t bits) {
  bits = (bits | bits << 16) & 0x0000ff0000ff;
  bits = (bits | bits << 8) & 0x00f00f00f00f;
  bits = (bits | bits << 4) & 0x0c30c30c30c3;
  return (bits | bits << 2) & 0x249249249249;
}

// Hilbert codes follow Skilling 2004, "Programming the Hilbert curve".
LZ_INLINE uint64_t curve_code(Indices coords, int64_t row, int curve, int depth, int levels) {
  const int dropped = depth > levels ? depth - levels : 0, swap = curve & kSwapsXAndY;
  uint32_t x = checked_coordinate(coords[3 * row + swap], depth) >> dropped;
  uint32_t y = checked_coordinate(coords[3 * row + 1 - swap], depth) >> dropped;
  uint32_t z = checked_coordinate(coords[3 * row + 2], depth) >> dropped;
  const bool is_hilbert = curve & kIsHilbert;
  for (uint32_t bit = is_hilbert ? 1u << (depth - dropped) >> 1 : 0; bit > 1; bit /= 2) {
    const auto turn = [&](uint32_t& axis) {
      const uint32_t exchanged = axis & bit ? 0 : (x ^ axis) & (bit - 1);
      x ^= axis & bit ? bit - 1 : exchanged;
      axis ^= exchanged;
    };
    turn(x), turn(y), turn(z);
  }
  uint64_t code = spread_bits(x) << 2 | spread_bits(y) << 1 | spread_bits(z);
  for (int shift = 1; is_hilbert && shift < 64; shift *= 2) code ^= code >> shift;
  return code;
}

void serialize(const Serialization& op, CpuRuntime& runtime);
void serialize(const Serialization& op, CudaRuntime& runtime);

}  // namespace layerzoo
