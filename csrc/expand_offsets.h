// ids[k] = the line whose offsets enclose k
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
  int64_t lines, threads;

  void run() const {
    advise_huge_pages(ids, offsets[lines] * sizeof *ids);
    const int64_t tasks = task_count(offsets[lines] + lines, 1 << 16, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const auto [from, to, count, unused] = *this;
      const int64_t first = from[count] * task / tasks, limit = from[count] * (task + 1) / tasks;
      for (int64_t begin = first, line = line_of(from, count, first); begin < limit; ++line) {
        // Whole runs, whose excess the next lines overwrite, so that few branches hang on a line's length.
        const int64_t end = min<int64_t>(from[line + 1], limit);
        int64_t k = exchange(begin, end);
        for (; k < end && k + kRun <= limit; k += kRun)
          for (int i = 0; i < kRun; ++i) to[k + i] = line;
        for (; k < end; ++k) to[k] = line;
      }
    });
  }
};

}  // namespace sd
