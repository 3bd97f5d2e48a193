// out[m] = activation(bias + W @ x[m]) for any number of samples m. See Note [Packed patterns].
#pragma once

#include "activations.h"
#include "block_linear.h"
#include "row_dots.h"
#include "tile_linear.h"

namespace sd {

// Config names the types Value and Acc, the functor Activation, Tiles, which is Amx or void, and the constants
// kLanes, kHeight, kBreadth and kBlock. The sides of a block are both 1, or both multiples of 4.
template <class Config>
struct PackedLinear {
  using T = typename Config::Value;
  using Acc = typename Config::Acc;
  using Tiles = typename Config::Tiles;
  using Activation = typename Config::Activation;
  static constexpr int kLanes = Config::kLanes, kHeight = Config::kHeight, kBreadth = Config::kBreadth;
  static constexpr bool kSingle = kHeight == 1, kExpands = kSingle && kLanes >= 8 && std::is_same_v<Acc, float>;
  static constexpr int kBlockLanes = min<int>(kLanes, kBreadth & -kBreadth);
  static constexpr int64_t kLeastParallelWork = 1 << 15, kPanelBytes = 256, kBatchesPerThread = 4;
  enum Status { kDone, kMismatch, kNoMemory };

  // In the order in which the launcher packs them. All but `x` are contiguous, and `bias` may be null.
  const PackedPattern* pattern;
  const T* blocks;
  const T* bias;
  Samples<const T> x;
  T* out;
  int64_t words, count, samples, inputs, outputs, threads;

  // Uninitialised, and starting on a cache line.
  struct Buffer {
    void* const memory;
    Acc* const data = reinterpret_cast<Acc*>((reinterpret_cast<uintptr_t>(memory) + kCacheLine - 1) & -kCacheLine);
    explicit Buffer(int64_t length) : memory(__builtin_malloc(length * sizeof(Acc) + kCacheLine)) {}
    Buffer(const Buffer&) = delete;
    ~Buffer() { __builtin_free(memory); }
  };

  template <int Vectors>
  struct InPanels {
    using Offset = int32_t;
    using Index = uint16_t;
    using Order = void;
    using Input = T;
    using Output = T;
    using Acc = typename Config::Acc;
    static constexpr int kLanes = Config::kLanes, kVectors = Vectors, kBlock = Config::kBlock;
    static constexpr int kSingle = PackedLinear::kSingle, kRows = kSingle ? 1 : 4;
  };

  int64_t threads_for(int64_t passes) const {
    const int64_t work = count * (kSingle ? 1 : kHeight * kBreadth / 4) + inputs + 8 * outputs;
    return passes * work >= kLeastParallelWork ? threads : 1;
  }

  template <int Vectors>
  __attribute__((noinline)) Status run_in_panels(int64_t first, int64_t length) const {
    const int64_t batches = spans_in(length, Vectors * kLanes), team = threads_for(batches * Vectors);
    const int64_t panel_count = batches >= kBatchesPerThread * team ? team : batches;
    const Buffer panels(panel_count * inputs * Vectors * kLanes);
    if (!panels.memory) return kNoMemory;
    BlockLinear<InPanels<Vectors>, T, Activation>{
        pattern->offsets(), pattern->ids(), nullptr, bias, panels.data, blocks,
        kHeight * kBreadth, kBreadth, 1, kHeight, kBreadth,
        {x.data + first * x.sample_stride, x.sample_stride, x.feature_stride}, {out + first * outputs, outputs, 1},
        length, inputs, outputs, panel_count, team}.run();
    return kDone;
  }

  // Whole panels of the widest kind first, so that few lanes are idle.
  Status run_in_panels() const {
    constexpr int kMost = kSingle ? min<int>(8, kPanelBytes / (kLanes * sizeof(Acc))) : kLanes * sizeof(Acc) < 64 ? 3 : 6;
    constexpr int kMiddle = kMost > 4 ? kMost / 2 : 2;
    const int64_t rest = samples % (kMost * kLanes), whole = rest > kMiddle * kLanes ? samples : samples - rest;
    if (const Status status = whole ? run_in_panels<kMost>(0, whole) : kDone; status || whole == samples) return status;
    if (rest <= kLanes) return run_in_panels<1>(whole, rest);
    return rest <= 2 * kLanes ? run_in_panels<2>(whole, rest) : run_in_panels<kMiddle>(whole, rest);
  }

