// How kernels divide a batch of pairs of clouds: into tiles of one cloud's rows.
#pragma once

#include "packed/layout.h"

namespace layerzoo {

struct Tile {
  int64_t pair;
  int side;  // 0 for x and 1 for y
  int64_t first_row;
};

// A pair's tiles are consecutive: those of x, then those of y. Both are padded, or both packed.
struct PairTiling {
  Batch x, y;
  int rows;
  int64_t of_x, of_pair;  // in a padded batch
  int64_t total;

  PairTiling(const Batch (&batch)[2], int rows)
      : x(batch[0]),
        y(batch[1]),
        rows(rows),
        of_x(ceil_div(x.capacity, rows)),
        of_pair(of_x + ceil_div(y.capacity, rows)),
        total(tile_count(x, rows) + tile_count(y, rows)) {}

  // Up to pair B, whose first tile is the total.
  LZ_INLINE int64_t first(int64_t pair) const {
    return is_packed(x) ? first_tile(x, pair, rows) + first_tile(y, pair, rows) : pair * of_pair;
  }

  LZ_INLINE Tile operator[](unsigned tile) const {
    int64_t pair, place, x_tiles = of_x;
    if (is_packed(x)) {
      pair = find_cloud(x, tile, [&](int64_t next) { return first(next); });
      place = tile - first(pair);
      x_tiles = first_tile(x, pair + 1, rows) - first_tile(x, pair, rows);
    } else {
      pair = tile / static_cast<unsigned>(of_pair);
      place = tile % static_cast<unsigned>(of_pair);
    }
    const int side = place >= x_tiles;
    return {pair, side, (place - side * x_tiles) * rows};
  }
};

}  // namespace layerzoo
