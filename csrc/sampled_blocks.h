// The blocks of p.T @ q that a pattern stores. See Note [Panels].
#pragma once

#include "panels.h"

namespace sd {

// Config names the types Offset, Index, P, Q and Acc, and the constants kLanes, kVectors, kRows, which divides
// a block's height, and kSingle, for 1 x 1 blocks.
template <class Config>
struct SampledBlocks {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes, kRows = Config::kRows, kWidth = kLanes * Config::kVectors;
  static constexpr int kColumns = kRows == 4 ? 2 : 4;  // so that a tile is whole quads
  static constexpr int64_t kLeastEntries = 12;
  using V = Vec<Acc, kLanes>;
  using Quad = Vec<Acc, 4>;

  // In the order in which the launcher packs them. `sums` is contiguous, in the order of `index`, and zero.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  Acc* panel;
  Acc* sums;
  int64_t height, breadth;
  Samples<const typename Config::P> p;
  Samples<const typename Config::Q> q;
  int64_t samples, rows, columns, threads;

  template <int N>
  static SD_INLINE Quad folded(Vec<Acc, N> v) {
    if constexpr (N == 4) {
      return v;
    } else {
      Vec<Acc, N / 2> halves[2];
      std::memcpy(halves, &v, sizeof v);
      return folded<N / 2>(halves[0] + halves[1]);
    }
  }

  static SD_INLINE Quad sums_of_four(const V* acc) {
    Quad quads[4];
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) quads[n] = folded<kLanes>(acc[n]);
    transpose(quads);
    return (quads[0] + quads[1]) + (quads[2] + quads[3]);
  }

  // Single entries from `k` on, four at a time, for as long as they lie before column `limit`.
  SD_INLINE int64_t add_entries(const Acc* left, int64_t k, int64_t end, int64_t limit) const {
    for (; k + 4 <= end && index[k + 3] < limit; k += 4) {
      const Acc* right[4];
#pragma GCC unroll 4
      for (int c = 0; c < 4; ++c) right[c] = panel + int64_t{index[k + c]} * kWidth;
      V acc[2][4] = {};
#pragma GCC unroll 16
      for (int v = 0; v < Config::kVectors; ++v) {
        const V samples = load<Acc, kLanes>(left + v * kLanes);
#pragma GCC unroll 4
        for (int c = 0; c < 4; ++c) acc[v % 2][c] += samples * load<Acc, kLanes>(right[c] + v * kLanes);
      }
#pragma GCC unroll 4
      for (int c = 0; c < 4; ++c) acc[0][c] += acc[1][c];
      store(sums + k, load<Acc, 4>(sums + k) + sums_of_four(acc[0]));
    }
    return k;
  }

  // kRows rows, from `top` on, of the blocks `k` to `end`. A tile's columns may lie in several blocks.
  SD_INLINE void add_rows(const Acc* left, int64_t width, int64_t k, int64_t end, int64_t top) const {
    const int64_t breadth = Config::kSingle ? 1 : this->breadth, height = Config::kSingle ? 1 : this->height;
    for (int64_t j = 0; k < end;) {
      const Acc* right[kColumns];
      Acc* target[kColumns];
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c) {
        const bool live = k < end;
        right[c] = live ? panel + (index[k] * breadth + j) * width : panel;
        target[c] = live ? sums + (k * height + top) * breadth + j : nullptr;
        if (Config::kSingle || ++j == breadth) j = 0, ++k;
      }
      V acc[kColumns * kRows] = {};
      int64_t at = 0;
      do {
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) {
          const V column = load<Acc, kLanes>(right[c] + at);
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) acc[c * kRows + i] += column * load<Acc, kLanes>(left + i * width + at);
        }
      } while ((at += kLanes) < width);
#pragma GCC unroll 4
      for (int first = 0; first < kColumns * kRows; first += 4) {
        const Quad dots = sums_of_four(acc + first);
#pragma GCC unroll 4
        for (int n = 0; n < 4; ++n)
          if (Acc* column = target[(first + n) / kRows]) column[(first + n) % kRows * breadth] += dots[n];
      }
    }
  }

  // See Note [Strips].
  void add_in_strips(const Acc* stage, int64_t width, Span features) const {
    const auto* first = offsets + features.first;
    const int64_t strips = strips_in(columns * kWidth * sizeof(Acc), offsets[rows] / rows, kLeastEntries);
    int64_t cursors[kStage];
    for (int64_t at = 0; at < features.count; ++at) cursors[at] = first[at];
    for (int64_t strip = 1; width == kWidth && strip <= strips; ++strip)
      for (int64_t at = 0; at < features.count; ++at)
        cursors[at] = add_entries(stage + at * kWidth, cursors[at], first[at + 1], columns * strip / strips);
    for (int64_t at = 0; at < features.count; ++at) add_rows(stage + at * width, width, cursors[at], first[at + 1], 0);
  }

  __attribute__((noinline)) void compute(Span batch, int64_t width, Span features) const {
    int64_t block_row = features.first / height, top = features.first % height;
    if (offsets[block_row] == offsets[spans_in(features.first + features.count, height)]) return;
    alignas(kCacheLine) Acc stage[kStage * kWidth];
    p.pack(batch, features, stage, width);
    if constexpr (Config::kSingle) return add_in_strips(stage, width, features);
    for (int64_t at = 0; at < features.count; at += kRows) {
      add_rows(stage + at * width, width, offsets[block_row], offsets[block_row + 1], top);
      if ((top += kRows) == height) top = 0, ++block_row;
    }
  }

  // Batches come one after another, so no sum depends on the threads.
  void run() const {
    for (int64_t b = 0; b < spans_in(samples, kWidth); ++b) {
      const Span batch = span_at(b, kWidth, samples);
      const int64_t width = spans_in(batch.count, kLanes) * kLanes;
      parallel_ranges(spans_in(columns, kStage), threads, [&](int64_t s) {
        q.pack(batch, span_at(s, kStage, columns), panel + s * kStage * width, width);
      });
      parallel_ranges(spans_in(rows, kStage), threads, [&](int64_t s) {
        compute(batch, width, span_at(s, kStage, rows));
      });
    }
  }
};

}  // namespace sd
