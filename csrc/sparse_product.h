// Products of two matrices that are compressed by row, on one dense row of workspace for each thread.
//
// A long row is cut into a fixed number of pieces, which are added up in order in one more row of workspace.
// So all threads share it, and no bit of the result depends on how many there are.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Left and Right (of the factors' indices), Output (of the result's indices) and Acc (of all values).
template <class Config>
struct SparseProduct {
  using Acc = typename Config::Acc;
  static constexpr int64_t kRowsPerTask = 32, kPieces = 32;
  enum Stage : int64_t {
    kCount,  // out.offsets[i + 1] = the entries of row i of a @ b
    kMultiply,  // out = a @ b, with sorted rows
    kCheck,  // out.offsets[0] = the number of terms, or -1 if an index that the product would read is bad
    kQuery,  // as kCount and kMultiply on one thread, into room for every term; it needs no workspace
    kSample,  // out.values = a @ transpose(b) at the entries of out
  };

  template <class Index>
  struct Matrix {
    Index *offsets, *ids;
    Acc* values;
  };

  // In the order in which the launcher packs them.
  Matrix<typename Config::Left> a;
  Matrix<typename Config::Right> b;
  Matrix<typename Config::Output> out;
  // Zeroed. For each thread, and once more if a row has `long_row` entries: `columns` sums, and marks_of's marks.
  Acc* sums;
  uint64_t* marks;
  int64_t rows, columns, long_row;
  Stage stage;
  int64_t threads, a_count, b_rows, b_count;  // the last three for kCheck

  Acc* sums_of(int64_t thread) const { return sums + thread * columns; }

  uint64_t* marks_of(int64_t thread) const { return marks + thread * (stage == kMultiply ? columns / 32 + 64 : columns); }

  // Of the matrix whose entries are shared out.
  SD_INLINE int64_t start_of(int64_t row) const { return stage == kSample ? out.offsets[row] : a.offsets[row]; }

  SD_INLINE bool is_long(int64_t row) const { return start_of(row + 1) - start_of(row) >= long_row; }

  int64_t start_of_piece(int64_t row, int64_t piece) const {
    return start_of(row) + (start_of(row + 1) - start_of(row)) * piece / kPieces;
  }

  template <class Visit>
  SD_INLINE void for_each_term(int64_t begin, int64_t end, const Visit& visit) const {
    for (int64_t p = begin; p < end; ++p)
      for (int64_t q = b.offsets[a.ids[p]], q_end = b.offsets[a.ids[p] + 1]; q < q_end; ++q) visit(p, q);
  }

  void count(int64_t row, uint64_t* last_seen) const {
    int64_t entries = 0;
    for_each_term(a.offsets[row], a.offsets[row + 1], [&](int64_t, int64_t q) {
      entries += exchange<uint64_t>(last_seen[b.ids[q]], row + 1) <= uint64_t(row);
    });
    out.offsets[row + 1] = entries;
  }

  template <class Visit>
  static SD_INLINE void drain(uint64_t* level, int64_t word, const Visit& visit) {
    for (uint64_t bits = exchange<uint64_t>(level[word], 0); bits; bits &= bits - 1) visit(word * 64 + __builtin_ctzll(bits));
  }

