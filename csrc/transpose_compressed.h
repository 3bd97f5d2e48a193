// A compressed matrix, compressed along its other dimension instead: a counting sort, with counts for each task.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Index and Value.
template <class Config>
struct TransposeCompressed {
  using Index = typename Config::Index;
  static constexpr int kAhead = 24;  // entries between a prefetch and its use

  struct Matrix {
    Index *offsets, *ids;
    typename Config::Value* values;
  };

  // In the order in which the launcher packs them.
  Matrix in, out;
  int32_t* places;  // where each entry goes; may be null
  Index* cursors;  // tasks * length, zeroed
  int64_t rows, length, tasks;

  int64_t first_entry(int64_t task) const { return in.offsets[rows] * task / tasks; }

  // False if an index is out of range.
  bool run() const {
    bool valid = true;
    parallel_for(tasks, tasks, [&](int64_t task) {
      const TransposeCompressed self = *this;
      Index* cursor = cursors + task * length;
      for (int64_t k = first_entry(task), end = first_entry(task + 1); k < end; ++k) {
        if (uint64_t(self.in.ids[k]) >= uint64_t(self.length)) return __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
        ++cursor[self.in.ids[k]];
      }
    });
    if (!valid) return false;
    Index start = 0;
    for (int64_t id = 0; id < length; ++id) {
      out.offsets[id] = start;
      for (int64_t task = 0; task < tasks; ++task) start += exchange(cursors[task * length + id], start);
    }
    out.offsets[length] = start;
    advise_huge_pages(out.ids, start * sizeof *out.ids);
    advise_huge_pages(out.values, start * sizeof *out.values);
    parallel_for(tasks, tasks, [&](int64_t task) {
      const Matrix from = in, to = out;
      Index* cursor = cursors + task * length;
      int32_t* const place = places;
      const int64_t limit = first_entry(task + 1);
      for (int64_t k = first_entry(task), row = row_holding(from.offsets, rows, k); k < limit; ++row) {
        for (const int64_t end = min<int64_t>(from.offsets[row + 1], limit); k < end; ++k) {
          const Index ahead = cursor[from.ids[min(k + kAhead, limit - 1)]], at = cursor[from.ids[k]]++;
          __builtin_prefetch(to.ids + ahead, 1);
          __builtin_prefetch(to.values + ahead, 1);
          to.ids[at] = row, to.values[at] = from.values[k];
          if (place) place[k] = at;
        }
      }
    });
    return true;
  }
};

}  // namespace sd
