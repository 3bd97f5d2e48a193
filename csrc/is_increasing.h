// Whether entries are in range, sorted and distinct. It follows no index, so they need not be valid.
#pragma once

#include <type_traits>

#include "runtime.h"

namespace sd {

// Config names the types Id and Offset, and the constant kDims. Unless Offset is void, the one dimension
// increases within each row.
template <class Config>
struct IsIncreasing {
  // In the order in which the launcher packs them.
  const typename Config::Id* ids[Config::kDims];  // contiguous
  const typename Config::Offset* offsets;
  uint64_t sizes[Config::kDims];
  int64_t count, rows, threads;

  bool falls_at(int64_t k) const {
    bool rises = false;
    for (int d = Config::kDims - 1; d >= 0; --d) rises = (ids[d][k] > ids[d][k - 1]) | ((ids[d][k] == ids[d][k - 1]) & rises);
    return !rises;
  }

  bool is_outside(int64_t k) const {
    bool outside = false;
    for (int d = 0; d < Config::kDims; ++d) outside |= uint64_t(ids[d][k]) >= sizes[d];
    return outside;
  }

  // Every fall is counted, and then those at the start of a row are taken off, so that no loop ends with a row.
  bool run() const {
    int64_t total = is_outside(0);
    const int64_t tasks = task_count(count + rows, 1 << 16, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const IsIncreasing self = *this;
      const int64_t begin = 1 + (count - 1) * task / tasks, end = 1 + (count - 1) * (task + 1) / tasks;
      int64_t falls = 0;
      for (int64_t k = begin; k < end; ++k) falls += self.falls_at(k) + self.is_outside(k);
      if constexpr (!std::is_void_v<typename Config::Offset>) {
        const auto rows_before = [&](int64_t k) { return first_false(0, rows, [&](int64_t i) { return offsets[i] < k; }); };
        for (int64_t row = rows_before(begin), last = rows_before(end); row < last; ++row) {
          const int64_t k = self.offsets[row];
          if (begin <= k && k < end) falls -= (k < self.offsets[row + 1]) & self.falls_at(k);
        }
      }
      __atomic_fetch_add(&total, falls, __ATOMIC_RELAXED);
    });
    return total == 0;
  }
};

}  // namespace sd