  // Three levels of bits give the columns in order, without a sort or a scan of the whole row.
  void multiply(int64_t row, Acc* sum, uint64_t* fine) const {
    uint64_t *middle = fine + (columns >> 6) + 1, *coarse = middle + (columns >> 12) + 1;
    for_each_term(a.offsets[row], a.offsets[row + 1], [&](int64_t p, int64_t q) {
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

  // Calls visit(range, begin, end) for kPieces ranges of the words in a row of bits.
  template <class Visit>
  void for_each_range(const Visit& visit) const {
    const int64_t words = (columns + 63) / 64;
    parallel_for(kPieces, threads, [&](int64_t range) {
      visit(range, words * range / kPieces, words * (range + 1) / kPieces);
    });
  }

  // Into the spare row of workspace.
  void add_pieces(int64_t row, int64_t first_piece, int64_t pieces) const {
    parallel_for(pieces, threads, [&](int64_t i) {
      const SparseProduct self = *this;
      uint64_t* bits = marks_of(i);
      Acc* sum = stage == kMultiply ? sums_of(i) : nullptr;
      const int64_t piece = first_piece + i;
      self.for_each_term(start_of_piece(row, piece), start_of_piece(row, piece + 1), [&](int64_t p, int64_t q) {
        const uint64_t j = self.b.ids[q];
        bits[j >> 6] |= uint64_t(1) << (j & 63);
        if (sum) sum[j] += self.a.values[p] * self.b.values[q];
      });
    });
    for_each_range([&](int64_t, int64_t begin, int64_t end) {
      for (int64_t i = 0; i < pieces; ++i) {
        for (int64_t word = begin; word < end; ++word) {
          marks_of(threads)[word] |= marks_of(i)[word];
          if (stage == kCount) marks_of(i)[word] = 0;
          else drain(marks_of(i), word, [&](int64_t j) { sums_of(threads)[j] += exchange<Acc>(sums_of(i)[j], 0); });
        }
      }
    });
  }

  void count_or_multiply_long(int64_t row) const {
    for (int64_t piece = 0; piece < kPieces; piece += threads) add_pieces(row, piece, min(threads, kPieces - piece));
    uint64_t* bits = marks_of(threads);
    int64_t starts[kPieces], entries = 0;
    for_each_range([&](int64_t range, int64_t begin, int64_t end) {
      int64_t found = 0;
      for (int64_t word = begin; word < end; ++word) found += __builtin_popcountll(bits[word]);
      starts[range] = found;
    });
    for (int64_t& start : starts) entries += exchange(start, entries);
    if (stage == kCount) {
      out.offsets[row + 1] = entries;
      std::memset(bits, 0, (columns + 63) / 64 * sizeof *bits);
      return;
    }
    for_each_range([&](int64_t range, int64_t begin, int64_t end) {
      for (int64_t word = begin, k = out.offsets[row] + starts[range]; word < end; ++word)
        drain(bits, word, [&](int64_t j) { out.ids[k] = j, out.values[k++] = exchange<Acc>(sums_of(threads)[j], 0); });
    });
  }

  // A mark tells an absent entry of `a`, which must not meet an infinity of `b`.
  void spread(int64_t row, Acc* dense, uint64_t* last_seen) const {
    const uint64_t mark = row + 1;
    for (int64_t p = a.offsets[row]; p < a.offsets[row + 1]; ++p) {
      const int64_t j = a.ids[p];
      dense[j] = a.values[p] + (exchange(last_seen[j], mark) == mark ? dense[j] : 0);
    }
  }

  void sample(int64_t row, int64_t begin, int64_t end, const Acc* dense, const uint64_t* last_seen) const {
    const uint64_t mark = row + 1;
    for (int64_t k = begin; k < end; ++k) {
      Acc dot = 0;
      for (int64_t q = b.offsets[out.ids[k]]; q < b.offsets[out.ids[k] + 1]; ++q)
        if (last_seen[b.ids[q]] == mark) dot += dense[b.ids[q]] * b.values[q];
      out.values[k] = dot;
    }
  }

  void run_short(int64_t row, int64_t thread) const {
    if (stage == kCount) return count(row, marks_of(thread));
    if (stage == kMultiply) return multiply(row, sums_of(thread), marks_of(thread));
    spread(row, sums_of(thread), marks_of(thread));
    sample(row, out.offsets[row], out.offsets[row + 1], sums_of(thread), marks_of(thread));
  }

  void run_long(int64_t row) const {
    if (stage != kSample) return count_or_multiply_long(row);
    spread(row, sums, marks);
    parallel_for(kPieces, threads, [&](int64_t piece) {
      sample(row, start_of_piece(row, piece), start_of_piece(row, piece + 1), sums, marks);
    });
  }

  template <class Index>
  static bool is_valid(const Matrix<Index>& m, int64_t row, int64_t count, int64_t bound) {
    const int64_t begin = m.offsets[row], end = m.offsets[row + 1];
    if (begin < 0 || end < begin || end > count) return false;
    std::make_unsigned_t<Index> most = 0;
    for (int64_t k = begin; k < end; ++k) most = max<decltype(most)>(most, m.ids[k]);
    return begin == end || (Index(most) >= 0 && int64_t(most) < bound);
  }

  int64_t checked_terms() const {
    if (a.offsets[0] != 0 || a.offsets[rows] != a_count) return -1;
    for (int64_t row = 0; row < rows; ++row)
      if (!is_valid(a, row, a_count, b_rows)) return -1;
    int64_t terms = 0;
    for (int64_t p = 0; p < a_count; ++p) {
      if (!is_valid(b, a.ids[p], b_count, columns)) return -1;
      terms += b.offsets[a.ids[p] + 1] - b.offsets[a.ids[p]];
    }
    return terms;
  }

  // A bit tells whether a sum has begun, so that only the bits need be zeroed.
  void query() const {
    const int64_t words = (columns >> 6) + 1;
    const Scratch<uint64_t> bits(words + (words >> 6) + 1);
    Acc* sum = static_cast<Acc*>(__builtin_malloc((columns + 1) * sizeof(Acc)));
    uint64_t *fine = bits.data, *coarse = fine + words;
    int64_t k = out.offsets[0] = sum && !bits.has_failed ? 0 : -1;
    for (int64_t row = 0; row < rows && k >= 0; out.offsets[++row] = k) {
      for_each_term(a.offsets[row], a.offsets[row + 1], [&](int64_t p, int64_t q) {
        const uint64_t j = b.ids[q], bit = uint64_t(1) << (j & 63);
        const Acc term = a.values[p] * b.values[q];
        sum[j] = fine[j >> 6] & bit ? sum[j] + term : term;
        fine[j >> 6] |= bit;
        coarse[j >> 12] |= uint64_t(1) << (j >> 6 & 63);
      });
      for (int64_t top = 0; top <= words >> 6; ++top)
        drain(coarse, top, [&](int64_t f) { drain(fine, f, [&](int64_t j) { out.ids[k] = j, out.values[k++] = sum[j]; }); });
    }
    __builtin_free(sum);
  }

  void run() const {
    if (stage == kCheck) return void(out.offsets[0] = checked_terms());
    if (stage == kQuery) return query();
    if (stage == kMultiply) {
      advise_huge_pages(out.ids, out.offsets[rows] * sizeof *out.ids);
      advise_huge_pages(out.values, out.offsets[rows] * sizeof *out.values);
    }
    // First, as they need the marks to be zero. A step of `long_row` entries can skip none of them.
    for (int64_t k = long_row - 1; k < start_of(rows); k += long_row) {
      const int64_t row = first_false(0, rows, [&](int64_t i) { return start_of(i + 1) <= k; });
      if (is_long(row) && k - long_row < start_of(row)) run_long(row);
    }
    int64_t next = 0;
    parallel_for(threads, threads, [&](int64_t thread) {
      const SparseProduct self = *this;
      for (int64_t first; (first = __atomic_fetch_add(&next, kRowsPerTask, __ATOMIC_RELAXED)) < rows;) {
        for (int64_t row = first; row < min(first + kRowsPerTask, rows); ++row)
          if (!self.is_long(row)) self.run_short(row, thread);
      }
    });
  }
};

}  // namespace sd
