// Attention, or its gradients, over the keys that some query of a tile may see; see Note [Tiled masks].
//
// Vectors run along a tile's queries. So keys and values are read where they lie, one number at a time, and a
// softmax adds up no lanes.
#pragma once

#include "pointwise.h"
#include "tile_mask.h"

#define SD_UNROLL_ALL _Pragma("GCC unroll 16")

namespace sd {

// Config names the types Acc and Bias, and the constants kLanes and kWidth, which is that of a head.
template <class Config>
struct MaskedAttention {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes, kWidth = Config::kWidth, kVectors = kMaskRows / kLanes;
  static constexpr int kBlock = kVectors == 1 ? 8 : kVectors > 6 ? 1 : 12 / kVectors;  // whose sums fill the registers
  static constexpr int kChunk = 48;  // keys that stay in the first-level cache; a multiple of every block
  static constexpr int kAlong = (kWidth & -kWidth) < kLanes ? (kWidth & -kWidth) : kLanes;  // lanes along a row
  using V = Vec<Acc, kLanes>;
  using Column = V[kVectors];  // a number for each query

  template <class T>
  struct Heads {
    T* data;
    int64_t batch_stride, head_stride, row_stride;
    Heads of(int64_t batch, int64_t head) const { return {data + batch * batch_stride + head * head_stride, 0, 0, row_stride}; }
    T* operator[](int64_t row) const { return data + row * row_stride; }
  };

  // In the order in which the launcher packs them. Without `grad` it is forward, and `bias` may be null too.
  Heads<Acc> q, k, v, out, logsumexp, grad, grad_q, grad_k, grad_v;
  Heads<const typename Config::Bias> bias;
  Heads<const int32_t> words;
  const Acc* scale;
  Acc* scores;    // for each task, a Column for each key and a chunk more
  int32_t* lists;  // for each task, as many ids
  int64_t batches, heads, group, queries, keys, tasks;

  struct Tile {
    int64_t batch, head, first, rows, count;
    const int32_t *words, *ids;
  };

  Tile tile_at(int64_t batch, int64_t head, int64_t tile, int32_t* ids) const {
    const int32_t* own = words.of(batch, head)[tile];
    int64_t count = 0;
    for (int64_t start = 0; start < keys; start += 8) {
      if (start + 8 <= keys && !any_lane<int32_t, 8>(load_bits<int32_t, 8>(own + start))) continue;
      for (int64_t j = start; j < min(start + 8, keys); ++j) ids[count] = j, count += own[j] != 0;
    }
    for (int n = 0; n < kChunk; ++n) ids[count + n] = count ? ids[count - 1] : 0;  // to fill the last block
    return {batch, head, tile * kMaskRows, min<int64_t>(kMaskRows, queries - tile * kMaskRows), count, own, ids};
  }

  static SD_INLINE Acc& at(Column* columns, int64_t column, int row) {
    return reinterpret_cast<Acc*>(columns)[column * kMaskRows + row];
  }

  static void load_transposed(Column* target, const Heads<Acc>& x, const Tile& tile) {
    if (tile.rows < kMaskRows) std::memset(target, 0, kWidth * sizeof(Column));
    for (int r = 0; r < tile.rows; ++r) {
      const Acc* row = x.of(tile.batch, tile.head)[tile.first + r];
      for (int d = 0; d < kWidth; ++d) at(target, d, r) = row[d];
    }
  }

  static void store_transposed(const Heads<Acc>& x, const Tile& tile, Column* source) {
    for (int r = 0; r < tile.rows; ++r) {
      Acc* row = x.of(tile.batch, tile.head)[tile.first + r];
      for (int d = 0; d < kWidth; ++d) row[d] = at(source, d, r);
    }
  }

  // dots[n] = x[ids[n]] @ transposed
  __attribute__((noinline)) static void multiply(
      Column* dots, const Heads<Acc> x, const int32_t* ids, int64_t count, const Column* transposed) {
    for (int64_t n = 0; n < count; n += kBlock) {
      const Acc* rows[kBlock];
      SD_UNROLL_ALL for (int c = 0; c < kBlock; ++c) rows[c] = x[ids[n + c]];
      Column sums[kBlock] = {};
      _Pragma("GCC unroll 2") for (int d = 0; d < kWidth; ++d)
        SD_UNROLL_ALL for (int c = 0; c < kBlock; ++c)
          SD_UNROLL_ALL for (int i = 0; i < kVectors; ++i) sums[c][i] += rows[c][d] * transposed[d][i];
      SD_UNROLL_ALL for (int c = 0; c < kBlock; ++c)
        SD_UNROLL_ALL for (int i = 0; i < kVectors; ++i) dots[n + c][i] = sums[c][i];
    }
  }