  Status run_on_tiles() const {
    using Kernel = TileLinear<Tiles, kHeight, kBreadth, kLanes, Activation>;
    const int64_t team = threads_for(spans_in(samples, 16)), panel_count = min(spans_in(samples, Kernel::kWidth), team);
    const Buffer panels(panel_count * inputs / 2 * Kernel::kWidth);
    if (!panels.memory) return kNoMemory;
    const Samples<const float> pairs{reinterpret_cast<const float*>(x.data), x.sample_stride / 2, 1};
    Kernel{pattern, blocks, bias, pairs, {out, outputs, 1}, panels.data, samples, inputs, outputs, panel_count, team}.run();
    return kDone;
  }

  static constexpr int64_t kRowsAtOnce = kSingle ? 64 : (64 + kHeight - 1) / kHeight;  // of blocks

  __attribute__((noinline)) void add_rows(Span rows, const Acc* sample, bool by_bitmask, T* target) const {
    const int32_t* offsets = pattern->offsets() + rows.first;
    const int64_t first = rows.first * kHeight, length = rows.count * kHeight;
    Acc sums[kRowsAtOnce * kHeight + kLanes];
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t k = offsets[row], end = offsets[row + 1];
      if constexpr (kExpands) {
        if (by_bitmask && end + kLanes <= count) {
          const uint8_t* bitmask = pattern->bitmask(rows.first + row);
          sums[row] = dot_by_bitmask<kLanes>(blocks + k, bitmask, pattern->words_in_a_row(), sample);
          continue;
        }
      }
      if constexpr (kSingle) sums[row] = dot_by_ids(blocks, pattern->ids(), k, end, count, sample);
      else dots_by_blocks<Acc, kBlockLanes>(blocks, pattern->ids(), k, end, kHeight, kBreadth, sample, sums + row * kHeight);
    }
    for (int64_t at = 0; bias && at < length; ++at) sums[at] += load_one<Acc>(bias + first + at);
    store(sums + length, Vec<Acc, kLanes>{});
    activate<Acc, kLanes, Activation>(sums, length);
    copy_rows<Acc>(sums, 0, target + first, 0, 1, length);
  }

  // One sample at a time, over a few rows that stay in the cache.
  Status run_along_weights() const {
    const int64_t padded = spans_in(inputs, 32) * 32;
    const Buffer copies(samples * padded);
    if (!copies.memory) return kNoMemory;
    Vec<Acc, 4> zero_if_finite{};
    for (int64_t m = 0; m < samples; ++m) {
      Acc* copy = copies.data + m * padded;
      const T* sample = x.data + m * x.sample_stride;
      std::memset(copy + inputs, 0, (padded - inputs) * sizeof(Acc));
      if (x.feature_stride == 1) copy_rows<Acc>(sample, 0, copy, 0, 1, inputs);
      else copy_rows<Acc>(sample, x.feature_stride, copy, 1, inputs, 1);
      if (kExpands && pattern->has_bitmask)
        for (int64_t at = 0; at < padded; at += 4) zero_if_finite += load<Acc, 4>(copy + at) * 0;
    }
    const bool by_bitmask = pattern->has_bitmask && sum_lanes<Acc, 4>(zero_if_finite) == 0;
    parallel_ranges(spans_in(pattern->rows, kRowsAtOnce), threads_for(samples), [&](int64_t n) {
      for (int64_t m = 0; m < samples; ++m)
        add_rows(span_at(n, kRowsAtOnce, pattern->rows), copies.data + m * padded, by_bitmask, out + m * outputs);
    });
    return kDone;
  }

  // A panel costs the same for any number of samples up to its lanes.
  int64_t most_along_weights() const {
    if (!kSingle) return kBlockLanes / 2;
    return kExpands && pattern->has_bitmask ? kLanes / 8 : 1;
  }

  int run() const {
    if (words < 5 || words != pattern->words() || count != pattern->count) return kMismatch;
    if (outputs != int64_t{pattern->rows} * kHeight || inputs != int64_t{pattern->columns} * kBreadth) return kMismatch;
    if (!samples || !outputs) return kDone;
    if constexpr (!std::is_void_v<Tiles>) {
      const bool has_pairs = x.feature_stride == 1 && x.sample_stride % 2 == 0;
      if (samples > 2 && has_pairs && Tiles::is_available()) return run_on_tiles();
    }
    return samples <= most_along_weights() ? run_along_weights() : run_in_panels();
  }
};

}  // namespace sd
