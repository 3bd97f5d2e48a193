// For each table and each distinct id: g = the sum of weights[k] * x[sources[k]] over the entries k with that
// id, and then rule(g, that row of the table and of its state), in place.
#pragma once

#include "stochastic.h"
#include "terms.h"

namespace sd {

// Calls body(column, a vector of zeros that gives the type). No column comes twice, so body may update in place.
template <class Acc, int kLanes, class Body>
SD_INLINE void for_each_vector(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, Vec<Acc, kLanes>{});
  if constexpr (kLanes > 1) for_each_vector<Acc, (kLanes > 4 ? 4 : 1)>(begin, end, body);
}

// Config adds a Rule, ignores_zeros(rule) and kGrouped to what Terms needs.
// Unless kGrouped there are no ids, and x is the dense gradient.
template <class Config>
struct UpdateRows {
  using Acc = typename Config::Acc;
  static constexpr int kAhead = 6;  // rows between a prefetch and its use
  static constexpr int kBurst = 32;
  static constexpr int64_t kChunk = 1 << 12;  // columns

  struct Table : Terms<Config> {
    typename Config::Rule rule;
  };

  const Table* tables;
  int64_t count, threads;

  static void update_grouped(const Table& table, int64_t threads) {
    const int64_t nnz = table.nnz, width = table.width, distinct = table.group(threads), *ids = table.scratch;
    const SegmentSums<Config> shared = table.sums(distinct, threads);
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

  // For a rule that changes nothing where the gradient is zero, as most of that of a sparse product is.
  template <class G>
  static SD_INLINE void update_nonzero(const typename Config::Rule& rule, const G* g, int64_t row, int64_t begin) {
    constexpr int kLanes = Config::kLanes;
    const auto is_nonzero = [&](int64_t column) SD_INLINE_LAMBDA {
      return any_lane<uint32_t, kLanes>(
          __builtin_convertvector(load<Acc, kLanes>(g + begin + column) != 0, Vec<uint32_t, kLanes>));
    };
    if (is_nonzero(0) && is_nonzero(kChunk - kLanes)) return rule(g, row, begin, begin + kChunk);
    // Listed first and without a branch, so that the misses in the table overlap.
    int32_t columns[kChunk / kLanes], found = 0;
    for (int32_t column = 0; column < kChunk; column += kLanes) columns[found] = column, found += is_nonzero(column);
    for (int32_t i = 0; i < found; ++i) rule(g, row, begin + columns[i], begin + columns[i] + kLanes);
  }

  static void update_dense(const Table& table, int64_t threads) {
    const int64_t width = table.width, chunks = Config::Rule::kNeedsWholeRows ? 1 : (width + kChunk - 1) / kChunk;
    const int64_t pieces = table.rows * chunks, tasks = task_count(table.rows * width, 1 << 15, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const auto rule = table.rule;
      for (int64_t piece = pieces * task / tasks; piece < pieces * (task + 1) / tasks; ++piece) {
        const int64_t row = piece / chunks, chunk = piece % chunks;
        const int64_t begin = chunk * kChunk, end = chunk + 1 < chunks ? begin + kChunk : width;
        const auto* g = table.x + row * table.x_stride;
        if (Config::ignores_zeros(rule) && end - begin == kChunk) update_nonzero(rule, g, row, begin);
        else rule(g, row, begin, end);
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
      if (!table->are_valid(threads)) return false;
      const int64_t work = table->nnz * table->width;
      total += work, largest = max(work, largest);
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
