// Sorts entries by position, and finds the distinct positions.
//
// One pass shares the entries out into buckets by the top bits of their position. Each bucket is then sorted
// in the cache. Stage 0 does that and counts, so that the launcher can allocate what stage 1 writes. A large
// bucket, such as that of a very long row, is sorted by all threads and then cut into pieces.
#pragma once

#include "sort_keys.h"
#include "vec.h"

namespace sd {

// Config names the types Id, Distinct, and Value and Acc (void to list each group instead of summing it), and the
// constants kDims and kCompressed.
template <class Config>
struct GroupEntries {
  using Value = typename Config::Value;
  static constexpr int kDims = Config::kDims, kDigitBits = 9;
  static constexpr int64_t kSmallBucket = 1 << 13;
  static constexpr bool kMayCarry = std::is_same_v<typename Config::Acc, float>;

  struct Dimension {
    const typename Config::Id* ids;
    // If kCompressed, the first dimension's is zeroed and takes the count of each id, one place late.
    typename Config::Distinct* distinct;
    int64_t size, shift, mask;
  };

  // A bucket, or a part of one that splits no group.
  struct Piece {
    int64_t bucket, start, first_group;
  };

  struct Words {
    using Key = uint64_t;
    using Position = int64_t;
    static constexpr int kDigitBits = GroupEntries::kDigitBits;
  };

  // In the order in which the launcher packs them.
  Dimension dims[kDims];
  uint64_t *words, *scratch;  // count each; a word is the low bits of a position, then the entry's payload
  int64_t* cursors;  // threads << max(bucket_bits, kDigitBits)
  int64_t* starts;  // of each bucket
  Piece* pieces;  // piece_count() + 1; the unused ones and the last hold the totals
  const Value* values;
  Value* sums;
  int64_t *order, *offsets;
  int32_t* places;  // the group of each entry, beside the sums; may be null. The words then carry no values
  int64_t count, bucket_bits, low_bits, sorted_bits, entry_bits, stage, threads;

  // A payload is an entry's number. One of 32 bits is its value instead, which saves gathering that later.
  SD_INLINE uint64_t payload_of(int64_t k) const {
    if constexpr (kMayCarry) {
      if (entry_bits == 32) return bit_cast<uint32_t>(load_one<float>(values + k));
    }
    return k;
  }

  SD_INLINE double value_at(int64_t k) const {
    if constexpr (kMayCarry) {
      if (entry_bits == 32) return bit_cast<float>(uint32_t(words[k]));
    }
    const uint64_t entry_mask = (uint64_t(1) << entry_bits) - 1;
    __builtin_prefetch(values + (words[min(k + 32, count - 1)] & entry_mask));
    return load_one<typename Config::Acc>(values + (words[k] & entry_mask));
  }

  bool share_out() const {
    const int64_t buckets = int64_t(1) << bucket_bits, tasks = count < (1 << 14) ? 1 : threads;
    bool valid = true;
    const auto each_entry = [&](const auto& visit) {
      parallel_for(tasks, threads, [&](int64_t task) {
        const GroupEntries self = *this;
        int64_t* __restrict cursor = cursors + task * buckets;
        for (int64_t k = count * task / tasks, end = count * (task + 1) / tasks; k < end; ++k) {
          uint64_t key = 0;
          for (const Dimension& dim : self.dims) {
            if (uint64_t(dim.ids[k]) >= uint64_t(dim.size)) return __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
            key |= uint64_t(dim.ids[k]) << dim.shift;
          }
          visit(key << self.entry_bits | self.payload_of(k), cursor[key >> self.low_bits]++);
        }
      });
    };
    std::memset(cursors, 0, tasks * buckets * sizeof *cursors);
    each_entry([](uint64_t, int64_t) {});
    if (!valid) return false;
    int64_t start = 0;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      starts[bucket] = start;
      for (int64_t task = 0; task < tasks; ++task) start += exchange(cursors[task * buckets + bucket], start);
    }
    starts[buckets] = count;
    advise_huge_pages(words, count * sizeof *words);
    each_entry([to = words](uint64_t word, int64_t at) { to[at] = word; });
    return valid;
  }

  // Stable. The lowest `sorted_bits` of the positions are known to be in order already.
  void sort_bucket(uint64_t* bucket, int64_t size, uint64_t* spare) const {
    if (size <= 24) {
      for (int64_t i = 1; i < size; ++i) {
        const uint64_t word = bucket[i];
        int64_t at = i;
        for (; at > 0 && bucket[at - 1] >> entry_bits > word >> entry_bits; --at) bucket[at] = bucket[at - 1];
        bucket[at] = word;
      }
      return;
    }
    uint64_t *from = bucket, *to = spare;
    for_each_digit<kDigitBits>(low_bits - sorted_bits, [&](int, int, int done, int bits) SD_INLINE_LAMBDA {
      const int shift = entry_bits + sorted_bits + done;
      const uint32_t mask = (1u << bits) - 1;
      uint32_t cursor[1 << kDigitBits], start = 0;
      std::memset(cursor, 0, (mask + 1) * sizeof *cursor);
      for (int64_t i = 0; i < size; ++i) ++cursor[from[i] >> shift & mask];
      for (uint32_t digit = 0; digit <= mask; ++digit) start += exchange(cursor[digit], start);
      for (int64_t i = 0; i < size; ++i) to[cursor[from[i] >> shift & mask]++] = from[i];
      from = exchange(to, from);
    });
    if (from != bucket) std::memcpy(bucket, from, size * sizeof *from);
  }

  int64_t piece_count() const { return (int64_t(1) << bucket_bits) + kTasksPerThread * threads; }

  int64_t longest_piece() const { return threads > 1 ? kSmallBucket + count / (kTasksPerThread * threads) : count; }

