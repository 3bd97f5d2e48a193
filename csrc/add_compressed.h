// a + alpha * b, for two compressed matrices whose rows are sorted. Stage 0 counts, and stage 1 writes.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Index, Value and Acc, and the constant kPlaces.
template <class Config>
struct AddCompressed {
  using Index = typename Config::Index;
  using Value = typename Config::Value;
  using Acc = typename Config::Acc;

  struct Matrix {
    Index *offsets, *ids;
    Value* values;
  };

  // Where a task starts in a, in b and in the result. That may be inside a long row.
  struct Cut {
    int64_t row, p, q, k;
  };

  struct Spans {
    int64_t p, p_end, q, q_end;
  };

  // In the order in which the launcher packs them.
  Matrix a, b, out;
  int32_t *a_places, *b_places;  // if kPlaces, where each entry goes
  const Acc* alpha;
  Cut* cuts;  // tasks + 1, zeroed
  int64_t rows, stage, tasks, threads;

  int64_t cost_before(int64_t row) const { return row + a.offsets[row] + b.offsets[row]; }

  static int64_t place_of(Index id, const Matrix& m, int64_t row) {
    return first_false(m.offsets[row], m.offsets[row + 1], [&](int64_t k) { return m.ids[k] < id; });
  }

  Cut cut_at(int64_t cost, const Cut& before) const {
    const int64_t row = first_false(0, rows, [&](int64_t row) { return cost_before(row + 1) <= cost; });
    int64_t p = a.offsets[row], q = b.offsets[row];
    if (row < rows && cost - cost_before(row) > 1) {
      const int64_t in_a = a.offsets[row + 1] - p, in_b = b.offsets[row + 1] - q;
      const double share = double(cost - cost_before(row)) / (in_a + in_b + 1);
      const Index id = in_a > in_b ? a.ids[p + int64_t(share * in_a)] : b.ids[q + int64_t(share * in_b)];
      p = place_of(id, a, row), q = place_of(id, b, row);
    }
    return {row, max(p, before.p), max(q, before.q), 0};  // in order even if the ids are not
  }

  // Calls visit(spans), and end_row(row) after the last part of each row.
  template <class Visit, class EndRow>
  SD_INLINE void for_each_row(int64_t task, const Visit& visit, const EndRow& end_row) const {
    const int64_t last = cuts[task + 1].row;
    int64_t p = cuts[task].p, q = cuts[task].q;
    for (int64_t row = cuts[task].row; row < last; ++row) {
      const int64_t p_end = a.offsets[row + 1], q_end = b.offsets[row + 1];
      visit(Spans{exchange(p, p_end), p_end, exchange(q, q_end), q_end});
      end_row(row);
    }
    visit(Spans{p, cuts[task + 1].p, q, cuts[task + 1].q});
  }

  // Which side comes next cannot be predicted, so neither loop branches on it.
  SD_INLINE int64_t count(Spans spans) const {
    auto [p, p_end, q, q_end] = spans;
    int64_t steps = 0;
    for (; (p < p_end) & (q < q_end); ++steps) {
      const Index i = a.ids[p], j = b.ids[q];
      p += i <= j, q += j <= i;
    }
    return steps + (p_end - p) + (q_end - q);
  }

  static SD_INLINE Acc kept_if(bool keep, Acc value) {
    using Bits = std::conditional_t<sizeof(Acc) == 4, int32_t, int64_t>;
    return bit_cast<Acc>(Bits(bit_cast<Bits>(value) & -Bits(keep)));
  }

  SD_INLINE void write(Spans spans, int64_t& k, Acc scale) const {
    auto [p, p_end, q, q_end] = spans;
    const auto put = [&](Index id, Acc value) { out.ids[k] = id, store(out.values + k++, Vec<Acc, 1>{value}); };
    while ((p < p_end) & (q < q_end)) {
      const Index i = a.ids[p], j = b.ids[q];
      if constexpr (Config::kPlaces) a_places[p] = b_places[q] = k;  // that of the one that waits is written again
      put(min(i, j), kept_if(i <= j, load_one<Acc>(a.values + p)) + kept_if(j <= i, scale * load_one<Acc>(b.values + q)));
      p += i <= j, q += j <= i;
    }
    if constexpr (Config::kPlaces) {
      for (int64_t i = p; i < p_end; ++i) a_places[i] = k + i - p;
      for (int64_t i = q; i < q_end; ++i) b_places[i] = k + i - q;
    }
    for (; p < p_end; ++p) put(a.ids[p], load_one<Acc>(a.values + p));
    for (; q < q_end; ++q) put(b.ids[q], scale * load_one<Acc>(b.values + q));
  }

  void count_all() const {
    for (int64_t task = 1; task <= tasks; ++task) cuts[task] = cut_at(cost_before(rows) * task / tasks, cuts[task - 1]);
    parallel_for(tasks, threads, [&](int64_t task) {
      const AddCompressed self = *this;
      int64_t total = 0;
      self.for_each_row(task, [&](Spans spans) SD_INLINE_LAMBDA { total += self.count(spans); }, [](int64_t) {});
      cuts[task + 1].k = total;
    });
    for (int64_t task = 0; task < tasks; ++task) cuts[task + 1].k += cuts[task].k;
  }

  void run() const {
    if (stage == 0) return count_all();
    advise_huge_pages(out.ids, cuts[tasks].k * sizeof(Index));
    advise_huge_pages(out.values, cuts[tasks].k * sizeof(Value));
    out.offsets[0] = 0;
    parallel_for(tasks, threads, [&](int64_t task) {
      const AddCompressed self = *this;
      const Acc scale = *alpha;
      int64_t k = cuts[task].k;
      self.for_each_row(
          task, [&](Spans spans) SD_INLINE_LAMBDA { self.write(spans, k, scale); },
          [&](int64_t row) { self.out.offsets[row + 1] = k; });
    });
  }
};

}  // namespace sd
