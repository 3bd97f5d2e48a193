// For each row i, the sum over k in [offsets[i], offsets[i + 1]) of weights[order[k]] * x[index[k]].
//
// Note [Tiles]
// A tile of kVectors vectors is summed in registers. Nothing is masked: a last tile or a last vector that
// would pass the end of the row is moved back to end there, and computes a few columns twice.
#pragma once

#include "row_shares.h"
#include "vec.h"

namespace sd {

// Config names the types Offset, Index, Order, Weight (void where absent), Input and Acc, and the constants
// kLanes, kVectors and kBlock.
template <class Config>
struct SegmentSums {
  using Acc = typename Config::Acc;
  using Input = typename Config::Input;
  using Order = typename Config::Order;
  static constexpr int kLanes = Config::kLanes, kVectors = Config::kVectors, kTile = kLanes * kVectors;
  static constexpr int64_t kBlock = Config::kBlock;
  static constexpr bool kIndexed = !std::is_void_v<typename Config::Index>;
  static constexpr bool kWeighted = !std::is_void_v<typename Config::Weight>;
  static constexpr bool kOrdered = !std::is_void_v<Order>;
  static constexpr int kAhead = 16;  // entries between a prefetch and its use
  static constexpr int kWindow = 2048;  // entries, and rows, of a single column that are summed together
  static constexpr int kWide = __BIGGEST_ALIGNMENT__ / sizeof(Acc);
  using V = Vec<Acc, kLanes>;
  using Wide = Vec<Acc, kWide>;
  using Mask = std::conditional_t<sizeof(Acc) == 4, int32_t, int64_t>;

  // In the order in which the launcher packs them.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  const Order* order;
  const typename Config::Weight* weights;
  const Input* x;
  Acc* partials;
  int64_t x_stride, x_rows, rows, nnz, width, threads;
  bool* valid;  // cleared if an index is out of range; null if they were checked before

  struct Tile {
    int64_t start, last;  // the first column, and from there to the last vector
    V sums[kVectors];
    SD_INLINE int64_t at(int vector) const { return vector == kVectors - 1 ? last : vector * kLanes; }
  };

  SD_INLINE Tile tile_at(int64_t column) const {
    const int64_t start = width < kTile ? 0 : min(column, width - kTile);
    return {start, min<int64_t>(kTile, width) - kLanes, {}};
  }

  SD_INLINE Acc weight_of(int64_t k) const {
    if constexpr (kOrdered) return load_one<Acc>(weights + order[k]);
    else if constexpr (kWeighted) return load_one<Acc>(weights + k);
    else return 1;
  }

  // Returns an index that is safe to read.
  SD_INLINE int64_t refuse() const {
    if (valid) __atomic_store_n(valid, false, __ATOMIC_RELAXED);
    return 0;
  }

  // Checking a caller's own index here costs less than comparing it with a checked copy.
  SD_INLINE bool is_in_range(int64_t k) const {
    if constexpr (kIndexed) return uint64_t(int64_t(index[k])) < uint64_t(x_rows);
    return true;
  }

  SD_INLINE int64_t source_of(int64_t k) const {
    if constexpr (kIndexed) return __builtin_expect(is_in_range(k), 1) ? index[k] : refuse();
    return k;
  }

  // For a single column, whose x is contiguous. GCC would keep a one-lane vector in memory.
  SD_INLINE Acc term(int64_t k) const { return weight_of(k) * load_one<Acc>(x + source_of(k)); }

  SD_INLINE Acc sum_column(int64_t begin, int64_t end) const {
    Acc sum = 0;
    for (int64_t k = begin; k < end; ++k) sum += term(k);
    return sum;
  }

