// The dot products of a layer's rows with one sample. Here the vectors run along the weights.
#pragma once

#include "packed_pattern.h"

namespace sd {

// By loading the sample at each entry's column. AVX2's gather instructions are slower than this.
template <class Acc, class T>
SD_INLINE Acc dot_by_ids(const T* values, const uint16_t* ids, int64_t k, int64_t end, int64_t count, const Acc* x) {
  using Quad = Vec<Acc, 4>;
  const auto gather = [&](int64_t at) SD_INLINE_LAMBDA {
    uint32_t pairs[2];
    std::memcpy(pairs, ids + at, sizeof pairs);
    return Quad{x[pairs[0] & 0xffff], x[pairs[0] >> 16], x[pairs[1] & 0xffff], x[pairs[1] >> 16]};
  };
  Quad acc[2] = {};
  for (; k + 8 <= end; k += 8) {
    acc[0] += load<Acc, 4>(values + k) * gather(k);
    acc[1] += load<Acc, 4>(values + k + 4) * gather(k + 4);
  }
  if (k + 8 <= count) {  // reading into the next row saves a branch that no CPU could predict
    const Quad left = splat<Quad>(Acc(end - k));
    acc[0] += Quad{0, 1, 2, 3} < left ? load<Acc, 4>(values + k) * gather(k) : Quad{};
    acc[1] += Quad{4, 5, 6, 7} < left ? load<Acc, 4>(values + k + 4) * gather(k + 4) : Quad{};
  } else {
    for (; k < end; ++k) acc[0][0] += load_one<Acc>(values + k) * x[ids[k]];
  }
  return sum_lanes<Acc, 4>(acc[0] + acc[1]);
}

#ifdef __AVX2__
// For each byte of a bitmask, which of the next values goes to each lane. -1 stands for zero.
struct Expansions {
  alignas(32) int32_t sources[256][8];
  constexpr Expansions() : sources() {
    for (int bits = 0; bits < 256; ++bits)
      for (int lane = 0, taken = 0; lane < 8; ++lane) sources[bits][lane] = bits >> lane & 1 ? taken++ : -1;
  }
};
constexpr Expansions kExpansions;

// Moves the first lanes to those whose bit is set, and zeroes the others.
template <int N>
SD_INLINE Vec<float, N> expand(Vec<float, N> values, uint32_t bits) {
#ifdef __AVX512F__
  static_assert(N == 16);
  return __builtin_ia32_expandsf512_mask(values, Vec<float, N>{}, bits);
#else
  static_assert(N == 8);
  const auto sources = load_bits<int32_t, N>(kExpansions.sources[bits]);
  Vec<float, N> moved;
  asm("vpermps %2, %1, %0" : "=x"(moved) : "x"(sources), "xm"(values));
  return sources < 0 ? Vec<float, N>{} : moved;
#endif
}
#else
template <int N>
SD_INLINE Vec<float, N> expand(Vec<float, N> values, uint32_t bits) {
  Vec<float, N> moved{};
  for (int lane = 0, taken = 0; lane < N; ++lane)
    if (bits >> lane & 1) moved[lane] = values[taken++];
  return moved;
}
#endif

// By spreading the values over a dense vector. It reads up to N values past the row's last. The sample must
// be finite, and padded with zeros to whole words of the bitmask.
template <int N, class T>
SD_INLINE float dot_by_bitmask(const T* values, const uint8_t* bitmask, int64_t words, const float* x) {
  constexpr int kSteps = 32 / N;
  using Bits = std::conditional_t<N == 8, uint8_t, uint16_t>;
  Vec<float, N> acc[kSteps] = {};
  for (const uint8_t* end = bitmask + 4 * words; bitmask != end; bitmask += 4, x += 32) {
    __builtin_prefetch(values + 1024 / sizeof(T));
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step) {
      Bits bits;
      std::memcpy(&bits, bitmask + step * sizeof bits, sizeof bits);
      acc[step] += expand<N>(load<float, N>(values), bits) * load<float, N>(x + step * N);
      values += __builtin_popcountll(bits);
    }
  }
#pragma GCC unroll 4
  for (int step = 1; step < kSteps; ++step) acc[0] += acc[step];
  return sum_lanes<float, N>(acc[0]);
}

// Sets sums[0 .. height) to the products of the blocks `k` to `end`, which it reads in the order of memory.
// N divides the breadth, and 4 the height.
template <class Acc, int N, class T>
inline void dots_by_blocks(
    const T* blocks, const uint16_t* ids, int64_t k, int64_t end, int64_t height, int64_t breadth, const Acc* x,
    Acc* sums) {
  constexpr int64_t kMostRows = 64;
  for (int64_t top = 0; top < height; top += kMostRows) {
    const int64_t rows = min(kMostRows, height - top);
    Vec<Acc, N> totals[kMostRows];
    for (int64_t i = 0; i < rows; ++i) totals[i] = Vec<Acc, N>{};
    for (int64_t block = k; block < end; ++block) {
      const T* weights = blocks + (block * height + top) * breadth;
      const Acc* features = x + ids[block] * breadth;
      for (int64_t i = 0; i < rows; i += 4, weights += 4 * breadth) {
        Vec<Acc, N> acc[4] = {totals[i], totals[i + 1], totals[i + 2], totals[i + 3]};
        int64_t j = 0;
        do {
          prefetch<kCacheLine>(weights + 4 * j + 2048 / sizeof(T));
#pragma GCC unroll 4
          for (int n = 0; n < 4; ++n) acc[n] += load<Acc, N>(weights + n * breadth + j) * load<Acc, N>(features + j);
        } while ((j += N) < breadth);
#pragma GCC unroll 4
        for (int n = 0; n < 4; ++n) totals[i + n] = acc[n];
      }
    }
    for (int64_t i = 0; i < rows; ++i) sums[top + i] = sum_lanes<Acc, N>(totals[i]);
  }
}

}  // namespace sd
