// out[k] = dot(p[row[k]], q[col[k]])
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Row, Col, P, Q, Acc and Output, and the constants kLanes and kVectors.
template <class Config>
struct SampledDot {
  using Acc = typename Config::Acc;
  static constexpr int kLanes = Config::kLanes, kVectors = Config::kVectors, kTile = kLanes * kVectors;
  static constexpr int kAhead = 12;  // entries between a prefetch and its use
  using V = Vec<Acc, kLanes>;

  // In the order in which the launcher packs them.
  const typename Config::Row* row;
  const typename Config::Col* col;
  const typename Config::P* p;
  const typename Config::Q* q;
  typename Config::Output* out;
  int64_t p_stride, q_stride, nnz, width, threads;

  void dot_entries(int64_t begin, int64_t end) const {
    // A local copy stays in registers, where stores through `out` could alias *this.
    const auto [row, col, p, q, out, p_stride, q_stride, nnz, width, threads] = *this;
    // The last vector is moved back to end with the row, and drops the lanes that were counted already.
    V lane{};
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    const auto uncounted = lane >= Acc(kLanes - width % kLanes);

    for (int64_t k = begin; k < end; ++k) {
      const int64_t ahead = min(k + kAhead, nnz - 1);
      const auto *left = p + row[k] * p_stride, *next_left = p + row[ahead] * p_stride;
      const auto *right = q + col[k] * q_stride, *next_right = q + col[ahead] * q_stride;
      const auto product = [&](int64_t at) { return load<Acc, kLanes>(left + at) * load<Acc, kLanes>(right + at); };
      V even{}, odd{};
      int64_t at = 0;
      for (; at + kTile <= width; at += kTile) {
        if constexpr (Config::kRowsInOrder) __builtin_prefetch(next_left + at);
        else prefetch<kTile * sizeof(*p)>(next_left + at);
        prefetch<kTile * sizeof(*q)>(next_right + at);
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) (v % 2 ? odd : even) += product(at + v * kLanes);
      }
      // Vectors go on alternating, so that the tile changes no bit.
      for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
        __builtin_prefetch(next_right + at);
        even += product(at), odd += product(at + kLanes);
      }
      if (at + kLanes <= width) even += product(at), at += kLanes;
      if (at < width) odd += uncounted ? product(width - kLanes) : V{};
      store(out + k, Vec<Acc, 1>{sum_lanes<Acc, kLanes>(even + odd)});
    }
  }

  void run() const {
    advise_huge_pages(out, nnz * sizeof(*out));
    const int64_t tasks = task_count(nnz, 1 + (1 << 16) / (width + 8), threads);
    parallel_for(tasks, threads, [&](int64_t task) { dot_entries(nnz * task / tasks, nnz * (task + 1) / tasks); });
  }
};

}  // namespace sd