  template <bool kPrefetches = true>
  SD_INLINE void add_entries(Tile& tile, int64_t begin, int64_t end) const {
    if constexpr (kTile == 1) {
      tile.sums[0][0] += sum_column(begin, end);
      return;
    }
    const Input* columns = x + tile.start;
    for (int64_t k = begin; k < end; ++k) {
      const int64_t ahead = min(k + kAhead, nnz - 1);
      const Input* source = columns + source_of(k) * x_stride;
      if constexpr (kIndexed && kPrefetches) {  // as an integer, because that index is not checked yet
        const uintptr_t later = uintptr_t(columns) + uint64_t(index[ahead]) * (x_stride * sizeof(Input));
        prefetch<kTile * sizeof(Input)>(reinterpret_cast<const void*>(later));
      }
      if constexpr (kOrdered && kPrefetches) __builtin_prefetch(weights + order[ahead]);
      const Acc weight = weight_of(k);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) tile.sums[v] += weight * load<Acc, kLanes>(source + tile.at(v));
    }
  }

  void sum_block(int64_t block) const {
    for (int64_t column = 0; column < width; column += kTile) {
      Tile tile = tile_at(column);
      add_entries(tile, block * kBlock, (block + 1) * kBlock);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) store(partials + block * width + tile.start + tile.at(v), tile.sums[v]);
    }
  }

  // Calls emit(sums, column) for each vector of the row.
  template <class Emit>
  SD_INLINE void sum_row(int64_t row, const Emit& emit) const {
    const uint64_t begin = offsets[row], end = offsets[row + 1];
    const uint64_t first_block = (begin + kBlock - 1) / kBlock, end_block = end / kBlock;
    for (int64_t column = 0; column < width; column += kTile) {
      Tile tile = tile_at(column);
      int64_t rest = begin;
      if (__builtin_expect(first_block < end_block, 0)) {
        add_entries(tile, begin, first_block * kBlock);
        for (uint64_t block = first_block; block < end_block; ++block) {
          const Acc* partial = partials + block * width + tile.start;
#pragma GCC unroll 16
          for (int v = 0; v < kVectors; ++v) tile.sums[v] += load<Acc, kLanes>(partial + tile.at(v));
        }
        rest = end_block * kBlock;
      }
      add_entries(tile, rest, end);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) emit(tile.sums[v], tile.start + tile.at(v));
    }
  }

  // Whether all operands fit in a core's own cache, and a row in one tile, with no partial sums.
  bool is_small() const { return kTile > 1 && width <= kTile && !partials && x_rows * x_stride + 2 * nnz <= 1 << 17; }

  template <class Emit>
  SD_INLINE void sum_small_rows(int64_t first_row, int64_t end_row, const Emit& emit) const {
    for (int64_t row = first_row; row < end_row; ++row) {
      Tile tile = tile_at(0);
      add_entries<false>(tile, offsets[row], offsets[row + 1]);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) emit(row, tile.sums[v], tile.at(v));
    }
  }

  // The first `count` of these terms, up to kCount vectors of them. It reads that many in any case.
  template <int kCount>
  static SD_INLINE Wide leading(const Acc* terms, int64_t count) {
    static constexpr struct Masks {
      Mask bits[2 * kCount * kWide] = {};
      constexpr Masks() {
        for (int i = 0; i < kCount * kWide; ++i) bits[i] = -1;
      }
    } kMasks;
    const Mask* mask = kMasks.bits + kCount * kWide - min<int64_t>(count, kCount * kWide);
    const auto kept = [&](int at) SD_INLINE_LAMBDA {
      return bit_cast<Wide>(bit_cast<Vec<Mask, kWide>>(load<Acc, kWide>(terms + at)) & load_bits<Mask, kWide>(mask + at));
    };
    Wide sum = kept(0);
#pragma GCC unroll 4
    for (int v = 1; v < kCount; ++v) sum += kept(v * kWide);
    return sum;
  }

  // Gives up at an index that it cannot read, because a check that rejoins is slower.
  SD_INLINE bool put_16_terms(int64_t k, Acc* terms) const {
    if constexpr (kHasGathers && kIndexed && !kOrdered && std::is_same_v<Input, Acc>) {
      using Id = std::make_unsigned_t<typename Config::Index>;
      const Id last = min<int64_t>(x_rows - 1, INT32_MAX);
      for (int i = 0; i < 16; i += kWide) {
        const auto ids = load_bits<Id, kWide>(index + k + i);
        if (any_lane<Id, kWide>((ids | (last - ids)) >> (8 * sizeof(Id) - 1))) return false;
        Wide found = gather(x, __builtin_convertvector(ids, Vec<int32_t, kWide>));
        if constexpr (kWeighted) found *= load<Acc, kWide>(weights + k + i);
        store(terms + i, found);
      }
    } else {
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        if (__builtin_expect(!is_in_range(k + i), 0)) return false;
        terms[i] = term(k + i);
      }
    }
    return true;
  }

  // With one column, a loop for each row would spend its time on mispredicted branches. So all terms of these
  // rows come first, then the start of each row without a branch, and last the rest of the longer ones.
  [[gnu::noinline]] void sum_window(int64_t first_row, int64_t count, Acc* __restrict sums) const {
    Acc terms[kWindow + 4 * kWide];
    const auto* __restrict bounds = offsets + first_row;
    const int64_t start = bounds[0], end = bounds[count];
    const SegmentSums self = *this;  // which stays in registers
    int64_t k = start;
    for (; k + 16 <= end; k += 16) {
      if constexpr (kIndexed) prefetch_stream(self.index + k + 512);
      if constexpr (kWeighted && !kOrdered) prefetch_stream(self.weights + k + 512);
      if (__builtin_expect(!self.put_16_terms(k, terms + k - start), 0)) break;
    }
    for (; k < end; ++k) terms[k - start] = self.term(k);
    std::memset(terms + end - start, 0, 4 * kWide * sizeof(Acc));

    int longer[kWindow], longer_count = 0;
    for (int row = 0; row < count; ++row) {
      const int64_t length = bounds[row + 1] - bounds[row];
      sums[row] = sum_lanes<Acc, kWide>(leading<2>(terms + bounds[row] - start, length));
      longer[longer_count] = row;
      longer_count += length > 2 * kWide;
    }
    for (int i = 0; i < longer_count; ++i) {
      const int64_t row = longer[i], stop = bounds[row + 1];
      Wide sum{};
      k = bounds[row] + 2 * kWide;
      do sum += leading<4>(terms + k - start, stop - k);
      while ((k += 4 * kWide) < stop);
      sums[row] += sum_lanes<Acc, kWide>(sum);
    }
  }

  // Calls emit(row, sums, column) for these rows.
  template <class Emit>
  SD_INLINE void sum_rows(int64_t first_row, int64_t end_row, const Emit& emit) const {
    for (int64_t row = first_row; row < end_row;) {
      if (kTile > 1 || offsets[row + 1] - offsets[row] > kWindow) {
        sum_row(row, [&](auto sum, int64_t column) SD_INLINE_LAMBDA { emit(row, sum, column); });
        ++row;
      } else if constexpr (kTile == 1) {
        const int64_t count = first_false(1, min<int64_t>(end_row - row, kWindow), [&](int64_t n) {
          return offsets[row + n + 1] - offsets[row] <= kWindow;
        });
        Acc sums[kWindow];
        sum_window(row, count, sums);
        for (int64_t i = 0; i < count; ++i) emit(row++, V{sums[i]}, 0);
      }
    }
  }

  // Shares the rows out as visit(task, first_row, end_row). Finishing a row costs `row_cost` entries.
  template <class Visit>
  void for_each_task(int64_t row_cost, const Visit& visit) const {
    const RowShares<typename Config::Offset, kBlock> shares{offsets, rows, nnz, width, threads};
    if (partials) shares.for_each_inner_block([&](int64_t block) { sum_block(block); });
    shares.for_each_task(row_cost, visit);
  }
};

}  // namespace sd
