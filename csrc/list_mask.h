// The set positions of a matrix, row by row; see Note [Tiled masks].
#pragma once

#include "tile_mask.h"

namespace sd {

template <class Config>
struct ListMask {
  // In the order in which the launcher packs them. `flat` gets row * columns + column.
  const int32_t* words;
  int32_t *offsets, *ids, *flat;
  int64_t rows, columns, threads;

  template <class Visit>
  void for_each_entry(const Visit& visit) const {
    parallel_for((rows + kMaskRows - 1) / kMaskRows, threads, [&](int64_t tile) {
      for (int64_t j = 0; j < columns; ++j)
        for (int32_t word = words[tile * columns + j]; word; word &= word - 1)
          visit(tile * kMaskRows + __builtin_ctz(word), j);
    });
  }

  // While its row is listed, offsets[row + 1] moves from the row's start to its end.
  void run() const {
    std::memset(offsets, 0, (rows + 1) * sizeof *offsets);
    for_each_entry([&](int64_t row, int64_t) { ++offsets[row + 1]; });
    for (int32_t row = 0, start = 0; row < rows; ++row) start += exchange(offsets[row + 1], start);
    for_each_entry([&](int64_t row, int64_t column) {
      const int32_t at = offsets[row + 1]++;
      ids[at] = column, flat[at] = row * columns + column;
    });
  }
};

}  // namespace sd
