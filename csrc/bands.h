// A product with a vector, for a matrix such as a stencil, in which most rows are the one before them moved
// right by one. A band of such rows is summed side by side, and reads x in whole vectors. Offsets are
// checked as they are read, as ids are.
#pragma once

#include "segment_sums.h"

namespace sd {

template <class Config>
struct Bands {
  using Sums = SegmentSums<Config>;
  using Acc = typename Config::Acc;
  static constexpr bool kApply = Sums::kTile == 1 && Sums::kIndexed && Sums::kWeighted && !Sums::kOrdered;
  static constexpr int kRows = 8, kLongest = 32;
  using Offset = std::make_unsigned_t<typename Config::Offset>;
  // The compiler would keep a vector that is wider than a register in memory.
  static constexpr int kLanes = kRows * sizeof(Acc) < __BIGGEST_ALIGNMENT__ ? kRows : __BIGGEST_ALIGNMENT__ / sizeof(Acc);
  using Column = Vec<Acc, kLanes>;

  const Sums s;

  // Whether the rows from `row` on are a band, with `length` entries in each.
  SD_INLINE bool is_band(int64_t row, int64_t length) const {
    using Bits = std::make_unsigned_t<typename Config::Index>;
    const auto lengths = load_bits<Offset, kRows>(s.offsets + row + 1) - load_bits<Offset, kRows>(s.offsets + row);
    const int64_t begin = s.offsets[row];
    if (any_lane<Offset, kRows>(lengths ^ Offset(length)) || begin < 0 || begin > s.nnz - kRows * length) return false;
    Vec<Bits, kRows> steps{};
#pragma GCC unroll 9
    for (int64_t i = 0; i < length; ++i) {
      const auto* ids = s.index + begin + min(i * kRows, (kRows - 1) * length - kRows);
      steps |= (load_bits<Bits, kRows>(ids + length) - load_bits<Bits, kRows>(ids)) ^ 1;
    }
    return !any_lane<Bits, kRows>(steps);
  }

  // The length of the bands in most of a few samples, or 0.
  int64_t usual_length() const {
    if (s.rows < 8 * kRows || s.x_rows < kRows) return 0;
    constexpr int kSamples = 7;
    const auto sample = [&](int i) { return (s.rows - kRows) * (i * 389 % 1024) / 1024; };
    for (int first = 1; 2 * first <= kSamples; ++first) {
      const int64_t length = Offset(s.offsets[sample(first) + 1]) - Offset(s.offsets[sample(first)]);
      int bands = 0;
      for (int i = 1; 2 <= length && length <= kLongest && i <= kSamples; ++i) bands += is_band(sample(i), length);
      if (2 * bands > kSamples) return length;
    }
    return 0;
  }

  // The i-th weight of kLanes rows. With a length that is known here, shuffles take it from whole vectors.
  template <int kLength>
  SD_INLINE Column weights_of(const typename Config::Weight* first, int64_t length, int i) const {
#if defined(__AVX512F__) && !defined(__clang__)
    if constexpr (kLength > 0) {
      using Lane = std::conditional_t<sizeof(Acc) == 4, int32_t, int64_t>;
      const auto at = Vec<Lane, kRows>{0, 1, 2, 3, 4, 5, 6, 7} * kLength + i;
      const auto part = [&](int v) SD_INLINE_LAMBDA { return load<Acc, kRows>(first + min(v, kLength - 1) * kRows); };
      Column column{};
#pragma GCC unroll 9
      for (int v = 0; v < kLength; v += 2) column = at >= v * kRows ? __builtin_shuffle(part(v), part(v + 1), at) : column;
      return column;
    }
#endif
    const auto w = [&](int row) SD_INLINE_LAMBDA { return load_one<Acc>(first + row * length + i); };
    if constexpr (kLanes == 8) return Column{w(0), w(1), w(2), w(3), w(4), w(5), w(6), w(7)};
    else if constexpr (kLanes == 4) return Column{w(0), w(1), w(2), w(3)};
    else return Column{w(0), w(1)};
  }

  template <int kLength, class Emit>
  SD_INLINE void sum_rows(int64_t any_length, int64_t first_row, int64_t end_row, const Emit& emit) const {
    const int64_t length = kLength ? kLength : any_length;
    for (int64_t row = first_row; row < end_row; row += kRows) {
      if (row + kRows > s.rows || !is_band(row, length)) {
        for (int64_t i = row; i < min(row + kRows, s.rows); ++i) emit(i, sum_of(i));
        continue;
      }
      const int64_t begin = s.offsets[row];
      Column sums[kRows / kLanes]{};
#pragma GCC unroll 9
      for (int i = 0; i < length; ++i) {
        int64_t id = s.index[begin + i];
        if (__builtin_expect(uint64_t(id) > uint64_t(s.x_rows - kRows), 0)) id = s.refuse();
#pragma GCC unroll 4
        for (int at = 0; at < kRows; at += kLanes)
          sums[at / kLanes] += weights_of<kLength>(s.weights + begin + at * length, length, i) * load<Acc, kLanes>(s.x + id + at);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) emit(row + i, typename Sums::V{sums[i / kLanes][i % kLanes]});
    }
  }

  // In blocks, to keep the rounding error of a long row small.
  SD_INLINE typename Sums::V sum_of(int64_t row) const {
    const int64_t begin = s.offsets[row], end = s.offsets[row + 1];
    if (begin < 0 || end < begin || end > s.nnz) return typename Sums::V{Acc(s.refuse())};
    Acc sum = 0;
    for (int64_t k = begin; k < end; k += Config::kBlock) sum += s.sum_column(k, min(k + Config::kBlock, end));
    return typename Sums::V{sum};
  }

  // Bands start at fixed rows, so that no bit depends on the threads.
  template <class Epilogue>
  void run(int64_t length, const Epilogue& shared) const {
    const int64_t bands = (s.rows + kRows - 1) / kRows, tasks = task_count(s.nnz, 1 << 14, s.threads);
    parallel_for(tasks, s.threads, [&](int64_t task) {
      const Bands self = *this;
      const Epilogue epilogue = shared;
      const auto emit = [&](int64_t row, auto sum) SD_INLINE_LAMBDA { epilogue(sum, row, 0, 1); };
      const int64_t first = bands * task / tasks * kRows, end = bands * (task + 1) / tasks * kRows;
      // Those of the usual stencils in two and three dimensions.
      if (length == 5) self.template sum_rows<5>(length, first, end, emit);
      else if (length == 7) self.template sum_rows<7>(length, first, end, emit);
      else self.template sum_rows<0>(length, first, end, emit);
    });
  }
};

}  // namespace sd
