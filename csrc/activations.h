// The two functions behind GELU, for floats, as ratios of polynomials that are within four units in the last
// place. A library's would take as long as a layer that has lost 90% of its weights.
#pragma once

#include "vec.h"

namespace sd::quick {

// a P(a^2) / Q(a^2), for an odd function that rounds to 1 from `limit` on. The highest power comes first.
template <class V, int N>
SD_INLINE V saturating(V a, float limit, const float (&p)[N], const float (&q)[N]) {
  const V square = a * a, one = V{} + 1;
  V above = splat<V>(p[0]), below = splat<V>(q[0]);
#pragma GCC unroll 8
  for (int n = 1; n < N; ++n) above = above * square + p[n], below = below * square + q[n];
  const V ratio = square >= limit * limit ? a : a * above / below;
  const V capped = one < ratio ? one : ratio;
  return -one > capped ? -one : capped;
}

template <class V>
SD_INLINE V erf(V a) {
  return saturating(
      a, 3.92f, {2.050086e-6f, 2.8488346e-4f, 3.7656396e-3f, 0.052748792f, 0.19040696f, 1.1283791f},
      {3.809174e-5f, 1.1625413e-3f, 0.014969261f, 0.11410932f, 0.5020765f, 1.f});
}

template <class V>
SD_INLINE V tanh(V a) {
  return saturating(
      a, 9.02f, {1.3319108e-8f, 2.058351e-5f, 3.4940364e-3f, 0.1337972f, 1.f},
      {7.762035e-7f, 3.2830957e-4f, 0.025871081f, 0.46713036f, 1.f});
}

}  // namespace sd::quick
