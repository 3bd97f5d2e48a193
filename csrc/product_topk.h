// The k greatest or least elements in each row of a product of two matrices that are compressed by row.
//
// A row is summed in one dense row of workspace, and only its best k leave that. Absent entries count as zeros,
// NaN is the greatest value, and of equal ones the first column wins.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Index (of the factors' indices) and Acc (of all values).
template <class Config>
struct ProductTopk {
  using Acc = typename Config::Acc;
  using Index = typename Config::Index;
  static constexpr int64_t kRowsPerTask = 4;
  static constexpr int kLanes = __BIGGEST_ALIGNMENT__ / sizeof(Acc), kScanned = 2 * kLanes;
  using Wide = Vec<Acc, kLanes>;
  using Bits = std::conditional_t<sizeof(Acc) == 4, int32_t, int64_t>;

  struct Matrix {
    const Index *offsets, *ids;
    const Acc* values;
  };

  // In the order in which the launcher packs them.
  Matrix a, b;
  Acc* best;
  int64_t* best_columns;
  Acc* sums;  // zeroed; `columns` for each thread
  int64_t rows, columns, k, largest, threads;

  // A heap in the row of the result, with the worst of its members on top.
  template <bool kLargest>
  struct Selection {
    Acc* values;
    int64_t* ids;
    int64_t k, count = 0;

    static SD_INLINE bool beats(Acc x, int64_t i, Acc y, int64_t j) {
      if (x != x || y != y) return x != x && y != y ? i < j : (x != x) == kLargest;
      return x == y ? i < j : (x > y) == kLargest;
    }

    // False only for a value that cannot enter, and for zero.
    template <class T>
    static SD_INLINE auto may_enter(T x, Acc worst) { return (x != 0) & ((kLargest ? x < worst : x > worst) == 0); }

    Acc worst() const { return count == k ? values[0] : Acc(kLargest ? -__builtin_inf() : __builtin_inf()); }

    void sink(Acc x, int64_t j, int64_t size) {
      int64_t at = 0;
      for (int64_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && beats(values[child], ids[child], values[child + 1], ids[child + 1]);
        if (!beats(x, j, values[child], ids[child])) break;
        values[at] = values[child], ids[at] = ids[child];
      }
      values[at] = x, ids[at] = j;
    }

    bool offer(Acc x, int64_t j) {
      if (count == k) return beats(x, j, values[0], ids[0]) && (sink(x, j, k), true);
      int64_t at = count++;
      for (int64_t parent; at && (parent = (at - 1) / 2, beats(values[parent], ids[parent], x, j)); at = parent)
        values[at] = values[parent], ids[at] = ids[parent];
      values[at] = x, ids[at] = j;
      return true;
    }

    void sort() {
      for (int64_t size = k - 1; size > 0; --size) sink(exchange(values[size], values[0]), exchange(ids[size], ids[0]), size);
    }
  };

  template <class Visit>
  SD_INLINE void for_each_term(int64_t row, const Visit& visit) const {
    for (int64_t p = a.offsets[row]; p < a.offsets[row + 1]; ++p) {
      const Acc left = a.values[p];
      for (int64_t q = b.offsets[a.ids[p]], end = b.offsets[a.ids[p] + 1]; q < end; ++q) visit(left, q);
    }
  }

  template <bool kLargest>
  void select(int64_t row, Acc* __restrict sum) const {
    Selection<kLargest> chosen{best + row * k, best_columns + row * k, k};
    int64_t terms = 0;
    for_each_term(row, [&](Acc left, int64_t q) { sum[b.ids[q]] += left * b.values[q], ++terms; });
    for (int64_t j = 0; j < columns && chosen.count < k; ++j)
      if (sum[j] == 0) chosen.offer(0, j);
    Acc worst = chosen.worst();
    auto take = [&](int64_t j) {
      const Acc x = exchange<Acc>(sum[j], 0);
      if (chosen.may_enter(x, worst) && chosen.offer(x, j)) worst = chosen.worst();
    };
    if (terms * 16 < columns) {
      for_each_term(row, [&](Acc, int64_t q) { take(b.ids[q]); });
    } else {  // vectors pass over the whole row sooner than the terms can be visited again
      int64_t j = 0;
      for (; j + kScanned <= columns; j += kScanned) {
        Vec<Bits, kLanes> any{};
#pragma GCC unroll 4
        for (int i = 0; i < kScanned; i += kLanes) any |= chosen.may_enter(load<Acc, kLanes>(sum + j + i), worst);
        if (__builtin_expect(any_lane<Bits, kLanes>(any), 0))
          for (int i = 0; i < kScanned; ++i)
            if (chosen.may_enter(sum[j + i], worst)) take(j + i);
#pragma GCC unroll 4
        for (int i = 0; i < kScanned; i += kLanes) store(sum + j + i, Wide{});
      }
      for (; j < columns; ++j) take(j);
    }
    chosen.sort();
  }

  void run() const {
    int64_t next = 0;
    parallel_for(threads, threads, [&](int64_t thread) {
      const ProductTopk self = *this;
      for (int64_t first; (first = __atomic_fetch_add(&next, kRowsPerTask, __ATOMIC_RELAXED)) < rows;)
        for (int64_t row = first; row < min(first + kRowsPerTask, rows); ++row)
          largest ? self.select<true>(row, sums + thread * columns) : self.select<false>(row, sums + thread * columns);
    });
  }
};

}  // namespace sd