  // transposed[d] += the sum of x[ids[n]][d] * weights[n]
  template <int kFirst = 0>
  __attribute__((noinline)) static void add_weighted(
      Column* transposed, const Heads<Acc> x, const int32_t* ids, int64_t count, const Column* weights) {
    constexpr int kDepth = kWidth - kFirst < kBlock ? kWidth - kFirst : kBlock, kEnd = kWidth - (kWidth - kFirst) % kDepth;
    for (int d = kFirst; d < kEnd; d += kDepth) {
      Column sums[kDepth] = {};
      for (int64_t n = 0; n < count; ++n) {
        const Acc* row = x[ids[n]] + d;
        SD_UNROLL_ALL for (int c = 0; c < kDepth; ++c)
          SD_UNROLL_ALL for (int i = 0; i < kVectors; ++i) sums[c][i] += row[c] * weights[n][i];
      }
      SD_UNROLL_ALL for (int c = 0; c < kDepth; ++c)
        SD_UNROLL_ALL for (int i = 0; i < kVectors; ++i) transposed[d + c][i] += sums[c][i];
    }
    if constexpr (kEnd < kWidth) add_weighted<kEnd>(transposed, x, ids, count, weights);
  }

  // target[ids[n]] += weights[n] @ the tile's rows of x
  __attribute__((noinline)) static void add_to_rows(
      const Heads<Acc> target, const int32_t* ids, int count, Column* weights, const Heads<Acc>& x, const Tile& tile) {
    constexpr int kKeys = 6, kWide = kWidth % (2 * kAlong) ? 1 : 2;
    const Acc* first = x.of(tile.batch, tile.head)[tile.first];
    for (int n = 0; n < count; n += kKeys)
      for (int d = 0; d < kWidth; d += kWide * kAlong) {
        Vec<Acc, kAlong> sums[kKeys][kWide] = {};
        const Acc* row = first + d;
        for (int r = 0; r < tile.rows; ++r, row += x.row_stride)
          SD_UNROLL_ALL for (int c = 0; c < kKeys; ++c)
            SD_UNROLL_ALL for (int i = 0; i < kWide; ++i) sums[c][i] += at(weights, n + c, r) * load<Acc, kAlong>(row + i * kAlong);
        SD_UNROLL_ALL for (int c = 0; c < kKeys; ++c)
          SD_UNROLL_ALL for (int i = 0; i < kWide; ++i)
            if (Acc* sum = target[ids[n + c]] + d + i * kAlong; n + c < count) store(sum, load<Acc, kAlong>(sum) + sums[c][i]);
      }
  }

  // Those of `count` keys from the tile's `start`th. They are minus infinity where the mask is not set.
  void score(Column* dots, const Tile& tile, int64_t start, int64_t count, const Column* transposed) const {
    using Bits = decltype(V{} < V{});
    const int32_t* ids = tile.ids + start;
    multiply(dots, k.of(tile.batch, tile.head / group), ids, count, transposed);
    Bits lane{};
    for (int i = 0; i < kLanes; ++i) lane[i] = 1 << i;
    const Acc factor = *scale;
    for (int64_t n = 0; n < count; ++n)
      SD_UNROLL_ALL for (int i = 0; i < kVectors; ++i) {
        const Bits is_set = (lane & (tile.words[ids[n]] >> i * kLanes)) != 0;
        dots[n][i] = is_set ? dots[n][i] * factor : V{} - Acc(__builtin_inf());
      }
    for (int r = 0; bias.data && r < tile.rows; ++r) {
      const auto* row = bias.of(tile.batch, tile.head)[tile.first + r];
      for (int64_t n = 0; n < count; ++n) at(dots, n, r) += load_one<Acc>(row + ids[n]);
    }
  }

  // Zero below the normal numbers, which are slow to compute with.
  static SD_INLINE V weight_of(V exponent) {
    const V least = V{} - (sizeof(Acc) == 4 ? 80 : 700);
    return exponent < least ? V{} : op::exp(exponent < least ? V{} : exponent);
  }

