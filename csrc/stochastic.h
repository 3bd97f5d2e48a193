// Rounding up or down at random, so that the result is right on average.
#pragma once

#include "vec.h"

namespace sd {

// `v` on the grid of T. `position` and the lane pick the random number, so it does not depend on the threads.
template <class T, int N>
SD_INLINE Vec<float, N> round_stochastically(Vec<float, N> v, uint64_t seed, uint64_t position) {
  using Floats = Vec<float, N>;
  using Bits = Vec<uint32_t, N>;
  Bits noise{};
  for (int i = 0; i < N; ++i) noise[i] = i;
  noise = (noise + uint32_t(position)) * 0x9e3779b9u + uint32_t(seed + (position >> 32) * 0x632be5abu);
  noise = (noise ^ noise >> 16) * 0x85ebca6bu;
  noise = (noise ^ noise >> 13) * 0xc2b2ae35u;
  noise ^= noise >> 16;

  // Adding noise to the bits that T lacks carries into those that it has, as often as it should.
  const Bits bits = bit_cast<Bits>(v), magnitude = bits & 0x7fffffffu;
  Bits rounded;
  if constexpr (std::is_same_v<T, BFloat16>) {
    rounded = (magnitude + (noise >> 16)) & 0xffff0000u;
  } else {
    // The subnormals have the spacing of the first normal binade, so they are rounded there.
    const Floats size = bit_cast<Floats>(magnitude), shift = size < 0x1p-14f ? Floats{} + 0x1p-14f : Floats{};
    rounded = bit_cast<Bits>(bit_cast<Floats>((bit_cast<Bits>(size + shift) + (noise >> 19)) & 0xffffe000u) - shift);
  }
  return v == v ? bit_cast<Floats>(rounded | (bits & 0x80000000u)) : v;
}

}  // namespace sd
