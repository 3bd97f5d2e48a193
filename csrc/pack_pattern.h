// Compressed rows as a packed pattern; see Note [Packed patterns].
#pragma once

#include "packed_pattern.h"

namespace sd {

// Config names the types Offset and Index.
template <class Config>
struct PackPattern {
  // In the order in which the launcher packs them. The indices are checked.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  PackedPattern* packed;
  int64_t rows, columns, threads;

  void run() const {
    *packed = {int32_t(rows), int32_t(columns), int32_t(offsets[rows]), 0};
    auto* const starts = const_cast<int32_t*>(packed->offsets());
    auto* const ids = const_cast<uint16_t*>(packed->ids());
    auto* const bits = const_cast<uint8_t*>(packed->bitmask(0));
    for (int64_t row = 0; row <= rows; ++row) starts[row] = offsets[row];
    if (packed->count % 2) ids[packed->count] = 0;
    std::memset(bits, 0, 4 * packed->bitmask_words());
    const bool has_room = packed->bitmask_words() == rows * packed->words_in_a_row();
    const int64_t tasks = task_count(packed->count, 1 << 15, threads), stride = 4 * packed->words_in_a_row();
    bool is_sorted = true;  // a bitmask cannot tell the order of entries, or their repeats
    parallel_for(tasks, threads, [&](int64_t task) {
      for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) {
        for (int64_t k = offsets[row], end = offsets[row + 1], last = -1; k < end; last = index[k++]) {
          ids[k] = index[k];
          if (index[k] <= last) __atomic_store_n(&is_sorted, false, __ATOMIC_RELAXED);
          if (has_room) bits[row * stride + index[k] / 8] |= 1 << index[k] % 8;
        }
      }
    });
    packed->has_bitmask = has_room && is_sorted;
    if (!is_sorted) std::memset(bits, 0, 4 * packed->bitmask_words());
  }
};

}  // namespace sd
