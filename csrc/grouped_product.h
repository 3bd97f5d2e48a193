// out[k] = x[k] @ other[type of k], or out[t] = the sum of outer(x[k], other[k]) over the rows of type t.
//
// A task takes one piece of the rows, in the order of their types. Its share of type t's sum goes to the
// partial sum `piece + t`, which no other task has, so a sum has one order for any number of threads.
#pragma once

#include "tiles.h"

namespace sd {

template <class Config>
struct GroupedProduct {
  using T = typename Config::T;
  using Acc = typename Config::Acc;
  using V = Vec<Acc, Config::kLanes>;
  static constexpr int kInner = Config::kInner, kColumns = Config::kColumns, kTile = tiles::kTile;
  static constexpr int kFrom = (kInner - 1) / Config::kLanes + 1, kTo = (kColumns - 1) / Config::kLanes + 1;
  static constexpr int64_t kPiece = Config::kPiece, kMatrix = kInner * kColumns;

  // In the order in which the launcher packs them.
  const typename Config::Offset* offsets;
  const typename Config::Order* order;
  const T *x, *other;
  T* out;
  Acc* partials;
  int64_t types, nnz, threads;

  int64_t row_at(int64_t k) const { return order ? order[k] : k; }

  template <int kWidth, int kVectors>
  void load_tile(V (*tile)[kVectors], const T* rows, int64_t first, int count) const {
    for (int t = 0; t < count; ++t) {
      prefetch<kWidth * sizeof(T)>(rows + row_at(min(first + t + tiles::kAhead, nnz - 1)) * kWidth);
      tiles::load_row<kWidth>(tile[t], rows + row_at(first + t) * kWidth);
    }
  }

  void run_piece(int64_t piece) const {
    V matrix[kInner][kTo], left[kTile][kFrom] = {}, right[kTile][kTo];
    const int64_t last = min((piece + 1) * kPiece, nnz);
    for (int64_t at = piece * kPiece; at < last;) {
      const int64_t type = row_holding(offsets, types, at), end = min<int64_t>(offsets[type + 1], last);
      if constexpr (Config::kIsOuter) std::memset(matrix, 0, sizeof matrix);
      else tiles::load_matrix<kColumns>(matrix, other + type * kMatrix);
      for (int count; (count = min<int64_t>(kTile, end - at)); at += count) {
        load_tile<kInner>(left, x, at, count);
        if constexpr (Config::kIsOuter) {
          load_tile<kColumns>(right, other, at, count);
          tiles::add_outer(matrix, left, right, count);
        } else {
          tiles::product(right, left, matrix, count);
          for (int t = 0; t < count; ++t) tiles::store_row<kColumns>(out + row_at(at + t) * kColumns, right[t]);
        }
      }
      if constexpr (Config::kIsOuter)
        for (int r = 0; r < kInner; ++r)
          tiles::store_row<kColumns>(partials + (piece + type) * kMatrix + r * kColumns, matrix[r]);
    }
  }

  void add_pieces(int64_t type) const {
    const int64_t begin = offsets[type], end = offsets[type + 1];
    for (int r = 0; r < kInner; ++r) {
      V sum[kTo] = {}, part[kTo];
      for (int64_t piece = begin / kPiece; begin < end && piece * kPiece < end; ++piece) {
        tiles::load_row<kColumns>(part, partials + (piece + type) * kMatrix + r * kColumns);
        for (int v = 0; v < kTo; ++v) sum[v] += part[v];
      }
      tiles::store_row<kColumns>(out + type * kMatrix + r * kColumns, sum);
    }
  }

  void run() const {
    advise_huge_pages(out, (Config::kIsOuter ? types * kMatrix : nnz * kColumns) * sizeof(T));
    parallel_for((nnz + kPiece - 1) / kPiece, threads, [&](int64_t piece) { run_piece(piece); });
    if constexpr (Config::kIsOuter) parallel_for(types, nnz > kPiece ? threads : 1, [&](int64_t type) { add_pieces(type); });
  }
};

}  // namespace sd
