// Whether an index tensor still equals the narrowed copy that was taken of it.
#pragma once

#include "runtime.h"

namespace sd {

template <class Config>
struct SameIndices {
  // In the order in which the launcher packs them.
  const typename Config::Original* original;
  const typename Config::Copy* copy;
  int64_t stride, count, threads;

  bool run() const {
    // Other indices of the same shape nearly always differ at once.
    for (int64_t k = 0; k < count && k < 64; ++k)
      if (original[k * stride] != copy[k]) return false;
    bool same = true;
    const int64_t tasks = task_count(count, 1 << 15, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      if (!__atomic_load_n(&same, __ATOMIC_RELAXED)) return;
      const int64_t begin = count * task / tasks, end = count * (task + 1) / tasks;
      typename Config::Original difference = 0;
      if (stride == 1) {
        for (int64_t k = begin; k < end; ++k) difference |= original[k] ^ copy[k];
      } else {
        for (int64_t k = begin; k < end; ++k) difference |= original[k * stride] ^ copy[k];
      }
      if (difference) __atomic_store_n(&same, false, __ATOMIC_RELAXED);
    });
    return same;
  }
};

}  // namespace sd
