// Reads a dense mask into words of bits.
//
// Note [Tiled masks]
// A tile is kMaskRows rows of a mask. It has one word for each column, whose bit r tells whether row r is set
// there. A multiplied mask is set where it is not zero. An added one, as attention has it, is set unless it is
// so far below the rest of its row that a softmax gives zero.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

constexpr int kMaskRows = 16;

// Config names the types T and Acc, and the constants kLanes, kIsAdded and kLowest.
template <class Config>
struct TileMask {
  using T = typename Config::T;
  using Acc = typename Config::Acc;
  enum Count { kEntries, kColumns, kHasBias };
  enum Found { kIsHigh = 1, kIsNotZero = 2 };

  // In the order in which the launcher packs them. Only every `step`th tile is read.
  const T* mask;
  int32_t* words;
  int64_t* counts;
  int64_t batch_stride, head_stride, row_stride, batches, heads, rows, columns, step, threads;

  template <int N>
  static SD_INLINE Vec<int32_t, N> add_to_words(const T* row, int32_t* words, int32_t bits, Acc lowest) {
    using Words = Vec<int32_t, N>;
    const auto x = load<Acc, N>(row);
    const auto where = [](auto holds) SD_INLINE_LAMBDA { return __builtin_convertvector(holds, Words); };
    const Words is_set = Config::kIsAdded ? ~where(x <= lowest) : where(x != 0);
    const Words all = load_bits<int32_t, N>(words) | (is_set & bits);
    std::memcpy(words, &all, sizeof all);
    return (where(x > lowest / 2) & int(kIsHigh)) | (is_set & where(x != 0) & int(kIsNotZero));
  }

  int add_row(const T* row, int32_t* words, int32_t bits, Acc lowest) const {
    constexpr int kLanes = Config::kLanes;
    const int64_t end = columns;
    Vec<int32_t, kLanes> lanes{};
    int64_t at = 0;
    int found = 0;
    for (; at + kLanes <= end; at += kLanes) lanes |= add_to_words<kLanes>(row + at, words + at, bits, lowest);
    for (; at < end; ++at) found |= add_to_words<1>(row + at, words + at, bits, lowest)[0];
    for (int i = 0; i < kLanes; ++i) found |= lanes[i];
    return Config::kIsAdded ? found : kIsHigh;
  }

  void read_tile(int64_t tile, int64_t tiles) const {
    const int64_t matrix = tile / tiles, first = tile % tiles * kMaskRows;
    const T* source = mask + matrix / heads * batch_stride + matrix % heads * head_stride;
    int32_t* own = words + tile * columns;
    std::memset(own, 0, columns * sizeof *own);
    int64_t entries = 0, used = 0, has_bias = 0;
    for (int64_t r = first; r < min(first + kMaskRows, rows); ++r) {
      const int32_t bits = rows == 1 ? (1 << kMaskRows) - 1 : 1 << (r - first);  // one row serves all
      int found = add_row(source + r * row_stride, own, bits, Config::kLowest);
      if (!(found & kIsHigh)) found = add_row(source + r * row_stride, own, bits, -Acc(__builtin_inf()));
      has_bias |= found & kIsNotZero;
    }
    for (int64_t j = 0; j < columns; ++j) entries += __builtin_popcount(own[j]), used += own[j] != 0;
    __atomic_fetch_add(counts + kEntries, rows == 1 ? used : entries, __ATOMIC_RELAXED);
    __atomic_fetch_add(counts + kColumns, used, __ATOMIC_RELAXED);
    __atomic_fetch_or(counts + kHasBias, has_bias, __ATOMIC_RELAXED);
  }

  void run() const {
    const int64_t tiles = (rows + kMaskRows - 1) / kMaskRows, read = batches * heads * tiles / step;
    counts[kEntries] = counts[kColumns] = counts[kHasBias] = 0;
    parallel_for(read, read * columns > 4096 ? threads : 1, [&](int64_t n) { read_tile(n * step + step / 2, tiles); });
  }
};

}  // namespace sd
