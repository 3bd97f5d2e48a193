// How the rows of a pattern are shared between threads.
//
// Note [Long rows]
// The entries are cut into blocks of kBlock, whatever the rows. A block that lies wholly inside one row is
// summed on its own in a first pass, and its row then adds these partial sums. So one long row is shared
// by all threads, its rounding error stays small, and no bit of a result depends on the thread count.
#pragma once

#include "runtime.h"

namespace sd {

template <class Offset, int64_t kBlock>
struct RowShares {
  const Offset* offsets;
  int64_t rows, nnz, width, threads;

  int64_t grain() const { return 1 + (1 << 16) / (width + 8); }

  // How many rows i have offsets[i] + row_cost * i below `cost`.
  int64_t rows_below(int64_t cost, int64_t row_cost) const {
    return first_false(0, rows, [&](int64_t row) { return offsets[row] + row_cost * row < cost; });
  }

  int64_t row_of(int64_t entry) const { return row_holding(offsets, rows, entry); }

  // Calls visit(block) for the blocks that lie wholly inside one row.
  template <class Visit>
  void for_each_inner_block(const Visit& visit) const {
    const int64_t blocks = nnz / kBlock, tasks = task_count(blocks, 1 + grain() / kBlock, threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      for (int64_t block = blocks * task / tasks; block < blocks * (task + 1) / tasks; ++block)
        if (offsets[row_of(block * kBlock) + 1] >= (block + 1) * kBlock) visit(block);
    });
  }

  // Calls visit(task, first_row, end_row). Finishing a row costs `row_cost` entries.
  template <class Visit>
  void for_each_task(int64_t row_cost, const Visit& visit) const {
    const int64_t cost = nnz + row_cost * rows, tasks = task_count(cost, grain(), threads);
    parallel_for(tasks, threads, [&](int64_t task) {
      visit(task, rows_below(cost * task / tasks, row_cost), rows_below(cost * (task + 1) / tasks, row_cost));
    });
  }
};

}  // namespace sd
