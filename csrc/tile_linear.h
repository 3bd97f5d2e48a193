// A layer of bfloat16 blocks on matrix tiles. The blocks are the left operand as they are stored. The right
// operand is a panel whose elements are pairs of neighbouring features; see Note [Panels].
#pragma once

#include "amx.h"
#include "block_linear.h"
#include "packed_pattern.h"

namespace sd {

// Tiles has the members of Amx. Both sides of a block are multiples of 16.
template <class Tiles, int kHeight, int kBreadth, int kLanes, class Activation>
struct TileLinear {
  static constexpr int kSide = 16, kWidth = 4 * kSide, kDepth = kBreadth % 32 ? 16 : 32;
  static constexpr int kLeft = 4, kRight = 5;  // tiles 0 to 3 hold sums, and two take turns on the right
  static constexpr int64_t kRowBytes = kWidth * sizeof(float), kPackedAtOnce = 2 * kStage;

  const PackedPattern* pattern;
  const BFloat16 *blocks, *bias;
  Samples<const float> pairs;  // the input
  Samples<BFloat16> out;
  float* panels;  // `panel_count` of inputs / 2 x kWidth
  int64_t samples, inputs, outputs, panel_count, threads;

  static constexpr TileShapes shapes() {
    TileShapes all;
    for (int tile = 0; tile <= kRight + 1; ++tile) {
      all.rows[tile] = tile < kRight ? kSide : kDepth / 2;
      all.bytes_in_a_row[tile] = tile == kLeft ? kDepth * sizeof(BFloat16) : kSide * sizeof(float);
    }
    return all;
  }

  // body(n), for each tile of sums that has samples.
  template <int N = 0, class Body>
  static SD_INLINE void for_each_tile(Span batch, const Body& body) {
    body(std::integral_constant<int, N>{});
    if constexpr (N < 3)
      if ((N + 1) * kSide < batch.count) for_each_tile<N + 1>(batch, body);
  }

  void add_rows(const float* panel, Span batch, int64_t first) const {
    alignas(kCacheLine) float stage[kSide * kWidth];
    for (int i = 0; i < kSide; ++i) {
      const auto start = bias ? broadcast<float, kLanes>(bias + first + i) : Vec<float, kLanes>{};
      for (int at = 0; at < kWidth; at += kLanes) store(stage + i * kWidth + at, start);
    }
    for_each_tile(batch, [&](auto n) { Tiles::template load<n.value>(stage + n * kSide, kRowBytes); });
    const int32_t* offsets = pattern->offsets() + first / kHeight;
    for (int64_t k = offsets[0]; k < offsets[1]; ++k) {
      const BFloat16* weights = blocks + (k * kHeight + first % kHeight) * kBreadth;
      for (int64_t j = 0; j < kBreadth; j += kDepth) {
        const float* features = panel + (int64_t{pattern->ids()[k]} * kBreadth + j) / 2 * kWidth;
        Tiles::template load<kLeft>(weights + j, kBreadth * sizeof(BFloat16));
        for_each_tile(batch, [&](auto n) {
          Tiles::template load<kRight + n.value % 2>(features + n * kSide, kRowBytes);
          Tiles::template add_product<n.value, kLeft, kRight + n.value % 2>();
        });
      }
    }
    for_each_tile(batch, [&](auto n) { Tiles::template store<n.value>(stage + n * kSide, kRowBytes); });
    for (int i = 0; i < kSide; ++i) activate<float, kLanes, Activation>(stage + i * kWidth, batch.count);
    out.unpack(batch, {first, kSide}, stage, kWidth);
  }

  // `panel_count` batches at a time.
  void run() const {
    static constexpr TileShapes kShapes = shapes();
    const int64_t batches = spans_in(samples, kWidth), size = inputs / 2 * kWidth;
    const int64_t parts = spans_in(inputs / 2, kPackedAtOnce), stages = spans_in(outputs, 4 * kSide);
    for (int64_t done = 0; done < batches; done += panel_count) {
      const int64_t count = min(panel_count, batches - done);
      parallel_ranges(count * parts, threads, [&](int64_t n) {
        const Span features = span_at(n % parts, kPackedAtOnce, inputs / 2);
        float* target = panels + n / parts * size + features.first * kWidth;
        pairs.pack(span_at(done + n / parts, kWidth, samples), features, target, kWidth);
      });
      parallel_for(count * stages, threads, [&](int64_t n) {
        const Span batch = span_at(done + n / stages, kWidth, samples), rows = span_at(n % stages, 4 * kSide, outputs);
        Tiles::configure(kShapes);
        for (int64_t at = 0; at < rows.count; at += kSide) add_rows(panels + n / stages * size, batch, rows.first + at);
        Tiles::release();
      });
    }
  }
};

}  // namespace sd
