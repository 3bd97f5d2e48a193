// Threads and memory for the kernels.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sd {

// Runs body(0) .. body(tasks - 1). OpenMP's pool is torch's pool: both use the one libgomp in the process.
// A thread starts on its own range of tasks, which its cache may still hold, and then helps with the others.
template <class Body>
inline void parallel_for(int64_t tasks, int64_t threads, const Body& body) {
  if (tasks <= 1 || threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  constexpr int64_t kMostRanges = 64;
  struct alignas(64) { int64_t next, end; } ranges[kMostRanges];
  const int64_t count = threads < kMostRanges ? threads : kMostRanges;
  for (int64_t i = 0; i < count; ++i) ranges[i] = {tasks * i / count, tasks * (i + 1) / count};
#pragma omp parallel for schedule(static, 1) num_threads(threads)
  for (int64_t thread = 0; thread < threads; ++thread) {
    for (int64_t i = 0; i < count; ++i) {
      auto& range = ranges[(thread + i) % count];
      while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) < range.end) {
        const int64_t task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
        if (task < range.end) body(task);
      }
    }
  }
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

template <class T>
inline void fill_with_zeros(T* start, int64_t count, int64_t threads) {
  advise_huge_pages(start, count * sizeof(T));
  const int64_t tasks = task_count(count, 1 << 16, threads);
  parallel_for(tasks, threads, [=](int64_t task) {
    const int64_t begin = count * task / tasks;
    __builtin_memset(start + begin, 0, (count * (task + 1) / tasks - begin) * sizeof(T));
  });
}

}  // namespace sd
