// Moves samples between a dense matrix and a panel.
//
// Note [Panels]
// A panel holds a few samples of a batch, transposed: one short row for each feature, in the accumulation
// type. Kernels run their vectors along the samples and broadcast the weights, so one kernel serves blocks of
// every shape, down to single entries. A panel stays in cache while all the weights pass over it.
//
// Note [Strips]
// A single entry loads a panel's whole row for one multiplication, which is quick only from the first-level
// cache. So a stage of outputs crosses the panel in strips that fit there, and each output keeps a cursor
// into its entries. The whole panel stays readable, so unsorted entries only lose that speed.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Features that a task finishes at a time: whole cache lines, and whole register tiles of 1, 2 or 4 rows.
constexpr int kStage = 48;

// 4 x 4, because shuffles within 128 bits are cheap on every CPU.
template <class V>
SD_INLINE void transpose(V (&v)[4]) {
  const V a{v[0][0], v[1][0], v[0][1], v[1][1]}, b{v[0][2], v[1][2], v[0][3], v[1][3]};
  const V c{v[2][0], v[3][0], v[2][1], v[3][1]}, d{v[2][2], v[3][2], v[2][3], v[3][3]};
  v[0] = V{a[0], a[1], c[0], c[1]};
  v[1] = V{a[2], a[3], c[2], c[3]};
  v[2] = V{b[0], b[1], d[0], d[1]};
  v[3] = V{b[2], b[3], d[2], d[3]};
}

// target[j][i] = source[i][j]
template <class Acc, class From, class To>
inline void copy_transposed(
    const From* source, int64_t source_stride, To* target, int64_t target_stride, int64_t rows, int64_t columns) {
  const auto quad = [&](int64_t i, int64_t j) SD_INLINE_LAMBDA {
    Vec<Acc, 4> v[4];
    for (int n = 0; n < 4; ++n) v[n] = load<Acc, 4>(source + (i + n) * source_stride + j);
    transpose(v);
    for (int n = 0; n < 4; ++n) store(target + (j + n) * target_stride + i, v[n]);
  };
  const int64_t whole_rows = rows & ~3, whole_columns = columns & ~3;
  // Long strides map to few cache sets, so that side is gone through line by line.
  if (source_stride > target_stride) {
    for (int64_t i = 0; i < whole_rows; i += 4)
      for (int64_t j = 0; j < whole_columns; j += 4) quad(i, j);
  } else {
    for (int64_t j = 0; j < whole_columns; j += 4)
      for (int64_t i = 0; i < whole_rows; i += 4) quad(i, j);
  }
  for (int64_t i = whole_columns < columns ? 0 : whole_rows; i < rows; ++i)
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      store(target + j * target_stride + i, load<Acc, 1>(source + i * source_stride + j));
}

template <class Acc, class From, class To>
inline void copy_rows(
    const From* source, int64_t source_stride, To* target, int64_t target_stride, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i, source += source_stride, target += target_stride) {
    int64_t j = 0;
    for (; j + 4 <= columns; j += 4) store(target + j, load<Acc, 4>(source + j));
    for (; j < columns; ++j) store(target + j, load<Acc, 1>(source + j));
  }
}

struct Span {
  int64_t first, count;
};

// The `index`th of the spans of `step` that cover `total`.
SD_INLINE Span span_at(int64_t index, int64_t step, int64_t total) {
  return {index * step, min(step, total - index * step)};
}

SD_INLINE int64_t spans_in(int64_t total, int64_t step) { return (total + step - 1) / step; }

// How many strips to cut a panel into, if each must have `least` of a row's entries; see Note [Strips].
SD_INLINE int64_t strips_in(int64_t panel_bytes, int64_t entries_in_a_row, int64_t least) {
  constexpr int64_t kStripBytes = 26 << 10;
  return max<int64_t>(min(spans_in(panel_bytes, kStripBytes), entries_in_a_row / least), 1);
}

// Runs body(0) .. body(count - 1), giving neighbours to one thread.
template <class Body>
inline void parallel_ranges(int64_t count, int64_t threads, const Body& body) {
  const int64_t tasks = task_count(count, 2, threads);
  parallel_for(tasks, threads, [&](int64_t task) {
    for (int64_t n = count * task / tasks; n < count * (task + 1) / tasks; ++n) body(n);
  });
}

// A matrix of samples x features. One of its strides is 1.
template <class T>
struct Samples {
  T* data;
  int64_t sample_stride, feature_stride;

  T* at(Span samples, Span features) const {
    return data + samples.first * sample_stride + features.first * feature_stride;
  }

  // Zeros fill the panel's rows up to `width`.
  template <class Acc>
  void pack(Span samples, Span features, Acc* panel, int64_t width) const {
    if (samples.count < width) std::memset(panel, 0, features.count * width * sizeof(Acc));
    const T* source = at(samples, features);
    if (feature_stride == 1) copy_transposed<Acc>(source, sample_stride, panel, width, samples.count, features.count);
    else copy_rows<Acc>(source, feature_stride, panel, width, features.count, samples.count);
  }

  template <class Acc>
  void unpack(Span samples, Span features, const Acc* panel, int64_t width) const {
    T* target = at(samples, features);
    if (feature_stride == 1) copy_transposed<Acc>(panel, width, target, sample_stride, features.count, samples.count);
    else copy_rows<Acc>(panel, width, target, feature_stride, features.count, samples.count);
  }
};

}  // namespace sd
