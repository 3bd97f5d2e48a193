// Pools bags of rows from many tables, each straight into its place in an output. Indices are checked as they
// are read.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Input and Acc, and the constants kLanes and kSkipped.
template <class Config>
struct LookUp {
  using Input = typename Config::Input;
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes;
  static constexpr int64_t kAhead = 16;  // ids between a prefetch and its use
  static constexpr int64_t kBagsOfTask = 128, kWorkOfTask = 1 << 15, kBytesAhead = 1 << 13;
  enum Mode : int64_t { kRows, kSum, kMean, kMax };  // kRows gives even the padding row

  static SD_INLINE int64_t index_at(const void* list, int64_t at, int64_t bytes) {
    return bytes == 8 ? static_cast<const int64_t*>(list)[at] : static_cast<const int32_t*>(list)[at];
  }

  // In the order of `fields_of`.
  struct Feature {
    const Input* table;
    int64_t table_stride, rows, width;
    const void* ids;
    int64_t id_stride, id_gap, id_bytes;  // the launcher leaves no gaps between bags
    const void* offsets;
    int64_t offset_stride, offset_bytes;  // 0 bytes if each bag has `bag_size` ids
    const Acc* weights;
    int64_t weight_stride, offset_count, bag_size, bags, nnz, first, mode, padding;
    Input* out;
    int64_t out_stride;
    int64_t* winners;

    SD_INLINE int64_t id_at(int64_t k) const { return index_at(ids, k * id_stride, id_bytes); }

    // Another thread may have changed an id since it was checked.
    SD_INLINE const Input* row_of(int64_t id) const { return table + min<uint64_t>(id, rows - 1) * table_stride; }

    SD_INLINE int64_t start_of(int64_t bag) const {
      if (!offset_bytes) return bag * bag_size;
      return bag < offset_count ? index_at(offsets, bag * offset_stride, offset_bytes) : offset_count ? nnz : 0;
    }

    SD_INLINE void prefetch(const Input* row) const {
      const int64_t bytes = min<int64_t>(width * sizeof(Input), 512);
      for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(reinterpret_cast<const char*>(row) + at);
    }

    SD_INLINE void prefetch_row(int64_t k) const { prefetch(row_of(id_at(k))); }
  };

  // In the order in which the launcher packs them.
  const Feature* features;
  int64_t *kept_ids, *kept_bags;  // null if backward will not run
  Acc* scales;
  int64_t count, threads;

  // Columns from `column` on, in tiles of so many vectors and then of ever fewer. `last` limits the prefetches.
  template <int kVectors, int N>
  static SD_INLINE void sum_columns(const Feature& f, int64_t begin, int64_t end, int64_t last, Acc divisor,
                                    Input* out, int64_t column) {
    for (; column + kVectors * N <= f.width; column += kVectors * N) {
      Vec<Acc, N> sums[kVectors] = {};
      for (int64_t k = begin; k < end; ++k) {
        if (!column && k + kAhead < last) f.prefetch_row(k + kAhead);
        const int64_t id = f.id_at(k);
        if (id == f.padding) continue;
        const Input* row = f.row_of(id) + column;
        const Acc weight = f.weights ? f.weights[k * f.weight_stride] : 1;
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[v] += weight * load<Acc, N>(row + v * N);
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) store(out + column + v * N, divisor == 1 ? sums[v] : sums[v] / divisor);
    }
    if (column == f.width) return;
    if constexpr (kVectors > 1) sum_columns<kVectors / 2, N>(f, begin, end, last, divisor, out, column);
    else if constexpr (N > 1) sum_columns<1, (N > 4 ? 4 : 1)>(f, begin, end, last, divisor, out, column);
  }

  // The first of equal elements wins, and a NaN beats any number.
  template <int N>
  static void max_columns(const Feature& f, int64_t bag, int64_t begin, int64_t end, int64_t column) {
    using Places = Vec<std::conditional_t<sizeof(Acc) == 8, int64_t, int32_t>, N>;
    for (; column + N <= f.width; column += N) {
      Vec<Acc, N> best{};
      Places place = Places{} - 1;
      for (int64_t k = begin; k < end; ++k) {
        const int64_t id = f.id_at(k);
        if (id == f.padding) continue;
        const auto x = load<Acc, N>(f.row_of(id) + column);
        const Places wins = (place < 0) | (x > best) | ((x != x) & (best == best));
        best = wins ? x : best, place = wins ? Places{} + int32_t(k - begin) : place;
      }
      store(f.out + bag * f.out_stride + column, best);
      for (int i = 0; f.winners && i < N; ++i)
        f.winners[bag * f.width + column + i] = place[i] < 0 ? -1 : begin + place[i];
    }
    if constexpr (N > 1) max_columns<1>(f, bag, begin, end, column);
  }

  static SD_INLINE void copy_row(const Feature& f, const Input* row, Input* out) {
    constexpr int64_t kStep = kLanes * sizeof(Acc) / sizeof(Input);
    int64_t column = 0;
    for (; column + kStep <= f.width; column += kStep) std::memcpy(out + column, row + column, kStep * sizeof *out);
    if (column < f.width) std::memcpy(out + column, row + column, (f.width - column) * sizeof *out);
  }

