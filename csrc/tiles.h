// Rows as arrays of vectors, and small matrix products of tiles of them.
//
// A row's last vector is padded. A row of width 1 has that number in every lane.
#pragma once

#include "runtime.h"
#include "vec.h"

#define SD_UNROLL _Pragma("GCC unroll 8")

namespace sd::tiles {

constexpr int kTile = 48, kAhead = 8;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

template <int kWidth, class V, class T>
SD_INLINE void load_row(V* row, const T* source) {
  using Acc = std::decay_t<decltype(V{}[0])>;
  constexpr int kLanes = kLanesOf<V>, kWhole = kWidth / kLanes;
  SD_UNROLL for (int v = 0; v < kWhole; ++v) row[v] = load<Acc, kLanes>(source + v * kLanes);
  if constexpr (kWidth == 1) {
    row[0] = splat<V>(load_one<Acc>(source));
  } else if constexpr (kWidth % kLanes != 0) {
    T rest[kLanes] = {};
    std::memcpy(rest, source + kWhole * kLanes, kWidth % kLanes * sizeof(T));
    row[kWhole] = load<Acc, kLanes>(rest);
  }
}

template <int kWidth, class V, class T>
SD_INLINE void store_row(T* target, const V* row) {
  constexpr int kLanes = kLanesOf<V>, kWhole = kWidth / kLanes;
  SD_UNROLL for (int v = 0; v < kWhole; ++v) store(target + v * kLanes, row[v]);
  if constexpr (kWidth % kLanes != 0) {
    T rest[kLanes];
    store(rest, row[kWhole]);
    std::memcpy(target + kWhole * kLanes, rest, kWidth % kLanes * sizeof(T));
  }
}

template <int kWidth, int kGroup, class V>
SD_INLINE void sum_groups(V* sums, const V* row) {
  using Acc = std::decay_t<decltype(V{}[0])>;
  constexpr int kLanes = kLanesOf<V>, kSums = kWidth / kGroup;
  V lane{};
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  SD_UNROLL for (int g = 0; g < kSums; ++g) {
    V part{};
    SD_UNROLL for (int v = g * kGroup / kLanes; v * kLanes < (g + 1) * kGroup; ++v) {
      const int first = g * kGroup - v * kLanes, last = first + kGroup;
      const V before_last = last >= kLanes ? row[v] : lane < Acc(last) ? row[v] : V{};
      part += first <= 0 ? before_last : lane >= Acc(first) ? before_last : V{};
    }
    const V sum = splat<V>(sum_lanes<Acc, kLanes>(part));
    sums[g / kLanes] = g % kLanes == 0 ? sum : lane == Acc(g % kLanes) ? sum : sums[g / kLanes];
  }
}

template <int kWidth, int kTimes, class V>
SD_INLINE void repeat(V* repeated, const V* row) {
  using Acc = std::decay_t<decltype(V{}[0])>;
  constexpr int kLanes = kLanesOf<V>;
  V lane{};
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  SD_UNROLL for (int v = 0; v * kLanes < kWidth * kTimes; ++v) {
    SD_UNROLL for (int g = v * kLanes / kTimes; g < kWidth && g * kTimes < (v + 1) * kLanes; ++g) {
      const V number = kWidth == 1 ? row[0] : splat<V>(row[g / kLanes][g % kLanes]);
      const int first = g * kTimes - v * kLanes;
      repeated[v] = first <= 0 ? number : lane >= Acc(first) ? number : repeated[v];
    }
  }
}

// c[r] (+)= the sum over d of a[r * row_step + d * depth_step] * b[d], with all of c in registers.
template <int kRows, int kVectors, int kStride, bool kAdds, class V, class Acc>
SD_INLINE void multiply_block(V* c, const Acc* a, int row_step, int depth_step, const V* b, int depth) {
  V sums[kRows][kVectors];
  SD_UNROLL for (int r = 0; r < kRows; ++r)
    SD_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = kAdds ? c[r * kStride + v] : V{};
  _Pragma("GCC unroll 1") for (int d = 0; d < depth; ++d, a += depth_step, b += kStride)
    SD_UNROLL for (int r = 0; r < kRows; ++r)
      SD_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += a[r * row_step] * b[v];
  SD_UNROLL for (int r = 0; r < kRows; ++r)
    SD_UNROLL for (int v = 0; v < kVectors; ++v) c[r * kStride + v] = sums[r][v];
}

template <int kRows, int kStride, bool kAdds, class V, class Acc>
SD_INLINE void multiply_rows(V* c, const Acc* a, int row_step, int depth_step, const V* b, int depth) {
  constexpr int kMost = sizeof(V) == 32 ? 2 : 4, kWhole = kStride / kMost * kMost;  // AVX2 has half the registers
  _Pragma("GCC unroll 1") for (int v = 0; v < kWhole; v += kMost)
    multiply_block<kRows, kMost, kStride, kAdds>(c + v, a, row_step, depth_step, b + v, depth);
  if constexpr (kWhole < kStride)
    multiply_block<kRows, kStride - kWhole, kStride, kAdds>(c + kWhole, a, row_step, depth_step, b + kWhole, depth);
}

constexpr int kBlockRows = 6;
static_assert(kTile % kBlockRows == 0);

// Rows past `count` are computed too, and never read.
template <class V, int kInner, int kFrom, int kTo>
__attribute__((noinline)) void product(V (*out)[kTo], const V (*a)[kFrom], const V (&weights)[kInner][kTo], int count) {
  using Acc = std::decay_t<decltype(V{}[0])>;
  for (int t = 0; t < count; t += kBlockRows)
    multiply_rows<kBlockRows, kTo, false>(out[t], reinterpret_cast<const Acc*>(a[t]), kFrom * kLanesOf<V>, 1, weights[0], kInner);
}

template <class V, int kRows, int kLeft, int kRight>
__attribute__((noinline)) void add_outer(V (&sums)[kRows][kRight], const V (*a)[kLeft], const V (*b)[kRight], int count) {
  using Acc = std::decay_t<decltype(V{}[0])>;
  constexpr int kWhole = kRows / kBlockRows * kBlockRows, kStep = kLeft * kLanesOf<V>;
  const Acc* columns = reinterpret_cast<const Acc*>(a);
  _Pragma("GCC unroll 1") for (int r = 0; r < kWhole; r += kBlockRows)
    multiply_rows<kBlockRows, kRight, true>(sums[r], columns + r, 1, kStep, b[0], count);
  if constexpr (kWhole < kRows)
    multiply_rows<kRows - kWhole, kRight, true>(sums[kWhole], columns + kWhole, 1, kStep, b[0], count);
}

template <int kWidth, class V, int kRows, int kVectors, class T>
void load_matrix(V (&matrix)[kRows][kVectors], const T* source) {
  for (int r = 0; r < kRows; ++r) load_row<kWidth>(matrix[r], source + r * kWidth);
}

}  // namespace sd::tiles
