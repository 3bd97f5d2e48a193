// out[m] = bias + W @ x[m] for each sample m, where W is a list of dense blocks. See Note [Panels].
#pragma once

#include "panels.h"

namespace sd {

struct Unchanged {
  template <class V>
  SD_INLINE V operator()(V acc) const { return acc; }
};

// In place, in whole vectors.
template <class Acc, int N, class Activation>
inline void activate(Acc* sums, int64_t count) {
  if constexpr (!std::is_same_v<Activation, Unchanged>)
    for (int64_t at = 0; at < count; at += N) store(sums + at, Activation{}(load<Acc, N>(sums + at)));
}

// One number of any storage type in every lane.
template <class Acc, int N, class T>
SD_INLINE Vec<Acc, N> broadcast(const T* source) {
  if constexpr (std::is_floating_point_v<T>) {
    return splat<Vec<Acc, N>>(Acc(*source));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<Vec<Acc, N>>(bit_cast<Vec<uint32_t, N>>(splat<Vec<uint16_t, 2 * N>>(source->bits)) << 16);
  } else {
    const auto copies = splat<Vec<uint16_t, N>>(source->bits);
    return widen<N>(reinterpret_cast<const T*>(&copies));
  }
}

// Config names the types Offset, Index, Order, Input, Acc and Output, and the constants kLanes, kVectors,
// kRows, which divides a block's height, kSingle, for contiguous 1 x 1 blocks, and kBlock. Order may be void.
template <class Config, class Weight = typename Config::Acc, class Activation = Unchanged>
struct BlockLinear {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes, kVectors = Config::kVectors, kRows = Config::kRows;
  static constexpr int kWidth = kLanes * kVectors, kPackedAtOnce = 2 * kStage;
  static constexpr int kMostStages = Config::kSingle ? 4 : 1;  // that are finished together
  static constexpr int kChains = kVectors < 4 ? 4 : 8 / kVectors;  // sums that wait for no other
  static constexpr int64_t kLeastEntries = 12, kRowsAhead = 3;
  using V = Vec<Acc, kLanes>;

  // In the order in which the launcher packs them. `order` and `bias` may be null.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  const typename Config::Order* order;
  const Weight* bias;
  Acc* panels;
  const Weight* blocks;
  int64_t block_stride, down, across, height, breadth;
  Samples<const typename Config::Input> x;
  Samples<typename Config::Output> out;
  int64_t samples, inputs, outputs, panel_count, threads;

  SD_INLINE int64_t place_of(int64_t k) const {
    if constexpr (std::is_void_v<typename Config::Order>) return k;
    else return order ? order[k] : k;
  }

  static SD_INLINE void add_product(V (&acc)[kVectors], const Weight* weight, const Acc* feature) {
    const V factor = broadcast<Acc, kLanes>(weight);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) acc[v] += factor * load<Acc, kLanes>(feature + v * kLanes);
  }

  static SD_INLINE void add_to(Acc* sums, const V (&acc)[kVectors]) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, load<Acc, kLanes>(sums + v * kLanes) + acc[v]);
  }

  // Adds blocks `begin` to `end`, from their row `top` on, to kRows rows of sums.
  SD_INLINE void add_blocks(const Acc* panel, int64_t begin, int64_t end, int64_t top, Acc* sums) const {
    V acc[kRows][kVectors] = {};
    for (int64_t k = begin; k < end; ++k) {
      const Weight* weights = blocks + place_of(k) * block_stride + top * down;
      const Acc *feature = panel + index[k] * breadth * kWidth, *last = feature + breadth * kWidth;
      const Weight* ahead = weights + block_stride;  // a few rows of each block are no stream to the CPU
      do {
        if constexpr (kVectors < 3) __builtin_prefetch(ahead), ahead += kRows;
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) add_product(acc[i], weights + i * down, feature);
        weights += across;
      } while ((feature += kWidth) != last);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) add_to(sums + i * kWidth, acc[i]);
  }

  void add_block_rows(const Acc* panel, Span features, Acc* stage) const {
    const int64_t run = spans_in(Config::kBlock, breadth);  // see Note [Long rows]
    int64_t block_row = features.first / height, top = features.first % height;
    for (int64_t at = 0; at < features.count; at += kRows) {
      for (int64_t k = offsets[block_row], end = offsets[block_row + 1]; k < end; k += run)
        add_blocks(panel, k, min(k + run, end), top, stage + at * kWidth);
      if ((top += kRows) == height) top = 0, ++block_row;
    }
  }

  // Adds the entries from `k` on that lie before column `limit`, but for a few, or else all up to `end`.
  template <bool kAll>
  SD_INLINE int64_t add_entries(const Acc* panel, int64_t k, int64_t end, int64_t limit, Acc* sums) const {
    V acc[kChains][kVectors] = {};
    const auto add = [&](int chain, int64_t entry) SD_INLINE_LAMBDA {
      const Acc* feature = panel + int64_t{index[entry]} * kWidth;
      if constexpr (kVectors > 1) asm("" : "+r"(feature));  // an indexed address costs Intel's cores more
      add_product(acc[chain], blocks + place_of(entry), feature);
    };
    for (; k + kChains <= end && (kAll || index[k + kChains - 1] < limit); k += kChains) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) add(chain, k + chain);
    }
    if constexpr (kAll && kChains > 1)
      for (; k < end; ++k) add(0, k);