  // The commonest case, of one id in each bag. All rows are asked for before any is copied, so that the misses
  // overlap. False, for `pool` to go on, if the bags are otherwise or an index is bad.
  bool copy_single_rows(const Feature f, int64_t first_bag, int64_t end_bag) const {
    if (f.nnz != f.bags || f.weights || f.mode == kMax || (f.padding >= 0 && f.mode != kRows)) return false;
    const int64_t step = min<int64_t>(max<int64_t>(kBytesAhead / (f.width * sizeof(Input) + 1), 1), kBagsOfTask);
    const Input* rows[kBagsOfTask];
    for (int64_t start = first_bag; start < end_bag; start += step) {
      const int64_t end = min(start + step, end_bag);
      for (int64_t k = start; k < end; ++k) {
        const int64_t id = f.id_at(k);
        if (uint64_t(id) >= uint64_t(f.rows) || f.start_of(k) != k) return false;
        f.prefetch(rows[k - start] = f.table + id * f.table_stride);
        if (kept_ids) kept_ids[f.first + k] = id != f.padding ? id : Config::kSkipped, kept_bags[f.first + k] = k;
        if (scales) scales[f.first + k] = 1;
      }
      for (int64_t k = start; k < end; ++k) {
        if (k + 8 < end_bag) f.prefetch(f.out + (k + 8) * f.out_stride);
        copy_row(f, rows[k - start], f.out + k * f.out_stride);
      }
    }
    return f.start_of(end_bag) == end_bag;
  }

  // Whether the indices of these bags are good.
  bool pool(const Feature f, int64_t first_bag, int64_t end_bag) const {
    int64_t begin = f.start_of(first_bag);
    const int64_t last = f.start_of(end_bag);
    if (begin < 0 || last < begin || last > f.nnz || (!first_bag && begin)) return false;
    // The last task also has the ids that are in no bag.
    const int64_t checked = end_bag == f.bags ? f.nnz : last;
    for (int64_t k = begin; k < checked; ++k) {
      const int64_t id = f.id_at(k);
      if (uint64_t(id) >= uint64_t(f.rows)) return false;
      if (k < begin + kAhead) f.prefetch_row(k);
      if (kept_ids) kept_ids[f.first + k] = k < last && id != f.padding ? id : Config::kSkipped;
    }
    for (int64_t k = last; kept_ids && k < checked; ++k) {
      kept_bags[f.first + k] = 0;
      if (scales) scales[f.first + k] = 0;
    }
    for (int64_t bag = first_bag, end; bag < end_bag; ++bag, begin = end) {
      end = f.start_of(bag + 1);
      if (end < begin || end > last) return false;
      Input* out = f.out + bag * f.out_stride;
      int64_t size = f.mode == kMean ? end - begin : 1;
      if (f.mode == kMean && f.padding >= 0)
        for (int64_t k = begin; k < end; ++k) size -= f.id_at(k) == f.padding;
      const Acc divisor = max<int64_t>(size, 1);
      if (f.mode == kMax) {
        max_columns<kLanes>(f, bag, begin, end, 0);
      } else if (end == begin + 1 && !f.weights && (f.mode == kRows || f.id_at(begin) != f.padding)) {
        if (begin + kAhead < last) f.prefetch_row(begin + kAhead);
        copy_row(f, f.row_of(f.id_at(begin)), out);
      } else {
        sum_columns<8, kLanes>(f, begin, end, last, divisor, out, 0);
      }
      for (int64_t k = begin; kept_ids && k < end; ++k) {
        kept_bags[f.first + k] = bag;
        if (scales) scales[f.first + k] = f.weights ? f.weights[k * f.weight_stride] : 1 / divisor;
      }
    }
    return true;
  }

  // False if an index is bad.
  bool run() const {
    int64_t work = 0, ids = 0, bags = 0, most_bags = 1, most_work = 0;
    for (const Feature* f = features; f < features + count; ++f) {
      const int64_t own = (f->nnz + f->bags) * f->width;
      work += own, ids += f->nnz, bags += f->bags;
      most_bags = max(most_bags, f->bags), most_work = max(most_work, own);
    }
    const int64_t shares = min(most_bags, max<int64_t>(max(most_bags / kBagsOfTask, most_work / kWorkOfTask), 1));
    // With short bags the output is most of the traffic, so its rows are finished together. With long ones the
    // tables are, so each stays in the cache.
    const bool by_bags = ids < 4 * bags;
    bool valid = true;
    parallel_for(shares * count, work < 2 * kWorkOfTask ? 1 : threads, [&](int64_t task) {
      const Feature& f = features[by_bags ? task % count : task / shares];
      const int64_t share = by_bags ? task / count : task % shares;
      const int64_t first_bag = f.bags * share / shares, end_bag = f.bags * (share + 1) / shares;
      if ((first_bag == end_bag && share < shares - 1) || copy_single_rows(f, first_bag, end_bag)) return;
      if (!pool(f, first_bag, end_bag)) __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
    });
    return valid;
  }
};

}  // namespace sd
