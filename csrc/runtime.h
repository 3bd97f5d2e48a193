// Threads and memory for the kernels.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sd {

// Runs body(0) .. body(tasks - 1). OpenMP's pool is torch's pool: both use the one libgomp in the process.
template <class Body>
inline void parallel_for(int64_t tasks, int64_t threads, const Body& body) {
  if (tasks <= 1 || threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
#pragma omp parallel for schedule(dynamic, 1) num_threads(threads)
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// Zeroed memory for one call of a kernel, or null if none is asked for.
template <class T>
struct Scratch {
  T* const data;
  const bool has_failed;
  explicit Scratch(int64_t count)
      : data(count ? static_cast<T*>(__builtin_calloc(count, sizeof(T))) : nullptr), has_failed(count && !data) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { __builtin_free(data); }
};

// std::exchange, whose header takes longer to parse than a kernel to build.
template <class T>
inline T exchange(T& slot, T value) {
  const T old = slot;
  slot = value;
  return old;
}

// The first number from `low` to `high` for which `holds` is false, as std::partition_point.
template <class Holds>
inline int64_t first_false(int64_t low, int64_t high, const Holds& holds) {
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (holds(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The row whose offsets enclose `entry`.
template <class Offset>
inline int64_t row_holding(const Offset* offsets, int64_t rows, int64_t entry) {
  return first_false(0, rows, [&](int64_t row) { return offsets[row + 1] <= entry; });
}

constexpr int64_t kTasksPerThread = 16;

// Enough tasks to even out the threads, but none with less than `grain` of the work.
inline int64_t task_count(int64_t work, int64_t grain, int64_t threads) {
  const int64_t most = threads > 1 ? kTasksPerThread * threads : 1, worthwhile = work / grain;
  return worthwhile < 1 ? 1 : worthwhile < most ? worthwhile : most;
}

// Faulting a fresh buffer in by 4 KiB pages can cost as much as the kernel that fills it.
inline void advise_huge_pages(void* start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(start) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (reinterpret_cast<uintptr_t>(start) + bytes) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace sd
