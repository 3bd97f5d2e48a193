// Products of two matrices that are compressed by row, on one dense row of workspace for each thread.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Index, Output (of the result's indices) and Acc (of all values).
template <class Config>
struct SparseProduct {
  using Acc = typename Config::Acc;
  static constexpr int64_t kRowsPerTask = 32;
  enum Stage : int64_t {
    kCount,  // out.offsets[i + 1] = the entries of row i of a @ b
    kMultiply,  // out = a @ b, with sorted rows
    kSample,  // out.values = a @ transpose(b) at the entries of out
  };

  template <class Index>
  struct Matrix {
    Index *offsets, *ids;
    Acc* values;
  };

  // In the order in which the launcher packs them.
  Matrix<typename Config::Index> a, b;
  Matrix<typename Config::Output> out;
  // Zeroed. For each thread, `columns` sums; and `columns` marks to count, or `columns` / 32 + 64 to multiply.
  Acc* sums;
  uint64_t* marks;
  int64_t rows, columns;
  Stage stage;
  int64_t threads;

  template <class Visit>
  SD_INLINE void for_each_term(int64_t row, const Visit& visit) const {
    for (int64_t p = a.offsets[row], p_end = a.offsets[row + 1]; p < p_end; ++p)
      for (int64_t q = b.offsets[a.ids[p]], q_end = b.offsets[a.ids[p] + 1]; q < q_end; ++q) visit(p, q);
  }

  void count(int64_t row, uint64_t* last_seen) const {
    int64_t entries = 0;
    for_each_term(row, [&](int64_t, int64_t q) { entries += exchange<uint64_t>(last_seen[b.ids[q]], row + 1) <= uint64_t(row); });
    out.offsets[row + 1] = entries;
  }

  template <class Visit>
  static SD_INLINE void drain(uint64_t* level, int64_t word, const Visit& visit) {
    for (uint64_t bits = exchange<uint64_t>(level[word], 0); bits; bits &= bits - 1) visit(word * 64 + __builtin_ctzll(bits));
  }

  // Three levels of bits give the columns in order, without a sort or a scan of the whole row.
  void multiply(int64_t row, Acc* sum, uint64_t* fine) const {
    uint64_t *middle = fine + (columns >> 6) + 1, *coarse = middle + (columns >> 12) + 1;
    for_each_term(row, [&](int64_t p, int64_t q) {
      const uint64_t j = b.ids[q];
      sum[j] += a.values[p] * b.values[q];
      fine[j >> 6] |= uint64_t(1) << (j & 63);
      middle[j >> 12] |= uint64_t(1) << (j >> 6 & 63);
      coarse[j >> 18] |= uint64_t(1) << (j >> 12 & 63);
    });
    int64_t k = out.offsets[row];
    for (int64_t top = 0; k < out.offsets[row + 1]; ++top)
      drain(coarse, top, [&](int64_t m) {
        drain(middle, m, [&](int64_t f) {
          drain(fine, f, [&](int64_t j) { out.ids[k] = j, out.values[k++] = exchange<Acc>(sum[j], 0); });
        });
      });
  }

  // A mark tells an absent entry of `a`, which must not meet an infinity of `b`.
  void sample(int64_t row, Acc* dense, uint64_t* last_seen) const {
    const uint64_t mark = row + 1;
    for (int64_t p = a.offsets[row]; p < a.offsets[row + 1]; ++p) {
      const int64_t j = a.ids[p];
      dense[j] = a.values[p] + (exchange(last_seen[j], mark) == mark ? dense[j] : 0);
    }
    for (int64_t k = out.offsets[row]; k < out.offsets[row + 1]; ++k) {
      Acc dot = 0;
      for (int64_t q = b.offsets[out.ids[k]]; q < b.offsets[out.ids[k] + 1]; ++q)
        if (last_seen[b.ids[q]] == mark) dot += dense[b.ids[q]] * b.values[q];
      out.values[k] = dot;
    }
  }

  void run() const {
    if (stage == kMultiply) {
      advise_huge_pages(out.ids, out.offsets[rows] * sizeof *out.ids);
      advise_huge_pages(out.values, out.offsets[rows] * sizeof *out.values);
    }
    int64_t next = 0;
    parallel_for(threads, threads, [&](int64_t thread) {
      const SparseProduct self = *this;
      uint64_t* own = marks + thread * (stage == kMultiply ? columns / 32 + 64 : columns);
      for (int64_t first; (first = __atomic_fetch_add(&next, kRowsPerTask, __ATOMIC_RELAXED)) < rows;) {
        for (int64_t row = first; row < min(first + kRowsPerTask, rows); ++row) {
          if (stage == kCount) self.count(row, own);
          else if (stage == kMultiply) self.multiply(row, sums + thread * columns, own);
          else self.sample(row, sums + thread * columns, own);
        }
      }
    });
  }
};

}  // namespace sd
