// A stable, parallel radix sort over only the bits that the keys use.
// Each key is packed with its position into one word, so that a pass moves a single array.
#pragma once

#include <cstring>

#include "runtime.h"

namespace sd {

// Calls visit(pass, passes, first bit, bits) for the fewest passes of nearly equal digits that cover `bits`.
template <int kDigitBits, class Visit>
inline void for_each_digit(int bits, const Visit& visit, int widest = kDigitBits) {
  const int passes = (bits + widest - 1) / widest;
  for (int i = 0; i < passes; ++i) visit(i, passes, bits * i / passes, bits * (i + 1) / passes - bits * i / passes);
}

template <class Config>
struct SortKeys {
  static constexpr int kDigitBits = Config::kDigitBits;

  // In the order in which the launcher packs them.
  const typename Config::Key* keys;
  typename Config::Key* sorted;
  typename Config::Position* order;
  uint64_t* scratch;  // 2 * count
  int64_t* cursors;  // threads << kDigitBits
  int64_t count, key_bits, position_bits, threads;

  template <class Read, class Write>
  void pass(int shift, int bits, const Read& read, const Write& write) const {
    const int64_t count = this->count, digits = int64_t(1) << bits, tasks = count < (1 << 14) ? 1 : threads;
    const auto each_word = [&](const auto& visit) {
      parallel_for(tasks, threads, [&](int64_t task) {
        int64_t* __restrict cursor = cursors + task * digits;
        const int64_t end = count * (task + 1) / tasks, mask = digits - 1;
        const int by = shift;
        for (int64_t k = count * task / tasks; k < end; ++k) {
          const uint64_t word = read(k);
          visit(word, cursor[(word >> by) & mask]++);
        }
      });
    };
    std::memset(cursors, 0, tasks * digits * sizeof *cursors);
    each_word([](uint64_t, int64_t) {});
    int64_t start = 0;
    for (int64_t digit = 0; digit < digits; ++digit)
      for (int64_t task = 0; task < tasks; ++task) start += exchange(cursors[task * digits + digit], start);
    each_word(write);
  }

  void run() const {
    advise_huge_pages(scratch, 2 * count * sizeof *scratch);
    advise_huge_pages(sorted, count * sizeof *sorted);
    advise_huge_pages(order, count * sizeof *order);
    const int low = position_bits;
    const auto pack = [keys = keys, low](int64_t k) { return uint64_t(keys[k]) << low | k; };
    const auto unpack = [sorted = sorted, order = order, low](uint64_t word, int64_t at) {
      sorted[at] = word >> low;
      order[at] = word & ((uint64_t(1) << low) - 1);
    };
    // With few keys, a pass would spend its time on the counts of digits that none has.
    const int widest = low < 4 ? 4 : low < kDigitBits ? low : kDigitBits;
    for_each_digit<kDigitBits>(key_bits, [&](int i, int passes, int done, int bits) {
      const auto read = [from = scratch + (i + 1) % 2 * count](int64_t k) { return from[k]; };
      const auto write = [to = scratch + i % 2 * count](uint64_t word, int64_t at) { to[at] = word; };
      if (passes == 1) pass(low, bits, pack, unpack);
      else if (i == 0) pass(low, bits, pack, write);
      else if (i < passes - 1) pass(low + done, bits, read, write);
      else pass(low + done, bits, read, unpack);
    }, widest);
  }
};

}  // namespace sd
