// The product of two matrices that are compressed by row, where few terms share a position.
//
// Room for every term is then hardly more than the result needs, so no pass counts the entries. A task computes
// its rows in cache, and copies them out once the task before it has said where that one ends. Short rows are
// many and unpredictable, so their loops do not branch on the data.
#pragma once

#include <sched.h>

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the type Acc of all values. Indices have 32 bits, and there are at most 2^24 columns.
template <class Config>
struct ProductInOnePass {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = 8, kPlaceBits = 7, kShort = 1 << kPlaceBits, kTaskTerms = 1 << 13, kSampled = 64;
  using Ids = Vec<int32_t, kLanes>;

  struct Matrix {
    const int32_t *offsets, *ids;
    const Acc* values;
  };

  // In the order in which the launcher packs them.
  Matrix a, b;
  int64_t* term_offsets;
  int64_t *offsets, *ids;  // of the result; null for the call that plans
  Acc* values;
  int64_t rows, inner, columns, threads;

  struct Workspace {
    const Scratch<int32_t> ids, words;
    const Scratch<Acc> values, sums;
    const Scratch<uint64_t> bits;
    explicit Workspace(int64_t columns)
        : ids(kTaskTerms + kShort + columns), words(columns / 64 + 2), values(kTaskTerms + kShort + columns),
          sums(columns + 1), bits(columns / 32 + 4) {}
    bool has_failed() const { return !(ids.data && words.data && values.data && sums.data && bits.data); }
  };

  static SD_INLINE void store_ids(int32_t* to, Ids ids) { __builtin_memcpy(to, &ids, sizeof ids); }

  SD_INLINE void prefetch_after(int64_t p) const {
    const int64_t last = a.offsets[rows] - 1, q = b.offsets[a.ids[min(p + 8, last)]];
    __builtin_prefetch(b.offsets + a.ids[min(p + 16, last)]);
    __builtin_prefetch(b.ids + q), __builtin_prefetch(b.values + q);
  }

