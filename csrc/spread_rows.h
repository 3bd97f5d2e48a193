// Adds the entries of some rows into zeros. kRows rows are interleaved, as block_linear reads them.
#pragma once

#include <cstring>

#include "runtime.h"
#include "vec.h"

namespace sd {

template <class Config>
struct SpreadRows {
  using Acc = typename Config::Acc;
  static constexpr int kRows = Config::kRows;

  // In the order in which the launcher packs them. `order` may be null.
  const typename Config::Offset* offsets;
  const typename Config::Index* index;
  const typename Config::Order* order;
  const typename Config::Weight* weights;
  Acc* dense;
  int64_t first_row, rows, columns, nnz, threads;

  // False if an index is bad.
  bool run() const {
    bool valid = true;
    advise_huge_pages(dense, rows * columns * sizeof(Acc));
    const int64_t bands = (rows + kRows - 1) / kRows, tasks = task_count(rows * columns, 1 << 16, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      for (int64_t band = bands * task / tasks; band < bands * (task + 1) / tasks; ++band) {
        Acc* out = dense + band * kRows * columns;
        std::memset(out, 0, kRows * columns * sizeof(Acc));
        for (int64_t i = 0, row = band * kRows; i < kRows && row < rows; ++i, ++row) {
          int64_t k = offsets[first_row + row];
          const int64_t end = offsets[first_row + row + 1];
          for (; 0 <= k && k < min(end, nnz) && uint64_t(index[k]) < uint64_t(columns); ++k)
            out[int64_t{index[k]} * kRows + i] += load_one<Acc>(weights + (order ? order[k] : k));
          if (k != end) __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
        }
      }
    });
    return valid && offsets[0] == 0 && (kRows > 1 || offsets[rows] == nnz);
  }
};

}  // namespace sd
