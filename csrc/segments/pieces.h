// Divides segments of any lengths into pieces of bounded length, with no pass over the offsets.
//
// A segment of less than two steps is one piece. A longer one is cut every `step` rows from its
// start, and its last piece takes the remainder too. The first `step` rows of such a piece hold
// exactly one multiple of `step`, its probe, which finds the piece by bisection.
#pragma once

#include "segments/segments.h"

namespace layerzoo {

struct Piece {
  int64_t segment = 0;  // -1 and B are the rows before and after all segments
  int64_t begin = 0, end = 0;
  int64_t length = 0;  // of the whole segment
  bool exists = false;
};

struct Pieces {
  Segments segments;
  int64_t step;

  LZ_INLINE int64_t probes() const {
    return segments.rows < 2 * step ? 0 : ceil_div(segments.rows, step);
  }
  // The probes come first, as theirs is the longest work. Then come segments -1 to B.
  LZ_INLINE int64_t items() const { return probes() + segments.count + 2; }

  LZ_INLINE bool is_cut(const Piece& piece) const { return piece.length >= 2 * step; }
  LZ_INLINE bool is_outside(const Piece& piece) const {
    return piece.segment < 0 || piece.segment == segments.count;
  }
  LZ_INLINE int64_t first_probe(const Piece& whole) const { return ceil_div(whole.begin, step); }

  LZ_INLINE Piece whole(int64_t segment) const {
    const int64_t begin = segment < 0 ? 0 : segments.offsets[segment];
    const int64_t end = segment == segments.count ? segments.rows : segments.offsets[segment + 1];
    const bool fits = 0 <= begin && begin <= end && end <= segments.rows &&
                      (segment >= 0 || end == 0 || segments.order);
#ifdef __CUDA_ARCH__
    assert(fits && "offsets must rise from 0 to at most the number of rows");
#else
    if (!fits) refuse(segment + (segment < segments.count));
#endif
    return {segment, begin, end, end - begin, true};
  }

  LZ_INLINE Piece operator[](int64_t item) const {
    if (item < probes()) return at_probe(item);
    if (item >= items()) return {};
    const Piece piece = whole(item - probes() - 1);
    return is_cut(piece) ? Piece{} : piece;
  }

 private:
  LZ_INLINE Piece at_probe(int64_t probe) const {
    int64_t low = 0;
    for (int64_t high = segments.count + 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      segments.offsets[middle] <= probe* step ? low = middle + 1 : high = middle;
    }
    Piece piece = whole(low - 1);
    if (!is_cut(piece)) return {};
    piece.begin += (probe - first_probe(piece)) * step;
    if (piece.end - piece.begin < step) return {};
    if (piece.end - piece.begin >= 2 * step) piece.end = piece.begin + step;
    return piece;
  }

  [[noreturn]] void refuse(int64_t entry) const {
    throw std::invalid_argument("expected offsets that rise from 0 to at most the " +
                                std::to_string(segments.rows) + " rows, got " +
                                std::to_string(segments.offsets[entry]) + " at position " +
                                std::to_string(entry));
  }
};

}  // namespace layerzoo
