// out[i] = epilogue(the sum of row i)
#pragma once

#include "bands.h"

namespace sd {

// Config adds an Epilogue, which stores one vector of one row, to what SegmentSums needs.
template <class Config>
struct SegmentReduce {
  // In the order in which the launcher packs them.
  SegmentSums<Config> sums;
  typename Config::Epilogue epilogue;

  // A bound on the length of a row, or a negative number if the offsets are not valid.
  int64_t longest_row() const {
    using Bits = std::make_unsigned_t<typename Config::Offset>;
    constexpr int kAtOnce = __BIGGEST_ALIGNMENT__ / sizeof(Bits);
    constexpr Bits kSign = ~(Bits(-1) >> 1);
    const auto* offsets = sums.offsets;
    Vec<Bits, kAtOnce> lengths{};
    int64_t row = 0;
    for (; row + kAtOnce <= sums.rows; row += kAtOnce) {
      const auto ends = load_bits<Bits, kAtOnce>(offsets + row + 1);
      lengths |= (ends - load_bits<Bits, kAtOnce>(offsets + row)) | (ends & kSign);
    }
    Bits all = 0;
    for (; row < sums.rows; ++row) all |= (Bits(offsets[row + 1]) - Bits(offsets[row])) | (offsets[row + 1] & kSign);
    for (int i = 0; i < kAtOnce; ++i) all |= lengths[i];
    return typename Config::Offset(all);
  }

  // False if an index is bad, or there is no memory for the partial sums.
  bool run() {
    if (sums.offsets[0] != 0 || sums.offsets[sums.rows] != sums.nnz) return false;
    bool valid = true;
    sums.valid = &valid;
    epilogue.prepare_outputs(sums.rows * sums.width);
    if constexpr (Bands<Config>::kApply) {
      const Bands<Config> bands{sums};
      if (const int64_t length = bands.usual_length()) return bands.run(length, epilogue), valid;
    }
    const int64_t longest = longest_row();
    if (longest < 0) return false;
    const Scratch<typename Config::Acc> partials(longest < Config::kBlock ? 0 : sums.nnz / Config::kBlock * sums.width);
    if (partials.has_failed) return false;
    sums.partials = partials.data;
    sums.for_each_task(2, [this](int64_t, int64_t first_row, int64_t end_row) {
      // A local copy stays in registers, where stores through the outputs could alias *this.
      const SegmentReduce self = *this;
      const auto emit = [&](int64_t row, auto sum, int64_t column) SD_INLINE_LAMBDA {
        self.epilogue(sum, row, column, self.sums.width);
      };
      if (self.sums.is_small()) return self.sums.sum_small_rows(first_row, end_row, emit);
      self.sums.sum_rows(first_row, end_row, emit);
    });
    return valid;
  }
};

}  // namespace sd
