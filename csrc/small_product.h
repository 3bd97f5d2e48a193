// A dense float32 product with one long side of a few thousand, as a linear layer has on a small batch.
//
// Threads share the long side in its order, as the kernels before and after do, so that rows stay in one
// core's cache. No bit of the result depends on their number.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names kLanes and kVectors, which make a tile of columns, and the limit kMostShort.
template <class Config>
struct SmallProduct {
  static constexpr int kLanes = Config::kLanes, kVectors = Config::kVectors, kTile = kLanes * kVectors;
  static constexpr int64_t kRows = 6, kMostShort = Config::kMostShort, kSpan = 256;
  using V = Vec<float, kLanes>;

  // In the order in which the launcher packs them.
  const float *a, *b, *bias;
  float* out;  // contiguous
  int64_t a_row, a_inner, b_inner, b_column;  // strides
  int64_t rows, inner, columns, threads;

  // Rows [first, last) of `target`, over the inner positions [begin, end). The last tiles overlap earlier ones.
  void block(const float* right, int64_t stride, const float* start, float* target, int64_t first, int64_t last,
             int64_t begin, int64_t end) const {
    const int64_t by_row = a_row, by_inner = a_inner, width = columns;
    for (int64_t next_row = first; next_row < last; next_row += kRows) {
      for (int64_t next_column = 0; next_column < width; next_column += kTile) {
        const int64_t row = min(next_row, last - kRows), column = min<int64_t>(next_column, width - kTile);
        V sums[kRows][kVectors];
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i)
          sums[i / kVectors][i % kVectors] = start ? load<float, kLanes>(start + column + i % kVectors * kLanes) : V{};
        const float *x = a + row * by_row + begin * by_inner, *y = right + begin * stride + column;
        for (int64_t k = begin; k < end; ++k, x += by_inner, y += stride) {
#pragma GCC unroll 6
          for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) sums[r][v] += x[r * by_row] * load<float, kLanes>(y + v * kLanes);
          }
        }
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i)
          store(target + (row + i / kVectors) * width + column + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
      }
    }
  }

  void many_rows() const {
    const int64_t tasks = min(threads, task_count(rows, 16 + (1 << 18) / (inner * columns), threads));
    parallel_for(tasks, threads, [&](int64_t task) {
      alignas(64) float packed[kMostShort * kMostShort];
      if (b_column != 1) {
        for (int64_t k = 0; k < inner; ++k)
          for (int64_t j = 0; j < columns; ++j) packed[k * columns + j] = b[k * b_inner + j * b_column];
      }
      const int64_t first = rows * task / tasks, last = rows * (task + 1) / tasks;
      block(b_column == 1 ? b : packed, b_column == 1 ? b_inner : columns, bias, out, first, last, 0, inner);
    });
  }

  // As for a weight's gradient. Each span of the inner side gives a partial product.
  bool long_sums() const {
    const int64_t spans = (inner + 2 * kSpan - 1) / (2 * kSpan) * 2, size = rows * columns;
    const Scratch<float> partials((spans - 1) * size);
    if (partials.has_failed) return false;
    parallel_for(spans, threads, [&](int64_t span) {
      float* target = span ? partials.data + (span - 1) * size : out;
      block(b, b_inner, span ? nullptr : bias, target, 0, rows, inner * span / spans, inner * (span + 1) / spans);
    });
    for (int64_t span = 1; span < spans; ++span) {
      const float* partial = partials.data + (span - 1) * size;
      int64_t at = 0;
      for (; at + kLanes <= size; at += kLanes) store(out + at, load<float, kLanes>(out + at) + load<float, kLanes>(partial + at));
      for (; at < size; ++at) out[at] += partial[at];
    }
    return true;
  }

  // False, with nothing written, for sizes that are left to the BLAS.
  bool run() const {
    if (rows < kRows || !inner || columns < kTile || columns > kMostShort) return false;
    if (inner <= kMostShort) return many_rows(), true;
    return rows <= kMostShort && b_column == 1 && long_sums();
  }
};

}  // namespace sd
