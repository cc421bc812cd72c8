// Checks of values that only a kernel sees: exceptions on the CPU, assertions on a GPU.
#pragma once

#include <cassert>
#include <stdexcept>
#include <string>

#include "common/dtype.h"

namespace layerzoo {

[[noreturn]] inline void throw_out_of_range(const char* name, int64_t value, int64_t lowest,
                                            int64_t highest) {
  throw std::out_of_range(std::string(name) + " must be between " + std::to_string(lowest) +
                          " and " + std::to_string(highest) + ", got " + std::to_string(value));
}

// A 0-based index into `count` points, or -1 for an empty slot.
LZ_INLINE int64_t checked_index(int64_t index, int64_t count) {
#ifdef __CUDA_ARCH__
  assert(index >= -1 && index < count && "index is out of range");
#else
  if (index < -1 || index >= count) throw_out_of_range("index", index, -1, count - 1);
#endif
  return index;
}

}  // namespace layerzoo
