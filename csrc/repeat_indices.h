// out[d, p] = source_d[p / step_d % size_d], where no source stands for 0, 1, 2, ...
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

template <class Config>
struct RepeatIndices {
  struct Dimension {
    const typename Config::Index* source;
    int64_t step, size;
  };

  // In the order in which the launcher packs them.
  const Dimension* dims;
  typename Config::Index* out;
  int64_t rank, total, threads;

  static void write(const Dimension dim, typename Config::Index* __restrict row, int64_t p, int64_t end) {
    for (int64_t q = p / dim.step % dim.size, repeats = dim.step - p % dim.step; p < end; repeats = dim.step) {
      const int64_t run = min(dim.step == 1 ? dim.size - q : repeats, end - p);
      if (dim.step > 1) {
        const int64_t id = dim.source ? dim.source[q] : q;
        for (int64_t i = 0; i < run; ++i) row[p + i] = id;
      } else if (dim.source) {
        std::memcpy(row + p, dim.source + q, run * sizeof *row);
      } else {
        for (int64_t i = 0; i < run; ++i) row[p + i] = q + i;
      }
      p += run;
      q = dim.step == 1 || q + 1 == dim.size ? 0 : q + 1;
    }
  }

  void run() const {
    advise_huge_pages(out, rank * total * sizeof *out);
    const int64_t pieces = task_count(total, 1 << 19, threads);
    parallel_for(rank * pieces, rank * total < 1 << 16 ? 1 : threads, [&](int64_t task) {
      const int64_t d = task / pieces, piece = task % pieces;
      write(dims[d], out + d * total, total * piece / pieces, total * (piece + 1) / pieces);
    });
  }
};

}  // namespace sd
