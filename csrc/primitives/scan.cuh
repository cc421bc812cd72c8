#pragma once

#include "common/runtime.h"

namespace layerzoo {

// Replaces each count of a (rows, length) array by the sum of those before it in its row.
void scan_rows(int* counts, int64_t rows, int64_t length, CudaRuntime& runtime);

}  // namespace layerzoo
