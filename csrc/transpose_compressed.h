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

  // Turns the counts into places, and writes the offsets. A wide matrix has more counts than entries, so the
  // threads share ranges of ids, whose first offsets are found beforehand.
  void scan_counts() const {
    const int64_t ranges = task_count(tasks * length, 1 << 16, tasks);
    const auto first_id = [&](int64_t range) { return length * range / ranges; };
    parallel_for(ranges - 1, tasks, [&](int64_t range) {
      Index total = 0;
      for (int64_t task = 0; task < tasks; ++task)
        for (int64_t id = first_id(range), end = first_id(range + 1); id < end; ++id) total += cursors[task * length + id];
      out.offsets[first_id(range + 1)] = total;
    });
    out.offsets[0] = 0;
    for (int64_t range = 1; range < ranges; ++range) out.offsets[first_id(range)] += out.offsets[first_id(range - 1)];
    parallel_for(ranges, tasks, [&](int64_t range) {
      Index start = out.offsets[first_id(range)];
      for (int64_t id = first_id(range), end = first_id(range + 1); id < end; ++id) {
        out.offsets[id] = start;
        for (int64_t task = 0; task < tasks; ++task) start += exchange(cursors[task * length + id], start);
      }
    });
    out.offsets[length] = in.offsets[rows];
  }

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
    scan_counts();
    advise_huge_pages(out.ids, in.offsets[rows] * sizeof *out.ids);
    advise_huge_pages(out.values, in.offsets[rows] * sizeof *out.values);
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
