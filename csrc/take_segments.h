// Copies the chosen segments of a compressed array one after another. Its items may be of any size.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

template <class Config>
struct TakeSegments {
  static constexpr int kAhead = 8;  // segments between a prefetch and its use

  // In the order in which the launcher packs them.
  const int64_t *starts, *offsets;  // where each chosen segment is, and where it goes
  const char* source;
  char* target;
  int64_t item_bytes, segments, threads;

  void run() const {
    advise_huge_pages(target, offsets[segments] * item_bytes);
    const int64_t tasks = task_count(offsets[segments] * item_bytes + 64 * segments, 1 << 17, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const auto [from, to, in, out, bytes, count, unused] = *this;
      const int64_t first = to[count] * task / tasks, limit = to[count] * (task + 1) / tasks;
      for (int64_t k = first, i = row_holding(to, count, first); k < limit; ++i) {
        if (i + kAhead < count) {
          __builtin_prefetch(in + from[i + kAhead] * bytes);
          __builtin_prefetch(in + from[i + kAhead] * bytes + 64);
        }
        const int64_t end = min(to[i + 1], limit);
        std::memcpy(out + k * bytes, in + (from[i] + k - to[i]) * bytes, (end - k) * bytes);
        k = end;
      }
    });
  }
};

}  // namespace sd
