// For each distinct id, the sum of its terms over a divisor. A first call, with no `out`, groups and counts.
#pragma once

#include "terms.h"

namespace sd {

// Config adds the type Output to what Terms needs.
template <class Config>
struct SumTerms {
  using Acc = typename Config::Acc;

  // In the order in which the launcher packs them.
  Terms<Config> terms;
  typename Config::Output* out;
  const double* divisor;
  int64_t distinct, threads;

  // The number of distinct ids, or -1 if an index is out of range.
  int run() const {
    if (!out) return terms.are_valid(threads) ? terms.group(threads) : -1;
    advise_huge_pages(out, distinct * terms.width * sizeof *out);
    const SegmentSums<Config> shared = terms.sums(distinct, threads);
    shared.for_each_task(2, [&](int64_t, int64_t first, int64_t end) {
      // Local copies stay in registers, where stores through `out` could alias the originals.
      const auto sums = shared;
      const Acc by = *divisor;
      sums.sum_rows(first, end, [&, to = out](int64_t row, auto sum, int64_t column) SD_INLINE_LAMBDA {
        store(to + row * sums.width + column, by == 1 ? sum : sum / by);
      });
    });
    return distinct;
  }
};

}  // namespace sd
