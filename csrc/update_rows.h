// For each table and each distinct id: g = the sum of weights[k] * x[sources[k]] over the entries k with that
// id, and then rule(g, that row of the table and of its state), in place.
#pragma once

#include "segment_sums.h"
#include "sort_keys.h"
#include "stochastic.h"

namespace sd {

// Calls body(column, a vector of zeros that gives the type). No column comes twice, so body may update in place.
template <class Acc, int kLanes, class Body>
SD_INLINE void for_each_vector(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, Vec<Acc, kLanes>{});
  if constexpr (kLanes > 1) for_each_vector<Acc, (kLanes > 4 ? 4 : 1)>(begin, end, body);
}

// Config adds a Rule and the constants kGrouped and kDigitBits to what SegmentSums needs; its indices are all
// int64_t. Unless kGrouped there are no ids, and x is the dense gradient.
template <class Config>
struct UpdateRows {
  using Acc = typename Config::Acc;
  static constexpr int kAhead = 6;  // rows between a prefetch and its use
  static constexpr int kBurst = 32;
  static constexpr int64_t kChunk = 1 << 12;  // columns

  struct Table {
    // In the order in which the launcher packs them.
    const int64_t* ids;
    const int64_t* sources;  // null stands for 0, 1, 2, ...
    const typename Config::Weight* weights;
    const typename Config::Input* x;
    int64_t* scratch;  // 4 * nnz + 1 + (threads << kDigitBits)
    Acc* buffers;  // (nnz / kBlock + kTasksPerThread * threads) * width
    int64_t x_stride, x_rows, rows, nnz, width;
    typename Config::Rule rule;
  };

  const Table* tables;
  int64_t count, threads;

  static bool in_range(const int64_t* ids, int64_t nnz, uint64_t bound) {
    bool outside = false;
    for (int64_t k = 0; k < nnz; ++k) outside |= uint64_t(ids[k]) >= bound;
    return !outside;
  }

  static int64_t bit_length(uint64_t n) { return 64 - __builtin_clzll(n | 1); }

  static void sort(const Table& table, int64_t* sorted, int64_t* order, int64_t threads) {
    const int64_t nnz = table.nnz;
    int64_t k = 1;
    while (k < nnz && table.ids[k - 1] <= table.ids[k]) ++k;
    if (k >= nnz) {
      for (k = 0; k < nnz; ++k) sorted[k] = table.ids[k], order[k] = k;
      return;
    }
    uint64_t* words = reinterpret_cast<uint64_t*>(table.scratch + 2 * nnz);
    int64_t* cursors = table.scratch + 4 * nnz + 1;
    SortKeys<Config>{table.ids, sorted, order, words, cursors, nnz, bit_length(table.rows - 1), bit_length(nnz), threads}
        .run();
  }

  static void update_grouped(const Table& table, int64_t threads) {
    const int64_t nnz = table.nnz, width = table.width;
    int64_t *ids = table.scratch, *order = ids + nnz, *index = order + nnz, *offsets = index + nnz;
    sort(table, ids, order, threads);
    int64_t distinct = 0;
    for (int64_t k = 0, previous = -1; k < nnz; ++k) {  // without a branch, which would be mispredicted
      const int64_t id = ids[k];
      ids[distinct] = id, offsets[distinct] = k;
      distinct += id != previous;
      previous = id;
      if (table.sources) index[k] = table.sources[order[k]];
    }
    offsets[distinct] = nnz;

    typename SegmentSums<Config>::Order* weight_order = nullptr;
    if constexpr (SegmentSums<Config>::kOrdered) weight_order = order;
    const SegmentSums<Config> shared{offsets, table.sources ? index : order, weight_order, table.weights, table.x,
                                     table.buffers, table.x_stride, distinct, nnz, width, threads};
    shared.for_each_task(8, [&](int64_t task, int64_t first, int64_t end) {
      // Local copies stay in registers, where stores to the rows could alias the originals.
      const auto sums = shared;
      const auto rule = table.rule;
      Acc* g = table.buffers + (nnz / Config::kBlock + task) * width;
      for (int64_t group = first; group < end; ++group) {
        // A burst, so that the page walks of many rows overlap. In a tall table they are most of the time.
        if (group % kBurst == 0)
          for (int64_t i = kBurst; i < 2 * kBurst; ++i) rule.prefetch(ids[min(group + i, distinct - 1)], 0);
        rule.prefetch(ids[min(group + kAhead, distinct - 1)], min<int64_t>(width, 256));
        sums.sum_row(group, [g](auto sum, int64_t column) SD_INLINE_LAMBDA { store(g + column, sum); });
        rule(g, ids[group], 0, width);
      }
    });
  }

  static void update_dense(const Table& table, int64_t threads) {
    const int64_t width = table.width, chunks = Config::Rule::kNeedsWholeRows ? 1 : (width + kChunk - 1) / kChunk;
    const int64_t pieces = table.rows * chunks, tasks = task_count(table.rows * width, 1 << 15, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const auto rule = table.rule;
      for (int64_t piece = pieces * task / tasks; piece < pieces * (task + 1) / tasks; ++piece) {
        const int64_t row = piece / chunks, chunk = piece % chunks;
        rule(table.x + row * table.x_stride, row, chunk * kChunk, chunk + 1 < chunks ? (chunk + 1) * kChunk : width);
      }
    });
  }

  static void update(const Table& table, int64_t threads) {
    if constexpr (Config::kGrouped) update_grouped(table, threads);
    else update_dense(table, threads);
  }

  // False, with nothing changed, if an index is out of range.
  bool run() const {
    int64_t total = 0, largest = 0;
    for (const Table* table = tables; table < tables + count; ++table) {
      if (table->ids && !in_range(table->ids, table->nnz, table->rows)) return false;
      if (table->sources && !in_range(table->sources, table->nnz, table->x_rows)) return false;
      const int64_t work = table->nnz * table->width;
      total += work, largest = work > largest ? work : largest;
    }
    // With enough tables, each stays with one thread and in its cache from sort to update.
    if (total >= 2 * threads * largest && total > 1 << 15) {
      parallel_for(count, threads, [&](int64_t i) { update(tables[i], 1); });
    } else {
      for (int64_t i = 0; i < count; ++i) update(tables[i], threads);
    }
    return true;
  }
};

}  // namespace sd
