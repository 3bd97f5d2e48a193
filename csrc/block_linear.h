// out[m] = bias + W @ x[m] for each sample m, where W is a list of dense blocks. See Note [Panels].
#pragma once

#include "panels.h"

namespace sd {

// Config names the types Offset, Index, Order, Input, Acc and Output, and the constants kLanes, kVectors,
// kRows, which divides a block's height, kSingle, for contiguous 1 x 1 blocks, and kBlock.
template <class Config>
struct BlockLinear {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes, kVectors = Config::kVectors, kRows = Config::kRows;
  static constexpr int kWidth = kLanes * kVectors;
  static constexpr int kPackedAtOnce = 2 * kStage;
  using V = Vec<Acc, kLanes>;

  // In the order in which the launcher packs them. `order` and `bias` may be null.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  const typename Config::Order* order;
  const Acc* bias;
  Acc* panels;
  const Acc* blocks;
  int64_t block_stride, down, across, height, breadth;
  Samples<const typename Config::Input> x;
  Samples<typename Config::Output> out;
  int64_t samples, inputs, outputs, panel_count, threads;

  // Adds blocks `begin` to `end`, from their row `top` on, to kRows rows of sums.
  SD_INLINE void add_blocks(const Acc* panel, int64_t begin, int64_t end, int64_t top, Acc* sums) const {
    V acc[kRows][kVectors] = {};
    const auto add_column = [&](const Acc* weights, const Acc* feature) SD_INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const V weight = splat<V>(weights[i * down]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) acc[i][v] += weight * load<Acc, kLanes>(feature + v * kLanes);
      }
    };
    for (int64_t k = begin; k < end; ++k) {
      if constexpr (Config::kSingle) {
        add_column(blocks + (order ? order[k] : k), panel + int64_t{index[k]} * kWidth);
      } else {
        const Acc* weights = blocks + (order ? order[k] : k) * block_stride + top * down;
        const Acc *feature = panel + index[k] * breadth * kWidth, *last = feature + breadth * kWidth;
        do add_column(weights, feature), weights += across;
        while ((feature += kWidth) != last);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Acc* sum = sums + i * kWidth + v * kLanes;
        store(sum, load<Acc, kLanes>(sum) + acc[i][v]);
      }
    }
  }

  __attribute__((noinline)) void compute(const Acc* panel, Span batch, Span features) const {
    alignas(kCacheLine) Acc stage[kStage * kWidth];
    const int64_t run = spans_in(Config::kBlock, breadth);  // see Note [Long rows]
    int64_t block_row = features.first / height, top = features.first % height;
    for (int64_t at = 0; at < features.count; at += kRows) {
      Acc* sums = stage + at * kWidth;
      for (int i = 0; i < kRows; ++i) {
        const V start = splat<V>(bias ? bias[features.first + at + i] : Acc{});
        for (int v = 0; v < kVectors; ++v) store(sums + i * kWidth + v * kLanes, start);
      }
      for (int64_t k = offsets[block_row], end = offsets[block_row + 1]; k < end; k += run)
        add_blocks(panel, k, min(k + run, end), top, sums);
      if ((top += kRows) == height) top = 0, ++block_row;
    }
    out.unpack(batch, features, stage, kWidth);
  }

  void pack(Acc* panel, Span batch, int64_t part) const {
    const Span features = span_at(part, kPackedAtOnce, inputs);
    x.pack(batch, features, panel + features.first * kWidth, kWidth);
  }

  void run() const {
    advise_huge_pages(out.data, samples * outputs * sizeof(*out.data));
    const int64_t batches = spans_in(samples, kWidth), size = inputs * kWidth;
    const int64_t parts = spans_in(inputs, kPackedAtOnce), stages = spans_in(outputs, kStage);
    if (panel_count < batches) {  // each thread refills a panel of its own
      int64_t next = 0;
      parallel_for(panel_count, threads, [&](int64_t own) {
        for (int64_t b; (b = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < batches;) {
          const Span batch = span_at(b, kWidth, samples);
          for (int64_t part = 0; part < parts; ++part) pack(panels + own * size, batch, part);
          for (int64_t s = 0; s < stages; ++s) compute(panels + own * size, batch, span_at(s, kStage, outputs));
        }
      });
      return;
    }
    parallel_ranges(batches * parts, threads, [&](int64_t n) {
      pack(panels + n / parts * size, span_at(n / parts, kWidth, samples), n % parts);
    });
    parallel_ranges(batches * stages, threads, [&](int64_t n) {
      compute(panels + n / stages * size, span_at(n / stages, kWidth, samples), span_at(n % stages, kStage, outputs));
    });
  }
};

}  // namespace sd
