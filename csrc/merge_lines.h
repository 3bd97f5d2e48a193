// a + alpha * b, for two compressed matrices whose lines are sorted. Stage 0 counts, and stage 1 writes.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Index, Value and Acc.
template <class Config>
struct MergeLines {
  using Index = typename Config::Index;
  using Value = typename Config::Value;
  using Acc = typename Config::Acc;

  struct Matrix {
    Index *offsets, *ids;
    Value* values;
  };

  // In the order in which the launcher packs them.
  Matrix a, b, out;
  const Acc* alpha;
  int64_t lines, stage, threads;

  // Which side comes next cannot be predicted, so neither loop branches on it.
  void count(int64_t line) const {
    int64_t p = a.offsets[line], q = b.offsets[line], steps = 0;
    const int64_t p_end = a.offsets[line + 1], q_end = b.offsets[line + 1];
    for (; (p < p_end) & (q < q_end); ++steps) {
      const Index i = a.ids[p], j = b.ids[q];
      p += i <= j, q += j <= i;
    }
    out.offsets[line + 1] = steps + (p_end - p) + (q_end - q);
  }

  static SD_INLINE Acc kept_if(bool keep, Acc value) {
    using Bits = std::conditional_t<sizeof(Acc) == 4, int32_t, int64_t>;
    return bit_cast<Acc>(Bits(bit_cast<Bits>(value) & -Bits(keep)));
  }

  void write(int64_t line, Acc scale) const {
    int64_t p = a.offsets[line], q = b.offsets[line], k = out.offsets[line];
    const int64_t p_end = a.offsets[line + 1], q_end = b.offsets[line + 1];
    const auto put = [&](Index id, Acc value) { out.ids[k] = id, store(out.values + k++, Vec<Acc, 1>{value}); };
    while ((p < p_end) & (q < q_end)) {
      const Index i = a.ids[p], j = b.ids[q];
      put(min(i, j), kept_if(i <= j, load_one<Acc>(a.values + p)) + kept_if(j <= i, scale * load_one<Acc>(b.values + q)));
      p += i <= j, q += j <= i;
    }
    for (; p < p_end; ++p) put(a.ids[p], load_one<Acc>(a.values + p));
    for (; q < q_end; ++q) put(b.ids[q], scale * load_one<Acc>(b.values + q));
  }

  void run() const {
    if (stage == 1) {
      advise_huge_pages(out.ids, out.offsets[lines] * sizeof(Index));
      advise_huge_pages(out.values, out.offsets[lines] * sizeof(Value));
    }
    const int64_t tasks = task_count(lines + a.offsets[lines] + b.offsets[lines], 1 << 13, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      const MergeLines self = *this;
      const Acc scale = *alpha;
      for (int64_t line = lines * task / tasks; line < lines * (task + 1) / tasks; ++line)
        stage == 0 ? self.count(line) : self.write(line, scale);
    });
  }
};

}  // namespace sd
