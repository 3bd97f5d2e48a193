// Where each chosen segment of a compressed array starts, and where it goes. No other offset is read.
#pragma once

#include "runtime.h"

namespace sd {

template <class Config>
struct SegmentExtents {
  // In the order in which the launcher packs them.
  const typename Config::Offset* offsets;
  const typename Config::Id* chosen;
  int64_t *starts, *taken;  // count, and count + 1
  int64_t segments, length, count;

  // False if an index is bad.
  bool run() const {
    taken[0] = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (uint64_t(chosen[i]) >= uint64_t(segments)) return false;
      const int64_t begin = offsets[chosen[i]], end = offsets[chosen[i] + 1];
      if (begin < 0 || end < begin || end > length) return false;
      starts[i] = begin, taken[i + 1] = taken[i] + end - begin;
    }
    return true;
  }
};

}  // namespace sd
