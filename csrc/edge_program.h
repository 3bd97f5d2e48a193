// The loops around a generated program; see Note [Edge programs] and Note [Long rows].
//
// A row is done in parts: a group of heads, by a tile of columns (Note [Tiles]). A narrow value is one vector,
// with a lane for each head of the group, or with all lanes equal if the group has one head. A map without
// heads takes a group of entries instead.
#pragma once

#include "pointwise.h"
#include "row_shares.h"

namespace sd {

// What is subtracted from scores. If all so far are minus infinity, they must weigh nothing.
template <class V>
SD_INLINE V shift_for(V peak) { return peak == -__builtin_inff() ? V{} : peak; }

// Where vector v of a row of kWidth starts, and which of its lanes no earlier vector has covered.
template <int kLanes, int64_t kWidth>
SD_INLINE int64_t vector_start(int64_t v) { return min<int64_t>(v * kLanes, kWidth - kLanes); }

template <int kLanes, int64_t kWidth, class V>
SD_INLINE V new_lanes(int64_t v, V x) {
  if (kWidth % kLanes == 0 || v < kWidth / kLanes) return x;
  V lane{};
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane >= float(kLanes - kWidth % kLanes) ? x : V{};
}

// Turns each score of a chunk into exp(score - shift), a whole vector at a time. The chunk has room for that.
template <int kGroup, class Acc, class N>
SD_INLINE void exponentiate(Acc* scores, int64_t entries, N shift) {
  constexpr int kWide = __BIGGEST_ALIGNMENT__ / sizeof(Acc), kLanes = sizeof(Acc) == 4 && kWide > kGroup ? kWide : kGroup;
  Vec<Acc, kLanes> shifts;
  for (int i = 0; i < kLanes; ++i) shifts[i] = shift[i % kGroup];
  for (int64_t at = 0; at < entries * kGroup; at += kLanes)
    store(scores + at, op::exp(load<Acc, kLanes>(scores + at) - shifts));
}

template <int kGroup, class Acc, class N>
SD_INLINE void store_narrow(Acc* target, N value) {
  if constexpr (kGroup == 1) *target = value[0];
  else store(target, value);
}

template <class N, int kGroup, class T>
SD_INLINE N load_narrow(const T* source) {
  using Acc = std::decay_t<decltype(N{}[0])>;
  if constexpr (kGroup == 1) return splat<N>(load_one<Acc>(source));
  else return load<Acc, kGroup>(source);
}

// A narrow value with the sum of each part's lanes, added in the order of sum_lanes.
template <class N, class V, int kCount>
SD_INLINE N sum_each(const V (&parts)[kCount]) {
  using Acc = std::decay_t<decltype(N{}[0])>;
  constexpr int kLanes = sizeof(V) / sizeof(Acc);
  N sums{};
  if constexpr (kCount == 1) {
    sums = splat<N>(sum_lanes<Acc, kLanes>(parts[0]));
  } else if constexpr (kLanes > 4) {
    Vec<Acc, kLanes / 2> halves[2], folded[kCount];
#pragma GCC unroll 16
    for (int g = 0; g < kCount; ++g) std::memcpy(halves, &parts[g], sizeof(V)), folded[g] = halves[0] + halves[1];
    sums = sum_each<N>(folded);
  } else if constexpr (kLanes == 4 && kCount == 4) {
    const V a = parts[0], b = parts[1], c = parts[2], d = parts[3];
    const V ab = V{a[0], b[0], a[1], b[1]} + V{a[2], b[2], a[3], b[3]};
    const V cd = V{c[0], d[0], c[1], d[1]} + V{c[2], d[2], c[3], d[3]};
    sums = V{ab[0], ab[1], cd[0], cd[1]} + V{ab[2], ab[3], cd[2], cd[3]};
  } else {
#pragma GCC unroll 16
    for (int g = 0; g < kCount; ++g) sums[g] = sum_lanes<Acc, kLanes>(parts[g]);
  }
  return sums;
}

// Config names Offset and a Program, and the constants kGroup, kTile, kWidth, kBlock, kStateBytes, kIsMap
// and kOfEntries.
template <class Config>
struct EdgeProgram {
  using Program = typename Config::Program;
  using State = typename Program::State;
  static constexpr int64_t kBlock = Config::kBlock, kWidth = Config::kWidth, kTile = Config::kTile;
  static constexpr int64_t kTiles = (kWidth + kTile - 1) / kTile;
  static_assert(sizeof(State) <= Config::kStateBytes);

