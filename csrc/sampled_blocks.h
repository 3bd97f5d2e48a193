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
        Quad quads[4];
#pragma GCC unroll 4
        for (int n = 0; n < 4; ++n) quads[n] = folded<kLanes>(acc[first + n]);
        transpose(quads);
        const Quad dots = (quads[0] + quads[1]) + (quads[2] + quads[3]);
#pragma GCC unroll 4
        for (int n = 0; n < 4; ++n)
          if (Acc* column = target[(first + n) / kRows]) column[(first + n) % kRows * breadth] += dots[n];
      }
    }
  }

  __attribute__((noinline)) void compute(Span batch, int64_t width, Span features) const {
    int64_t block_row = features.first / height, top = features.first % height;
    if (offsets[block_row] == offsets[spans_in(features.first + features.count, height)]) return;
    alignas(kCacheLine) Acc stage[kStage * kWidth];
    p.pack(batch, features, stage, width);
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
