// The loops around a generated tile program; see Note [Tile programs].
//
// Workers proceed in rounds. In each, a worker first runs the program on one span of entries, a tile at a
// time, and stages the terms of its scatters. After a barrier it adds all staged terms of the rows that it
// owns. So nothing is sorted, no addition is atomic, and each sum has one order for any number of threads.
#pragma once

#include "pointwise.h"
#include "tiles.h"

namespace sd::tiles {

constexpr int kSpan = 10 * kTile, kMostWorkers = 128;

// The entries of a span, grouped by the worker that owns their row.
struct Buckets {
  int16_t starts[kMostWorkers + 2], order[kSpan];

  // Rows that may share a cache line have one owner.
  static SD_INLINE int owner(uint64_t id, int workers) { return uint64_t(uint32_t((id >> 4) * 2654435761u)) * workers >> 32; }

  template <class Id>
  void fill(const Id* ids, int count, int workers) {
    std::memset(starts, 0, (workers + 2) * sizeof *starts);
    for (int t = 0; t < count; ++t) ++starts[owner(ids[t], workers) + 2];
    for (int w = 2; w <= workers; ++w) starts[w] += starts[w - 1];
    for (int t = 0; t < count; ++t) order[starts[owner(ids[t], workers) + 1]++] = t;
  }
};

template <int kWidth, bool kIsMax, class Acc, class V, int kVectors, class Id>
__attribute__((noinline)) void scatter(Acc* out, const V (*terms)[kVectors], const Id* ids, const Buckets& buckets, int worker) {
  for (int at = buckets.starts[worker], end = buckets.starts[worker + 1]; at < end; ++at) {
    const int t = buckets.order[at], later = buckets.order[min(at + kAhead, end - 1)];
    prefetch_for_writing(out + int64_t(ids[later]) * kWidth, kWidth);
    prefetch<sizeof *terms>(terms[later]);
    V row[kVectors];
    load_row<kWidth>(row, out + int64_t(ids[t]) * kWidth);
    SD_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = kIsMax ? op::maximum(row[v], terms[t][v]) : row[v] + terms[t][v];
    store_row<kWidth>(out + int64_t(ids[t]) * kWidth, row);
  }
}

// A worker's share of the rows of a sum over all entries.
template <int kWidth, class Acc, class V, int kRows, int kVectors>
__attribute__((noinline)) void add_share(Acc* out, const V (&part)[kRows][kVectors], int worker, int workers) {
  for (int r = kRows * worker / workers; r < kRows * (worker + 1) / workers; ++r) {
    V row[kVectors];
    load_row<kWidth>(row, out + r * kWidth);
    SD_UNROLL for (int v = 0; v < kVectors; ++v) row[v] += part[r][v];
    store_row<kWidth>(out + r * kWidth, row);
  }
}

template <class Acc>
void fill(Acc* out, int64_t count, Acc number, int64_t threads) {
  advise_huge_pages(out, count * sizeof *out);
  const int64_t tasks = task_count(count, 1 << 16, threads);
  parallel_for(tasks, threads, [=](int64_t task) {
    Acc *at = out + count * task / tasks, *end = out + count * (task + 1) / tasks;
    if (number == 0) std::memset(at, 0, (end - at) * sizeof *at);
    else while (at < end) *at++ = number;
  });
}

}  // namespace sd::tiles

namespace sd {

// Config names a Program, with its Weights, its Tile of values, and what it has Staged for one span.
template <class Config>
struct EdgeTiles {
  using Program = typename Config::Program;
  using Weights = typename Program::Weights;
  struct alignas(64) Worker {
    typename Program::Tile tile;
    typename Program::Staged staged[2];  // one is filled while others still read the last round's
  };
  static constexpr int64_t kSpan = tiles::kSpan, kWeightBytes = (sizeof(Weights) + 63) / 64 * 64;

  // In the order in which the launcher packs them.
  char* scratch;
  int64_t threads;
  Program program;

  // Without scratch memory, it only returns how many cache lines of it there must be.
  int run() const {
    const int64_t nnz = program.nnz, spans = (nnz + kSpan - 1) / kSpan;
    const int workers = max<int64_t>(min(min<int64_t>(threads, tiles::kMostWorkers), spans), 1);
    if (!scratch) return (kWeightBytes + workers * sizeof(Worker)) / 64;
    Weights& weights = *reinterpret_cast<Weights*>(scratch);
    Worker* all = reinterpret_cast<Worker*>(scratch + kWeightBytes);
    program.begin(weights, threads);
#pragma omp parallel num_threads(workers) if (workers > 1)
    for (int64_t first = 0, turn = 0; first < spans; first += workers, turn ^= 1) {
      const int busy = min<int64_t>(workers, spans - first);
#pragma omp for schedule(static, 1)
      for (int w = 0; w < busy; ++w) {
        const int64_t start = (first + w) * kSpan, count = min(kSpan, nnz - start);
        program.stage(all[w].staged[turn], start, count, workers);
        for (int at = 0; at < count; at += tiles::kTile)
          program.compute(weights, all[w].tile, all[w].staged[turn], start + at, at, min<int>(tiles::kTile, count - at));
      }
#pragma omp for schedule(static, 1) nowait
      for (int w = 0; w < workers; ++w)
        for (int from = 0; from < busy; ++from) program.add(all[from].staged[turn], (first + from) * kSpan, w, workers);
    }
    return 0;
  }
};

}  // namespace sd
