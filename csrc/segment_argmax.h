// out[i, c] = the first entry of row i at which sign * weights[order[k]] * x[index[k], c] is greatest. NaN is
// the greatest of all, and an empty row gives nnz.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config is that of SegmentSums. Tiles are single vectors, and the last one overlaps; see Note [Tiles].
template <class Config>
struct SegmentArgmax {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes;
  using V = Vec<Acc, kLanes>;
  using Steps = decltype(V{} > V{});  // integers as wide as Acc

  // In the order in which the launcher packs them.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  const typename Config::Order* order;
  const typename Config::Weight* weights;
  const typename Config::Input* x;
  int64_t* out;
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

  void search_row(int64_t row) const {
    const int64_t begin = offsets[row], end = offsets[row + 1];
    for (int64_t next = 0; next < width; next += kLanes) {
      const int64_t column = min(next, width - kLanes);
      V best = begin < end ? term(begin, column) : V{};
      Steps step{}, best_step{};
      for (int64_t k = begin + 1; k < end; ++k) {
        __builtin_prefetch(source(min(k + 16, nnz - 1)) + column);
        const V candidate = term(k, column);
        const Steps better = (best == best) & ~(candidate <= best);
        step += 1;
        best = better ? candidate : best;
        best_step = better ? step : best_step;
      }
      for (int i = 0; i < kLanes; ++i) out[row * width + column + i] = begin < end ? entry(begin + best_step[i]) : nnz;
    }
  }

  void run() const {
    const int64_t tasks = min(rows, task_count((nnz + rows) * width, 1 << 16, threads));
    parallel_for(tasks, threads, [&](int64_t task) {
      const SegmentArgmax self = *this;
      for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) self.search_row(row);
    });
  }
};

}  // namespace sd