#pragma GCC unroll 4
    for (int chain = 1; chain < kChains; ++chain)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) acc[0][v] += acc[chain][v];
    add_to(sums, acc[0]);
    return k;
  }

  // See Note [Strips].
  void add_entry_rows(const Acc* panel, Span features, Acc* stage) const {
    const auto* first = offsets + features.first;
    const int64_t in_a_row = max<int64_t>(offsets[outputs] / outputs, 1);
    const int64_t strips = strips_in(inputs * kWidth * sizeof(Acc), in_a_row, kLeastEntries * kChains);
    const int64_t step = spans_in(inputs, strips), ahead = in_a_row / strips;
    int64_t cursors[kMostStages * kStage];
    for (int64_t at = 0; at < features.count; ++at) cursors[at] = first[at];
    const auto fetch_for = [&](int64_t at) SD_INLINE_LAMBDA {
      const int64_t next = at + kRowsAhead, k = cursors[next < features.count ? next : next % features.count];
      for (int64_t n = 0; n < ahead; n += kCacheLine / sizeof(Weight)) {
        __builtin_prefetch(blocks + k + n + kCacheLine / sizeof(Weight) - 1);
        __builtin_prefetch(index + k + n + kCacheLine / sizeof(Weight) - 1);
      }
    };
    for (int64_t limit = step; limit < inputs; limit += step) {
      for (int64_t at = 0; at < features.count; ++at) {
        fetch_for(at);
        const int64_t end = min<int64_t>(first[at + 1], cursors[at] + Config::kBlock);  // see Note [Long rows]
        cursors[at] = add_entries<false>(panel, cursors[at], end, limit, stage + at * kWidth);
      }
    }
    for (int64_t at = 0; at < features.count; ++at) {
      if (strips > 1) fetch_for(at);
      for (int64_t k = cursors[at], end = first[at + 1]; k < end;)
        k = add_entries<true>(panel, k, min(k + Config::kBlock, end), 0, stage + at * kWidth);
    }
  }

  __attribute__((noinline)) void compute(const Acc* panel, Span batch, Span features) const {
    alignas(kCacheLine) Acc stage[kMostStages * kStage * kWidth];
    for (int64_t at = 0; at < features.count; ++at) {
      const V start = bias ? broadcast<Acc, kLanes>(bias + features.first + at) : V{};
      for (int v = 0; v < kVectors; ++v) store(stage + at * kWidth + v * kLanes, start);
    }
    if constexpr (Config::kSingle) add_entry_rows(panel, features, stage);
    else add_block_rows(panel, features, stage);
    for (int64_t s = 0; s * kStage < features.count; ++s) {
      const Span part = span_at(s, kStage, features.count);
      Acc* sums = stage + part.first * kWidth;
      activate<Acc, kLanes, Activation>(sums, part.count * kWidth);
      out.unpack(batch, {features.first + part.first, part.count}, sums, kWidth);
    }
  }

  void pack(Acc* panel, Span batch, int64_t part) const {
    const Span features = span_at(part, kPackedAtOnce, inputs);
    x.pack(batch, features, panel + features.first * kWidth, kWidth);
  }

  void run() const {
    advise_huge_pages(out.data, samples * outputs * sizeof(*out.data));
    const int64_t batches = spans_in(samples, kWidth), size = inputs * kWidth;
    const int64_t for_each_thread = batches * outputs / (2 * kStage * threads);
    const int64_t tall = kStage * max<int64_t>(min<int64_t>(kMostStages, for_each_thread), 1);
    const int64_t parts = spans_in(inputs, kPackedAtOnce), stages = spans_in(outputs, tall);
    if (panel_count < batches) {  // each thread refills a panel of its own
      int64_t next = 0;
      parallel_for(panel_count, threads, [&](int64_t own) {
        for (int64_t b; (b = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < batches;) {
          const Span batch = span_at(b, kWidth, samples);
          for (int64_t part = 0; part < parts; ++part) pack(panels + own * size, batch, part);
          for (int64_t s = 0; s < stages; ++s) compute(panels + own * size, batch, span_at(s, tall, outputs));
        }
      });
      return;
    }
    parallel_ranges(batches * parts, threads, [&](int64_t n) {
      pack(panels + n / parts * size, span_at(n / parts, kWidth, samples), n % parts);
    });
    const int64_t tasks = batches * stages;
    parallel_for(tasks, threads, [&](int64_t n) {
      compute(panels + n / stages * size, span_at(n / stages, kWidth, samples), span_at(n % stages, tall, outputs));
    });
  }
};

}  // namespace sd