  bool is_large(int64_t bucket) const { return starts[bucket + 1] - starts[bucket] > 2 * longest_piece(); }

  void sort_large(int64_t bucket) const {
    const int64_t size = starts[bucket + 1] - starts[bucket];
    const SortKeys<Words> sorter{nullptr, nullptr, nullptr, nullptr, cursors, size, 0, 0, threads};
    uint64_t *first = words + starts[bucket], *from = first, *to = scratch + starts[bucket];
    for_each_digit<kDigitBits>(low_bits - sorted_bits, [&](int, int, int done, int bits) {
      sorter.pass(entry_bits + sorted_bits + done, bits, [from](int64_t k) { return from[k]; },
                  [to](uint64_t word, int64_t at) { to[at] = word; });
      from = exchange(to, from);
    });
    if (from != first) parallel_for(threads, threads, [&](int64_t task) {
      const int64_t begin = size * task / threads;
      std::memcpy(first + begin, from + begin, (size * (task + 1) / threads - begin) * sizeof *from);
    });
  }

  void cut_pieces() const {
    Piece* piece = pieces;
    for (int64_t bucket = 0; bucket < int64_t(1) << bucket_bits; ++bucket) {
      const int64_t end = starts[bucket + 1];
      *piece++ = {bucket, starts[bucket], 0};
      if (!is_large(bucket)) continue;
      sort_large(bucket);
      for (int64_t k = starts[bucket]; (k += longest_piece()) < end; *piece++ = {bucket, k, 0})
        k = first_false(k, end, [&, last = words[k - 1]](int64_t at) { return (words[at] ^ last) >> entry_bits == 0; });
    }
    while (piece <= pieces + piece_count()) *piece++ = {0, count, 0};
  }

  void sort_and_count(Piece* piece) const {
    uint64_t spare[kSmallBucket], *first = words + piece->start;
    const int64_t size = piece[1].start - piece->start, shift = entry_bits;
    if (!is_large(piece->bucket)) sort_bucket(first, size, size <= kSmallBucket ? spare : scratch + piece->start);
    int64_t groups = size > 0;
    for (int64_t i = 1; i < size; ++i) groups += (first[i] ^ first[i - 1]) >> shift != 0;
    piece[1].first_group = groups;
  }

  void write(const Piece* piece) const {
    const int64_t bucket = piece->bucket, end = piece[1].start;
    if (piece->start == end) return;
    // Other pieces may hold more of its first and its last row, so those two are counted apart.
    const auto row_at = [&](int64_t k) { return (uint64_t(bucket) << low_bits | words[k] >> entry_bits) >> dims->shift; };
    const int64_t first_row = row_at(piece->start), last_row = row_at(end - 1);
    int64_t in_first = 0, in_last = 0;
    for (int64_t k = piece->start, group = piece->first_group; k < end; ++group) {
      const uint64_t low = words[k] >> entry_bits, key = uint64_t(bucket) << low_bits | low;
      for (int d = 0; d < kDims; ++d) {
        const int64_t id = key >> dims[d].shift & dims[d].mask;
        if (!Config::kCompressed || d > 0) dims[d].distinct[group] = id;
        else if (id == first_row) ++in_first;
        else if (id == last_row) ++in_last;
        else ++dims[d].distinct[id + 1];
      }
      if constexpr (std::is_void_v<Value>) {
        offsets[group] = k;
        do order[k] = words[k] & ((uint64_t(1) << entry_bits) - 1);
        while (++k < end && words[k] >> entry_bits == low);
      } else {
        using Acc = typename Config::Acc;
        const int64_t first = k;
        double sum = value_at(k);
        while (++k < end && words[k] >> entry_bits == low) sum += value_at(k);
        store(sums + group, Vec<Acc, 1>{Acc(sum)});
        for (int64_t at = first, mask = (int64_t(1) << entry_bits) - 1; places && at < k; ++at) {
          __builtin_prefetch(places + (words[min(at + 32, count - 1)] & mask), 1);
          places[words[at] & mask] = group;
        }
      }
    }
    if constexpr (Config::kCompressed) {
      __atomic_fetch_add(dims->distinct + first_row + 1, in_first, __ATOMIC_RELAXED);
      __atomic_fetch_add(dims->distinct + last_row + 1, in_last, __ATOMIC_RELAXED);
    }
  }

  // False if an index is out of range.
  bool run() const {
    if (stage == 0) {
      if (!share_out()) return false;
      cut_pieces();
      parallel_for(piece_count(), count > kSmallBucket ? threads : 1, [this](int64_t i) { sort_and_count(pieces + i); });
      for (int64_t i = 0; i < piece_count(); ++i) pieces[i + 1].first_group += pieces[i].first_group;
      return true;
    }
    const int64_t groups = pieces[piece_count()].first_group, tasks = min(1 + count / kSmallBucket, 4 * threads);
    for (int d = Config::kCompressed; d < kDims; ++d) advise_huge_pages(dims[d].distinct, groups * sizeof *dims->distinct);
    if constexpr (std::is_void_v<Value>) {
      advise_huge_pages(order, count * sizeof *order);
      advise_huge_pages(offsets, groups * sizeof *offsets);
      offsets[groups] = count;
    } else {
      advise_huge_pages(sums, groups * sizeof *sums);
      if (places) advise_huge_pages(places, count * sizeof *places);
    }
    parallel_for(tasks, threads, [&](int64_t task) {
      const GroupEntries self = *this;
      const int64_t begin = count * task / tasks, end = count * (task + 1) / tasks;
      const Piece* piece = pieces + first_false(0, piece_count(), [&](int64_t i) { return pieces[i].start < begin; });
      for (; piece->start < end; ++piece) self.write(piece);
    });
    return true;
  }
};

}  // namespace sd
