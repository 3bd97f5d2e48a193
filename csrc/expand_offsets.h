// ids[k] = the row whose offsets enclose k
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

template <class Config>
struct ExpandOffsets {
  static constexpr int kRun = 16;

  // In the order in which the launcher packs them.
  const typename Config::Offset* offsets;  // checked
  typename Config::Id* ids;
  int64_t rows, threads;

  void run() const {
    advise_huge_pages(ids, offsets[rows] * sizeof *ids);
    const int64_t tasks = task_count(offsets[rows] + rows, 1 << 16, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const auto [from, to, count, unused] = *this;
      const int64_t first = from[count] * task / tasks, limit = from[count] * (task + 1) / tasks;
      for (int64_t begin = first, row = row_holding(from, count, first); begin < limit; ++row) {
        // Whole runs, whose excess the next rows overwrite, so that few branches hang on a row's length.
        const int64_t end = min<int64_t>(from[row + 1], limit);
        int64_t k = exchange(begin, end);
        for (; k < end && k + kRun <= limit; k += kRun)
          for (int i = 0; i < kRun; ++i) to[k + i] = row;
        for (; k < end; ++k) to[k] = row;
      }
    });
  }
};

}  // namespace sd