  void forward(const Tile& tile, Column* weights) const {
    constexpr Acc kInfinity = __builtin_inf();
    Column transposed[kWidth], sums[kWidth] = {}, peak, total = {};
    load_transposed(transposed, q, tile);
    score(weights, tile, 0, tile.count, transposed);
    for (int i = 0; i < kVectors; ++i) {
      V most = V{} - kInfinity;
      for (int64_t n = 0; n < tile.count; ++n) most = weights[n][i] > most ? weights[n][i] : most;
      peak[i] = most == -kInfinity ? V{} : most;
    }
    for (int64_t start = 0; start < tile.count; start += kChunk) {
      const int64_t count = min<int64_t>(kChunk, tile.count - start);
      for (int64_t n = start; n < start + count; ++n)
        for (int i = 0; i < kVectors; ++i) total[i] += weights[n][i] = weight_of(weights[n][i] - peak[i]);
      add_weighted(sums, v.of(tile.batch, tile.head / group), tile.ids + start, count, weights + start);
    }
    for (int i = 0; i < kVectors; ++i) {
      total[i] = total[i] == 0 ? V{} + 1 : total[i];  // a row with nothing set gives zeros
      const V inverse = 1 / total[i];
      for (int d = 0; d < kWidth; ++d) sums[d][i] *= inverse;
      peak[i] += op::log1p(total[i] - 1);
    }
    store_transposed(out, tile, sums);
    for (int r = 0; r < tile.rows; ++r) *logsumexp.of(tile.batch, tile.head)[tile.first + r] = at(&peak, 0, r);
  }

  void backward(const Tile& tile) const {
    Column of_q[kWidth], of_grad[kWidth], sums[kWidth], weights[kChunk] = {}, slopes[kChunk] = {}, norm = {}, mean = {};
    const int64_t batch = tile.batch, shared = tile.head / group;
    load_transposed(of_q, q, tile), load_transposed(of_grad, grad, tile), load_transposed(sums, out, tile);
    for (int d = 0; d < kWidth; ++d)
      for (int i = 0; i < kVectors; ++i) mean[i] += of_grad[d][i] * exchange(sums[d][i], V{});
    for (int r = 0; r < tile.rows; ++r) at(&norm, 0, r) = *logsumexp.of(batch, tile.head)[tile.first + r];
    const Acc factor = *scale;
    for (int64_t start = 0; start < tile.count; start += kChunk) {
      const int count = min<int64_t>(kChunk, tile.count - start);
      const int32_t* ids = tile.ids + start;
      score(weights, tile, start, count, of_q);
      multiply(slopes, v.of(batch, shared), ids, count, of_grad);
      for (int n = 0; n < count; ++n)
        for (int i = 0; i < kVectors; ++i) {
          weights[n][i] = weight_of(weights[n][i] - norm[i]);
          slopes[n][i] = weights[n][i] * (slopes[n][i] - mean[i]) * factor;
        }
      add_weighted(sums, k.of(batch, shared), ids, count, slopes);
      add_to_rows(grad_v.of(batch, shared), ids, count, weights, grad, tile);
      add_to_rows(grad_k.of(batch, shared), ids, count, slopes, q, tile);
    }
    store_transposed(grad_q, tile, sums);
  }

  // In backward one thread has all the queries of a key's head, so no sum depends on the threads.
  void run() const {
    const int64_t tiles = (queries + kMaskRows - 1) / kMaskRows, shared = heads / group, room = keys + kChunk;
    const int64_t pieces = grad.data ? batches * shared : batches * heads * tiles;
    int64_t next = 0;
    parallel_for(tasks, tasks, [&](int64_t task) {
      int32_t* ids = lists + task * room;
      for (int64_t n; (n = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < pieces;) {
        if (!grad.data) {
          forward(tile_at(n / tiles / heads, n / tiles % heads, n % tiles, ids), reinterpret_cast<Column*>(scores) + task * room);
          continue;
        }
        for (int64_t j = 0; j < keys; ++j) {
          std::memset(grad_k.of(n / shared, n % shared)[j], 0, kWidth * sizeof(Acc));
          std::memset(grad_v.of(n / shared, n % shared)[j], 0, kWidth * sizeof(Acc));
        }
        for (int64_t t = 0; t < group * tiles; ++t) backward(tile_at(n / shared, n % shared * group + t / tiles, t % tiles, ids));
      }
    });
  }
};

}  // namespace sd
