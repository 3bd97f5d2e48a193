// Copies the chosen lines of a compressed array one after another. Its items may be of any size.
#pragma once

#include <cstring>

#include "runtime.h"

namespace sd {

template <class Config>
struct TakeLines {
  static constexpr int kAhead = 8;  // lines between a prefetch and its use

  // In the order in which the launcher packs them.
  const int64_t *starts, *offsets;  // where each chosen line is, and where it goes
  const char* source;
  char* target;
  int64_t item_bytes, lines, threads;

  void run() const {
    advise_huge_pages(target, offsets[lines] * item_bytes);
    const int64_t tasks = task_count(offsets[lines] * item_bytes + 64 * lines, 1 << 17, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const auto [from, to, in, out, bytes, count, unused] = *this;
      for (int64_t i = count * task / tasks, end = count * (task + 1) / tasks; i < end; ++i) {
        if (i + kAhead < end) {
          __builtin_prefetch(in + from[i + kAhead] * bytes);
          __builtin_prefetch(in + from[i + kAhead] * bytes + 64);
        }
        std::memcpy(out + to[i] * bytes, in + from[i] * bytes, (to[i + 1] - to[i]) * bytes);
      }
    });
  }
};

}  // namespace sd
