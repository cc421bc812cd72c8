// What convolve_neighbors prepares, once, from a table of Q rows and K slots whose entries are
// rows of P sources, or -1.
#pragma once

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct Entries {
  int64_t rows;     // Q
  int64_t slots;    // K
  int64_t sources;  // P
  const int* index;
};

// Checks a (B, M, K) index into clouds of N points, and makes it one int32 table into B * N.
struct Flattening {
  int64_t clouds, entries_per_cloud, points;
  Indices index;
  int* flat;

  LZ_INLINE void write(int64_t entry) const {
    const int64_t point = checked_index(index[entry], points);
    flat[entry] = point < 0 || clouds == 1 ? point : entry / entries_per_cloud * points + point;
  }
};

void flatten_table(const Flattening& flattening, CpuRuntime& runtime);
void flatten_table(const Flattening& flattening, CudaRuntime& runtime);

// The table read backwards. Several rows may name one source in the same slot, so they form a
// chain: reverse[j, k] is the first row i with index[i, k] == j, and links[i, k] the next after i.
// One more link follows the Q * K: it is -1 if no chain has a second row.
struct Transposition {
  Entries table;
  bool ascending;  // whether chains must be in the order of their rows; on a CPU they always are
  int* reverse;    // (P, K)
  int* links;      // null if the caller knows that no chain has a second row
};

void transpose_table(const Transposition& transposition, CpuRuntime& runtime);
void transpose_table(const Transposition& transposition, CudaRuntime& runtime);

// A permutation that brings together rows whose filled slots are alike, for K <= 32. A tile of the
// GPU's convolution skips the slots that are empty in all of its rows.
void order_rows(const Entries& table, int* order, CudaRuntime& runtime);

struct alignas(8) Pair {
  int source, row;
};

// (K, 1 + Q) pairs: for each slot a count, in `source`, then its filled entries by row.
void list_pairs(const Entries& table, Pair* pairs, CudaRuntime& runtime);

}  // namespace layerzoo
