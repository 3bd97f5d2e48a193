// out[i, c] = the first entry of row i at which sign * weights[order[k]] * x[index[k], c] is greatest. NaN is
// the greatest of all, and an empty row gives nnz.
#pragma once

#include "row_shares.h"
#include "vec.h"

namespace sd {

// Config is that of SegmentSums. Tiles are single vectors, and the last one overlaps; see Note [Tiles].
template <class Config>
struct SegmentArgmax {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes;
  static constexpr int64_t kBlock = Config::kBlock;
  using V = Vec<Acc, kLanes>;
  using Steps = decltype(V{} > V{});  // integers as wide as Acc

  // In the order in which the launcher packs them.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  const typename Config::Order* order;
  const typename Config::Weight* weights;
  const typename Config::Input* x;
  int64_t* out;
  char* partials;  // a Best for each block and tile
  int64_t x_stride, rows, nnz, width, sign, threads;

  SD_INLINE int64_t entry(int64_t k) const {
    if constexpr (std::is_void_v<typename Config::Order>) return k;
    else return order[k];
  }

  SD_INLINE const typename Config::Input* source(int64_t k) const {
    if constexpr (std::is_void_v<typename Config::Index>) return x + k * x_stride;
    else return x + index[k] * x_stride;
  }

  SD_INLINE V term(int64_t k, int64_t column) const {
    Acc weight = sign;
    if constexpr (!std::is_void_v<typename Config::Weight>) weight *= load_one<Acc>(weights + entry(k));
    return weight * load<Acc, kLanes>(source(k) + column);
  }

  struct Best {
    V value;
    Steps at;

    SD_INLINE void consider(Best later) {
      const Steps better = (value == value) & ~(later.value <= value);
      value = better ? later.value : value, at = better ? later.at : at;
    }
  };

  SD_INLINE Best search(int64_t begin, int64_t end, int64_t column) const {
    Steps at = Steps{} + int32_t(begin);
    Best best{term(begin, column), at};
    for (int64_t k = begin + 1; k < end; ++k) {
      __builtin_prefetch(source(min(k + 16, nnz - 1)) + column);
      best.consider({term(k, column), at += 1});
    }
    return best;
  }

  char* partial(int64_t block, int64_t tile) const {
    return partials + (block * ((width + kLanes - 1) / kLanes) + tile) * sizeof(Best);
  }

  int64_t column_of(int64_t tile) const { return min(tile * kLanes, width - kLanes); }

  // See Note [Long rows]. Its ends overlap its blocks by an entry, so that neither is empty.
  Best search_long(int64_t begin, int64_t end, int64_t tile) const {
    const int64_t first_block = (begin + kBlock - 1) / kBlock, end_block = end / kBlock;
    Best best = search(begin, first_block * kBlock + 1, column_of(tile)), other;
    for (int64_t block = first_block; block < end_block; ++block) {
      std::memcpy(&other, partial(block, tile), sizeof other);
      best.consider(other);
    }
    best.consider(search(end_block * kBlock - 1, end, column_of(tile)));
    return best;
  }

  void search_row(int64_t row) const {
    const int64_t begin = offsets[row], end = offsets[row + 1];
    const bool is_long = (begin + kBlock - 1) / kBlock < end / kBlock;
    for (int64_t tile = 0; tile * kLanes < width; ++tile) {
      const int64_t column = column_of(tile);
      const Best best = is_long ? search_long(begin, end, tile) : begin < end ? search(begin, end, column) : Best{};
      for (int i = 0; i < kLanes; ++i) out[row * width + column + i] = begin < end ? entry(best.at[i]) : nnz;
    }
  }

  void run() const {
    const RowShares<typename Config::Offset, kBlock> shares{offsets, rows, nnz, width, threads};
    if (partials) shares.for_each_inner_block([&](int64_t block) {
      for (int64_t tile = 0; tile * kLanes < width; ++tile) {
        const Best best = search(block * kBlock, (block + 1) * kBlock, column_of(tile));
        std::memcpy(partial(block, tile), &best, sizeof best);
      }
    });
    shares.for_each_task(2, [this](int64_t, int64_t first_row, int64_t end_row) {
      const SegmentArgmax self = *this;
      for (int64_t row = first_row; row < end_row; ++row) self.search_row(row);
    });
  }
};

}  // namespace sd
