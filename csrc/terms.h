// Terms weights[k] * x[sources[k]], grouped by their ids.
#pragma once

#include "segment_sums.h"
#include "sort_keys.h"

namespace sd {

// Config adds kDigitBits to what SegmentSums needs; its indices are all int64_t.
template <class Config>
struct Terms {
  // In the order in which the launcher packs them.
  const int64_t* ids;
  const int64_t* sources;  // null stands for 0, 1, 2, ...
  const typename Config::Weight* weights;
  const typename Config::Input* x;
  int64_t* scratch;  // 4 * nnz + 1 + (threads << kDigitBits)
  typename Config::Acc* buffers;  // nnz / kBlock rows for partial sums, and then one for each task
  int64_t x_stride, x_rows, rows, nnz, width;

  // Calls visit(task, begin, end) on at most `threads` ranges of the terms, and returns how many.
  template <class Visit>
  int64_t for_each_range(int64_t threads, const Visit& visit) const {
    const int64_t tasks = nnz < (1 << 16) ? 1 : threads;
    parallel_for(tasks, threads, [&](int64_t task) { visit(task, nnz * task / tasks, nnz * (task + 1) / tasks); });
    return tasks;
  }

  bool in_range(const int64_t* list, uint64_t bound, int64_t threads) const {
    bool valid = true;
    if (list) for_each_range(threads, [&](int64_t, int64_t begin, int64_t end) {
      bool outside = false;
      for (int64_t k = begin; k < end; ++k) outside |= uint64_t(list[k]) >= bound;
      if (outside) __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
    });
    return valid;
  }

  bool are_valid(int64_t threads) const { return in_range(ids, rows, threads) && in_range(sources, x_rows, threads); }

  static int64_t bit_length(uint64_t n) { return 64 - __builtin_clzll(n | 1); }

  void sort(int64_t* sorted, int64_t* order, int64_t threads) const {
    int64_t k = 1;
    while (k < nnz && ids[k - 1] <= ids[k]) ++k;
    if (k >= nnz) {
      for_each_range(threads, [=, ids = ids](int64_t, int64_t begin, int64_t end) {
        for (int64_t at = begin; at < end; ++at) sorted[at] = ids[at], order[at] = at;
      });
      return;
    }
    uint64_t* words = reinterpret_cast<uint64_t*>(scratch + 2 * nnz);
    SortKeys<Config>{ids, sorted, order, words, scratch + 4 * nnz + 1, nnz, bit_length(rows - 1), bit_length(nnz), threads}
        .run();
  }

  // Leaves the distinct ids at the start of `scratch`, and returns their number.
  int64_t group(int64_t threads) const {
    const int64_t count = nnz, *from = sources;
    int64_t *sorted = scratch, *order = sorted + count, *index = order + count, *offsets = index + count;
    sort(sorted, order, threads);
    // Each range packs its own distinct ids at its start, and then the gaps are closed.
    int64_t* spans = offsets + count + 1;
    const int64_t tasks = for_each_range(threads, [=](int64_t task, int64_t begin, int64_t end) {
      int64_t kept = begin;
      for (int64_t k = begin, previous = -1; k < end; ++k) {  // without a branch, which would be mispredicted
        const int64_t id = sorted[k];
        sorted[kept] = id, offsets[kept] = k;
        kept += id != previous;
        previous = id;
        if (from) index[k] = from[order[k]];
      }
      spans[2 * task] = begin, spans[2 * task + 1] = kept;
    });
    int64_t distinct = spans[1];
    for (int64_t task = 1; task < tasks; ++task) {
      const int64_t begin = spans[2 * task] + (sorted[spans[2 * task]] == sorted[distinct - 1]);
      const int64_t length = spans[2 * task + 1] - begin;
      std::memmove(sorted + distinct, sorted + begin, length * sizeof *sorted);
      std::memmove(offsets + distinct, offsets + begin, length * sizeof *offsets);
      distinct += length;
    }
    offsets[distinct] = count;
    return distinct;
  }

  // With a row for each id that `group` found.
  SegmentSums<Config> sums(int64_t distinct, int64_t threads) const {
    int64_t *order = scratch + nnz, *index = order + nnz, *offsets = index + nnz;
    typename SegmentSums<Config>::Order* weight_order = nullptr;
    if constexpr (SegmentSums<Config>::kOrdered) weight_order = order;
    return {offsets,  sources ? index : order, weight_order, weights, x, buffers,
            x_stride, x_rows, distinct, nnz, width, threads, nullptr};
  }
};

}  // namespace sd
