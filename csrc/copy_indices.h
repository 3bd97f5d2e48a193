// Copies an index tensor, and checks it in the same pass.
#pragma once

#include "runtime.h"

namespace sd {

template <class Config>
struct CopyIndices {
  // In the order in which the launcher packs them.
  const typename Config::Original* original;  // contiguous
  typename Config::Copy* copy;
  int64_t count, bound, threads;

  // Whether all lie in [0, bound) and, if they are offsets, none is below the one before it.
  bool run() const {
    advise_huge_pages(copy, count * sizeof *copy);
    bool valid = true;
    const int64_t tasks = task_count(count, 1 << 16, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const auto [from, to, total, limit, unused] = *this;
      const int64_t begin = total * task / tasks, end = total * (task + 1) / tasks;
      int64_t signs = 0;
      for (int64_t k = begin; k < end; ++k) {
        const int64_t id = from[k];
        signs |= id | int64_t(uint64_t(limit - 1) - id);
        to[k] = id;
      }
      if constexpr (Config::kOffsets) {
        for (int64_t k = begin + (begin == 0); k < end; ++k) signs |= -int64_t(from[k] < from[k - 1]);
      }
      if (signs < 0) __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
    });
    return valid;
  }
};

}  // namespace sd
