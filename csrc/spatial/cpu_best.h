// The k best candidates of one query on the CPU, in two containers with one interface.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "spatial/cpu_vector.h"

namespace layerzoo::spatial {

template <typename T>
struct Candidate {
  T rank;
  int index;

  bool operator<(const Candidate& other) const {
    return (rank < other.rank) | ((rank == other.rank) & (index < other.index));
  }
};

// A sorted list in vectors, where an insertion costs a few instructions and no branch.
class SortedBest {
 public:
  static constexpr int kMaxVectors = 16;
  static constexpr int kCapacity = kMaxVectors * kLanes<double>;

  explicit SortedBest(int k)
      : k_(k),
        vectors_((k - 1) / kLanes<double> + 1),
        insert_(insertions(std::make_integer_sequence<int, kMaxVectors>{})[vectors_ - 1]) {}

  void reset(Candidate<float> limit) {
    for (int i = 0; i < vectors_; ++i) list_[i] = broadcast(encode(limit));
  }

  // Takes candidate(i) for each bit i of `lanes`.
  template <typename Source>
  void offer(uint32_t lanes, const Source& candidate) {
    double keys[32];
    int count = 0;
    for (; lanes != 0; lanes &= lanes - 1)
      keys[count++] = encode(candidate(std::countr_zero(lanes)));
    insert_(list_, keys, count);
  }

  Candidate<float> worst() const { return (*this)[k_ - 1]; }
  void sort() {}

  Candidate<float> operator[](int64_t i) const {
    const uint64_t bits = std::bit_cast<uint64_t>(key(i)) - kNormal;
    return {std::bit_cast<float>(static_cast<uint32_t>(bits >> 32)), static_cast<int>(bits)};
  }

 private:
  using Insert = void (*)(Vector<double>* list, const double* keys, int count);

  // Rank and index, side by side, order as the bits of a positive double do, and every instruction
  // set has a minimum of doubles. The offset avoids subnormal ones, which a program may flush to 0.
  static constexpr uint64_t kNormal = uint64_t{1} << 52;
  static double encode(Candidate<float> candidate) {
    const uint64_t rank = std::bit_cast<uint32_t>(candidate.rank);
    return std::bit_cast<double>((rank << 32 | static_cast<uint32_t>(candidate.index)) + kNormal);
  }

  double key(int64_t i) const { return reinterpret_cast<const double*>(list_)[i]; }

  template <int kVectors>
  static void insert(Vector<double>* list, const double* keys, int count) {
    Vector<double> held[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) held[v] = list[v];
    for (int i = 0; i < count; ++i) {
      const Vector<double> key = broadcast(keys[i]);
      Vector<double> before{};
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const Vector<double> old = held[v];
        held[v] = greater(shift_in(before, old), lesser(old, key));
        before = old;
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) list[v] = held[v];
  }

  template <int... kIndex>
  static constexpr std::array<Insert, kMaxVectors> insertions(
      std::integer_sequence<int, kIndex...>) {
    return {insert<kIndex + 1>...};
  }

  Vector<double> list_[kMaxVectors];
  int k_, vectors_;
  Insert insert_;
};

// A heap with the worst on top, for float64 and for large k.
template <typename T>
class HeapBest {
 public:
  explicit HeapBest(int k) : heap_(k) {}

  void reset(Candidate<T> limit) { std::fill(heap_.begin(), heap_.end(), limit); }

  template <typename Source>
  void offer(uint32_t lanes, const Source& candidate) {
    for (; lanes != 0; lanes &= lanes - 1) {
      const Candidate<T> next = candidate(std::countr_zero(lanes));
      if (next < worst()) replace_worst(next);
    }
  }

  Candidate<T> worst() const { return heap_.front(); }
  void sort() { std::sort(heap_.begin(), heap_.end()); }
  Candidate<T> operator[](int64_t i) const { return heap_[i]; }

 private:
  void replace_worst(Candidate<T> next) {
    size_t hole = 0;
    for (size_t child = 1; child < heap_.size(); child = 2 * hole + 1) {
      if (child + 1 < heap_.size()) child += heap_[child] < heap_[child + 1];
      if (!(next < heap_[child])) break;
      heap_[hole] = heap_[child];
      hole = child;
    }
    heap_[hole] = next;
  }

  std::vector<Candidate<T>> heap_;
};

}  // namespace layerzoo::spatial
