// The pattern of a layer's weight as one array of 32-bit words.
//
// Note [Packed patterns]
// A few samples take as long as reading the weights does, so the pattern must be small beside them. It is a
// header, the rows' offsets, 16-bit columns, and then one bit for each position, if a quarter of them are
// stored. It holds no values: those are read where they lie, so training and writes never make it stale.
// Exported programs hold this layout; lowering/kernels/packing.py states its size.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Rows, columns and entries count blocks.
struct PackedPattern {
  int32_t rows, columns, count, has_bitmask;

  int64_t words_in_a_row() const { return (columns + 31) / 32; }
  int64_t bitmask_words() const { return min<int64_t>(rows * words_in_a_row(), count / 8); }
  int64_t words() const { return int64_t{4} + rows + 1 + (count + int64_t{1}) / 2 + bitmask_words(); }

  const int32_t* offsets() const { return reinterpret_cast<const int32_t*>(this + 1); }
  const uint16_t* ids() const { return reinterpret_cast<const uint16_t*>(offsets() + rows + 1); }
  const uint8_t* bitmask(int64_t row) const {
    return reinterpret_cast<const uint8_t*>(ids() + (count + int64_t{1}) / 2 * 2) + 4 * row * words_in_a_row();
  }
};

}  // namespace sd