  // In the order in which the launcher packs them.
  const typename Config::Offset* offsets;
  char* partials;
  int64_t rows, work, threads;
  Program program;

  template <class Visit>
  SD_INLINE void for_each_part(const Visit& visit) const {
    for (int64_t head = 0, part = 0; head < program.heads(); head += Config::kGroup)
      for (int64_t tile = 0; tile < kTiles; ++tile)
        visit(part++, head, kWidth < kTile ? 0 : min(tile * kTile, kWidth - kTile));
  }

  char* partial(int64_t block, int64_t part) const {
    return partials + (block * (program.heads() / Config::kGroup) * kTiles + part) * Config::kStateBytes;
  }

  __attribute__((noinline)) State of_span(int64_t row, int64_t head, int64_t start, int64_t begin, int64_t end) const {
    return program.reduce(row, head, start, begin, end);
  }

  __attribute__((noinline)) void long_row(int64_t row, int64_t begin, int64_t end) const {
    const int64_t first_block = (begin + kBlock - 1) / kBlock, end_block = end / kBlock;
    for_each_part([&](int64_t part, int64_t head, int64_t start) {
      State state = of_span(row, head, start, begin, first_block * kBlock), other;
      for (int64_t block = first_block; block <= end_block; ++block) {
        if (block < end_block) std::memcpy(&other, partial(block, part), sizeof other);
        else other = of_span(row, head, start, end_block * kBlock, end);
        program.merge(state, other);
      }
      program.finish(state, row, head, start, end - begin);
    });
  }

  void reduce_rows() const {
    const RowShares<typename Config::Offset, kBlock> shares{offsets, rows, program.nnz, work, threads};
    if (partials) shares.for_each_inner_block([&](int64_t block) {
      const int64_t row = shares.row_of(block * kBlock);
      for_each_part([&](int64_t part, int64_t head, int64_t start) {
        const State state = of_span(row, head, start, block * kBlock, (block + 1) * kBlock);
        std::memcpy(partial(block, part), &state, sizeof state);
      });
    });
    shares.for_each_task(2, [this](int64_t, int64_t first_row, int64_t end_row) {
      // A local copy stays in registers, where stores through the outputs could alias *this.
      const EdgeProgram self = *this;
      for (int64_t row = first_row; row < end_row; ++row) {
        const uint64_t begin = self.offsets[row], end = self.offsets[row + 1];
        if (__builtin_expect((begin + kBlock - 1) / kBlock < end / kBlock, 0)) long_row(row, begin, end);
        else self.for_each_part([&](int64_t, int64_t head, int64_t start) SD_INLINE_LAMBDA {
          self.program.finish(self.program.reduce(row, head, start, begin, end), row, head, start, end - begin);
        });
      }
    });
  }

  void map_entries() const {
    const int64_t nnz = program.nnz, tasks = task_count(nnz, Config::kGroup + (1 << 16) / (work + 8), threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const EdgeProgram self = *this;
      const int64_t end = nnz * (task + 1) / tasks;
      for (int64_t k = nnz * task / tasks; k < end; k += Config::kOfEntries ? Config::kGroup : 1) {
        if constexpr (Config::kOfEntries) self.program.map(min(k, end - Config::kGroup), 0);
        else self.for_each_part([&](int64_t, int64_t head, int64_t) SD_INLINE_LAMBDA { self.program.map(k, head); });
      }
    });
  }

  void run() const {
    program.prepare_outputs(rows);
    if constexpr (Config::kIsMap) map_entries();
    else reduce_rows();
  }
};

}  // namespace sd
