// Groups a short list of checked ids by counting them, on one thread.
#pragma once

#include "runtime.h"

namespace sd {

template <class Config>
struct GroupIds {
  // In the order in which the launcher packs them.
  const int32_t* ids;
  int32_t *offsets, *order;  // size + 1 and count
  int64_t count, size;

  // Twice the length of the longest group, plus 1 if the ids are in order. `order` is then left unwritten.
  int run() const {
    const auto [from, starts, places, total, groups] = *this;
    __builtin_memset(starts, 0, (groups + 1) * sizeof *starts);
    int32_t previous = 0, longest = 0;
    bool in_order = true;
    for (int64_t k = 0; k < total; ++k) {
      in_order &= exchange(previous, from[k]) <= from[k];
      ++starts[from[k] + 1];
    }
    // Placing the entries moves each group's start to its end, so it is kept one place further on.
    for (int32_t group = 1, sum = 0; group <= groups; ++group) {
      const int32_t length = starts[group];
      longest = length > longest ? length : longest;
      starts[group] = in_order ? sum + length : sum;
      sum += length;
    }
    if (!in_order)
      for (int32_t k = 0; k < total; ++k) places[starts[from[k] + 1]++] = k;
    return 2 * longest + in_order;
  }
};

}  // namespace sd
