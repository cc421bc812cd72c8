#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

namespace layerzoo {

using KeyedRow = std::pair<uint64_t, int>;

// Sorts ascending rows stably by their keys, on one thread. Digits that all keys share are skipped.
inline void sort_rows(KeyedRow* items, int64_t count) {
  constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
  if (count < kDigits) return std::sort(items, items + count);
  uint64_t differing = 0;
  for (int64_t i = 0; i < count; ++i) differing |= items[i].first ^ items[0].first;

  const auto spare = std::make_unique<KeyedRow[]>(count);
  KeyedRow *from = items, *to = spare.get();
  for (int shift = 0; shift < 64; shift += kDigitBits) {
    if ((differing >> shift) % kDigits == 0) continue;
    const auto digit = [&](int64_t i) { return (from[i].first >> shift) % kDigits; };
    int places[kDigits] = {};
    for (int64_t i = 0; i < count; ++i) ++places[digit(i)];
    for (int total = 0; int& place : places) total += std::exchange(place, total);
    for (int64_t i = 0; i < count; ++i) to[places[digit(i)]++] = from[i];
    std::swap(from, to);
  }
  if (from != items) std::copy_n(from, count, items);
}

}  // namespace layerzoo
