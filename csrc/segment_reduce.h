// out[i] = epilogue(the sum of row i)
#pragma once

#include "segment_sums.h"

namespace sd {

// Config adds an Epilogue, which stores one vector of one row, to what SegmentSums needs.
template <class Config>
struct SegmentReduce {
  // In the order in which the launcher packs them.
  SegmentSums<Config> sums;
  typename Config::Epilogue epilogue;

  void run() const {
    epilogue.prepare_outputs(sums.rows * sums.width);
    sums.for_each_task(2, [this](int64_t, int64_t first_row, int64_t end_row) {
      // A local copy stays in registers, where stores through the outputs could alias *this.
      const SegmentReduce self = *this;
      self.sums.sum_rows(first_row, end_row, [&](int64_t row, auto sum, int64_t column) SD_INLINE_LAMBDA {
        self.epilogue(sum, row, column, self.sums.width);
      });
    });
  }
};

}  // namespace sd