  // Each term's rank is the number of smaller keys, which vectors count.
  SD_INLINE int64_t short_row(int64_t row, int32_t* out_ids, Acc* out_values) const {
    int32_t keys[kShort + 2 * kLanes], ranks[kShort + 2 * kLanes], sorted[kShort];
    Acc terms[kShort + kLanes];
    const Ids lane{0, 1, 2, 3, 4, 5, 6, 7};
    int count = 0;
    for (int64_t p = a.offsets[row], last = b.offsets[inner] - kLanes; p < a.offsets[row + 1]; ++p) {
      prefetch_after(p);
      const Acc left = a.values[p];
      int64_t q = b.offsets[a.ids[p]];
      const int64_t end = b.offsets[a.ids[p] + 1];
      if (__builtin_expect(end > last, 0)) {
        for (; q < end; ++q, ++count) keys[count] = b.ids[q] << kPlaceBits | count, terms[count] = left * b.values[q];
        continue;
      }
      int at = count;
      count += end - q;
      do {
        store_ids(keys + at, load_bits<int32_t, kLanes>(b.ids + q) << kPlaceBits | (lane + at));
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) terms[at + i] = left * b.values[q + i];
      } while (at += kLanes, (q += kLanes) < end);
    }
    for (int first = 0; first < count; first += 2 * kLanes) {
      const Ids low = load_bits<int32_t, kLanes>(keys + first), high = load_bits<int32_t, kLanes>(keys + first + kLanes);
      Ids below_low{}, below_high{};
#pragma GCC unroll 2
      for (int i = 0; i < count; ++i) below_low -= keys[i] < low, below_high -= keys[i] < high;
      store_ids(ranks + first, below_low), store_ids(ranks + first + kLanes, below_high);
    }
    for (int i = 0; i < count; ++i) sorted[ranks[i]] = keys[i];
    int64_t k = -1;
    for (int i = 0, before = -1; i < count; ++i) {
      const int32_t id = sorted[i] >> kPlaceBits;
      const Acc term = terms[sorted[i] & (kShort - 1)];
      if (__builtin_expect(id == exchange(before, id), 0)) out_values[k] += term;
      else out_ids[++k] = id, out_values[k] = term;
    }
    return k + 1;
  }

  // Lists the set bits of the listed words, none of which is zero, and clears them.
  static SD_INLINE int64_t drain(uint64_t* bits, const int32_t* words, int64_t count, int32_t* found) {
    int64_t k = 0;
    for (int64_t i = 0; i < count; ++i) {
      uint64_t rest = exchange<uint64_t>(bits[words[i]], 0);
      const int64_t end = k + __builtin_popcountll(rest);
      do {  // most words have one bit or two
        found[k] = words[i] * 64 + __builtin_ctzll(rest), rest &= rest - 1;
        found[k + 1] = words[i] * 64 + __builtin_ctzll(rest | uint64_t(1) << 63), rest &= rest - 1;
      } while ((k += 2) < end);
      k = end;
    }
    return k;
  }

  // Two levels of bits give the columns in order.
  int64_t long_row(int64_t row, const Workspace& space, int32_t* out_ids, Acc* out_values) const {
    uint64_t *fine = space.bits.data, *coarse = fine + (columns >> 6) + 1;
    Acc* __restrict sum = space.sums.data;
    for (int64_t p = a.offsets[row]; p < a.offsets[row + 1]; ++p) {
      prefetch_after(p);
      const Acc left = a.values[p];
      for (int64_t q = b.offsets[a.ids[p]], end = b.offsets[a.ids[p] + 1]; q < end; ++q) {
        const uint64_t j = b.ids[q];
        sum[j] += left * b.values[q];
        fine[j >> 6] |= uint64_t(1) << (j & 63), coarse[j >> 12] |= uint64_t(1) << (j >> 6 & 63);
      }
    }
    int64_t words = 0;
    for (int64_t top = 0; top <= columns >> 12; ++top)
      for (uint64_t rest = exchange<uint64_t>(coarse[top], 0); rest; rest &= rest - 1)
        space.words.data[words++] = top * 64 + __builtin_ctzll(rest);
    const int64_t count = drain(fine, space.words.data, words, out_ids);
    for (int64_t k = 0; k < count; ++k) out_values[k] = exchange<Acc>(sum[out_ids[k]], 0);
    return count;
  }

  SD_INLINE int64_t multiply(int64_t row, const Workspace& space, int64_t at) const {
    const bool is_short = term_offsets[row + 1] - term_offsets[row] <= kShort;
    return is_short ? short_row(row, space.ids.data + at, space.values.data + at)
                    : long_row(row, space, space.ids.data + at, space.values.data + at);
  }

  // Fills `term_offsets`. Whether a sample of the rows has nearly as many entries as terms.
  bool plan() const {
    const int64_t tasks = task_count(a.offsets[rows], 1 << 14, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) {
        int64_t terms = 0;
        for (int64_t p = a.offsets[row]; p < a.offsets[row + 1]; ++p) terms += b.offsets[a.ids[p] + 1] - b.offsets[a.ids[p]];
        term_offsets[row + 1] = terms;
      }
    });
    int64_t longest = term_offsets[0] = 0, terms = 0, entries = 0;
    for (int64_t row = 0; row < rows; ++row) longest = max(longest, term_offsets[row + 1]), term_offsets[row + 1] += term_offsets[row];
    const Workspace space(columns);
    if (space.has_failed() || longest * 16 > term_offsets[rows]) return false;  // the threads could not share that row
    for (int64_t row = 0; row < rows; row += max<int64_t>(rows / kSampled, 1))
      terms += term_offsets[row + 1] - term_offsets[row], entries += multiply(row, space, 0);
    return 5 * entries >= 4 * terms;
  }

  // False if there is no memory.
  bool run() const {
    if (!offsets) return plan();
    const int64_t terms = term_offsets[rows], tasks = terms / kTaskTerms + 1;
    advise_huge_pages(ids, terms * sizeof *ids), advise_huge_pages(values, terms * sizeof *values);
    int64_t next = 0, finished = 0, total = offsets[0] = 0;
    parallel_for(threads, threads, [&](int64_t) {
      const ProductInOnePass self = *this;
      const Workspace space(columns);
      const auto first_row = [&](int64_t task) {
        return first_false(0, rows, [&](int64_t row) { return term_offsets[row] < task * kTaskTerms; });
      };
      for (int64_t task; !space.has_failed() && (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
        const int64_t first = first_row(task), end = first_row(task + 1);
        int64_t count = 0;
        for (int64_t row = first; row < end; ++row) offsets[row + 1] = count += self.multiply(row, space, count);
        while (__atomic_load_n(&finished, __ATOMIC_ACQUIRE) != task) sched_yield();
        const int64_t start = exchange(total, total + count);
        __atomic_store_n(&finished, task + 1, __ATOMIC_RELEASE);
        for (int64_t row = first; row < end; ++row) offsets[row + 1] += start;
#pragma omp simd
        for (int64_t k = 0; k < count; ++k) self.ids[start + k] = space.ids.data[k], self.values[start + k] = space.values.data[k];
      }
    });
    return finished == tasks;
  }
};

}  // namespace sd
