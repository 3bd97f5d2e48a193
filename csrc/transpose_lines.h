// A compressed matrix, compressed along its other dimension instead: a counting sort, with counts for each task.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Index and Value.
template <class Config>
struct TransposeLines {
  using Index = typename Config::Index;
  static constexpr int kAhead = 24;  // entries between a prefetch and its use

  struct Matrix {
    Index *offsets, *ids;
    typename Config::Value* values;
  };

  // In the order in which the launcher packs them.
  Matrix in, out;
  Index* cursors;  // tasks * length, zeroed
  int64_t lines, length, tasks;

  int64_t first_line(int64_t task) const {
    int64_t low = 0, high = lines;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (in.offsets[middle] < in.offsets[lines] * task / tasks) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // False if an index is out of range.
  bool run() const {
    bool valid = true;
    parallel_for(tasks, tasks, [&](int64_t task) {
      const TransposeLines self = *this;
      Index* cursor = cursors + task * length;
      for (int64_t k = in.offsets[first_line(task)], end = in.offsets[first_line(task + 1)]; k < end; ++k) {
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
      const int64_t end_line = first_line(task + 1), last = from.offsets[end_line] - 1;
      for (int64_t line = first_line(task); line < end_line; ++line) {
        for (int64_t k = from.offsets[line], end = from.offsets[line + 1]; k < end; ++k) {
          const Index ahead = cursor[from.ids[min(k + kAhead, last)]], at = cursor[from.ids[k]]++;
          __builtin_prefetch(to.ids + ahead, 1);
          __builtin_prefetch(to.values + ahead, 1);
          to.ids[at] = line, to.values[at] = from.values[k];
        }
      }
    });
    return true;
  }
};

}  // namespace sd
