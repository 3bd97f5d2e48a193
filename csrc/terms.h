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

  bool in_range(const int64_t* list, uint64_t bound) const {
    bool outside = false;
    for (int64_t k = 0, end = list ? nnz : 0; k < end; ++k) outside |= uint64_t(list[k]) >= bound;
    return !outside;
  }

  bool are_valid() const { return in_range(ids, rows) && in_range(sources, x_rows); }

  static int64_t bit_length(uint64_t n) { return 64 - __builtin_clzll(n | 1); }

  void sort(int64_t* sorted, int64_t* order, int64_t threads) const {
    int64_t k = 1;
    while (k < nnz && ids[k - 1] <= ids[k]) ++k;
    if (k >= nnz) {
      for (k = 0; k < nnz; ++k) sorted[k] = ids[k], order[k] = k;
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
    int64_t distinct = 0;
    for (int64_t k = 0, previous = -1; k < count; ++k) {  // without a branch, which would be mispredicted
      const int64_t id = sorted[k];
      sorted[distinct] = id, offsets[distinct] = k;
      distinct += id != previous;
      previous = id;
      if (from) index[k] = from[order[k]];
    }
    offsets[distinct] = count;
    return distinct;
  }

  // With a row for each id that `group` found.
  SegmentSums<Config> sums(int64_t distinct, int64_t threads) const {
    static bool never_read;  // as `are_valid` has been asked
    int64_t *order = scratch + nnz, *index = order + nnz, *offsets = index + nnz;
    typename SegmentSums<Config>::Order* weight_order = nullptr;
    if constexpr (SegmentSums<Config>::kOrdered) weight_order = order;
    return {offsets,  sources ? index : order, weight_order, weights, x, buffers,
            x_stride, x_rows, distinct, nnz, width, threads, &never_read};
  }
};

}  // namespace sd
