// The operations of an epilogue; lowering/ir/epilogue.py lists them. Truth values are 0 and 1.
#pragma once

#include "vec.h"

namespace sd::op {

#define SD_UNARY(name, result) template <class V> SD_INLINE V name(V a) { return result; }
#define SD_BINARY(name, result) template <class V> SD_INLINE V name(V a, V b) { return result; }
#define SD_PREDICATE(name, holds) SD_BINARY(name, (holds) ? V{} + 1 : V{})

SD_BINARY(add, a + b)
SD_BINARY(sub, a - b)
SD_BINARY(mul, a * b)
SD_BINARY(div, a / b)
SD_BINARY(maximum, ((a > b) | (a != a)) ? a : b)
SD_BINARY(minimum, ((a < b) | (a != a)) ? a : b)
SD_UNARY(neg, -a)
SD_UNARY(abs, a <= 0 ? 0 - a : a)
SD_UNARY(relu, a < 0 ? V{} : a)
SD_PREDICATE(eq, a == b)
SD_PREDICATE(ne, a != b)
SD_PREDICATE(lt, a < b)
SD_PREDICATE(le, a <= b)
SD_PREDICATE(gt, a > b)
SD_PREDICATE(ge, a >= b)

template <class V>
SD_INLINE V where(V condition, V a, V b) { return condition != 0 ? a : b; }

template <class T, class V>
SD_INLINE V round_to(V a) {
  constexpr int N = sizeof(V) / sizeof(a[0]);
  T rounded[N];
  store(rounded, a);
  return load<std::decay_t<decltype(a[0])>, N>(rounded);
}

SD_UNARY(to_float32, round_to<float>(a))
SD_UNARY(to_float16, round_to<Half>(a))
SD_UNARY(to_bfloat16, round_to<BFloat16>(a))

// By SLEEF, as in ATen, whose header is slow to parse. A narrow vector is padded, because a value must have the
// same bits in a kernel of any width; see Note [Edge programs].
#define SD_SLEEF_OVERLOAD(name, T, N, symbol)                                              \
  extern "C" Vec<T, N> symbol(Vec<T, N>) __attribute__((const, visibility("default")));    \
  template <class V, std::enable_if_t<sizeof(V{}[0]) == sizeof(T), int> = 0>               \
  SD_INLINE V name(V a) {                                                                  \
    Vec<T, N> full{};                                                                      \
    static_assert(sizeof a <= sizeof full);                                                \
    std::memcpy(&full, &a, sizeof a);                                                      \
    full = symbol(full);                                                                   \
    std::memcpy(&a, &full, sizeof a);                                                      \
    return a;                                                                              \
  }

#if defined(SD_SLEEF) && defined(__AVX512F__)
#define SD_MATH(name, ulp)                                                                 \
  SD_SLEEF_OVERLOAD(name, float, 16, Sleef_##name##f16_##ulp)                              \
  SD_SLEEF_OVERLOAD(name, double, 8, Sleef_##name##d8_##ulp)
#elif defined(SD_SLEEF) && defined(__AVX2__)
#define SD_MATH(name, ulp)                                                                 \
  SD_SLEEF_OVERLOAD(name, float, 8, Sleef_##name##f8_##ulp)                                \
  SD_SLEEF_OVERLOAD(name, double, 4, Sleef_##name##d4_##ulp)
#else
#define SD_MATH(name, ulp)                                                                 \
  template <class V>                                                                       \
  SD_INLINE V name(V a) {                                                                  \
    for (unsigned i = 0; i < sizeof(V) / sizeof(a[0]); ++i)                                \
      a[i] = sizeof(a[0]) == 4 ? __builtin_##name##f(a[i]) : __builtin_##name(a[i]);       \
    return a;                                                                              \
  }
#endif

namespace library {
SD_MATH(exp, u10)
SD_MATH(log1p, u10)
}

// Within about one unit in the last place. Inline for floats: a call would push a kernel's sums out of their
// registers. 2^n is applied in two halves, so that results may be subnormal or infinite.
template <class V>
SD_INLINE V exp(V a) {
  if constexpr (sizeof(a[0]) == 8) {
    return library::exp(a);
  } else {
    using Integers = decltype(a < a);
    const V lowest = V{} - 104, highest = V{} + 89, rounder = V{} + 0x1.8p23f;
    V x = lowest > a ? lowest : a;
    x = highest < x ? highest : x;
    const V rounded = x * 0x1.715476p0f + rounder, n = rounded - rounder;
    const V r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, r2 = r * r;
    const V low = 0.5f + r * (1.f / 6), middle = 1.f / 24 + r * (1.f / 120), high = 1.f / 720 + r * (1.f / 5040);
    const V power = 1 + (r + r2 * (low + r2 * (middle + r2 * high)));
    const Integers whole = ((bit_cast<Integers>(rounded) & 0x1ff) ^ 0x100) - 0x100, half = whole >> 1;
    using Bits = Vec<uint32_t, sizeof(V) / 4>;
    return power * bit_cast<V>(Bits(half + 127) << 23) * bit_cast<V>(Bits(whole - half + 127) << 23);
  }
}

// Softplus calls it for every number, so it is inline too. log(u) = n log(2) + 2 atanh(s) for the rounded
// u = 1 + a, and the last term restores what that rounding lost.
template <class V>
SD_INLINE V log1p(V a) {
  if constexpr (sizeof(a[0]) == 8) {
    return library::log1p(a);
  } else {
    using Bits = Vec<uint32_t, sizeof(V) / 4>;
    using Integers = decltype(a < a);
    const V u = 1 + a;
    const Integers whole = Integers(bit_cast<Bits>(u) - 0x3f3504f3) >> 23;
    const V n = __builtin_convertvector(whole, V), f = bit_cast<V>(bit_cast<Bits>(u) - (Bits(whole) << 23)) - 1;
    const V s = f / (2 + f), s2 = s * s;
    const V series = s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9))));
    const V result = n * 0x1.62e4p-1f + (f - s * (f - series) + (n * 0x1.7f7d1cp-20f + (a - (u - 1)) / u));
    const V outside = u == 0 ? V{} - __builtin_inff() : V{} + __builtin_nanf("");
    return u > 0 ? (u < __builtin_inff() ? result : u) : outside;
  }
}

SD_MATH(expm1, u10)
SD_MATH(sin, u10)
SD_MATH(cos, u10)
SD_MATH(log, u10)
SD_MATH(erf, u10)
SD_MATH(tanh, u10)
SD_UNARY(sigmoid, 1 / (1 + exp(-a)))

// One instruction, without the header of the intrinsics.
template <class V>
SD_INLINE V sqrt(V a) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 16 || sizeof(V) == 32 || sizeof(V) == __BIGGEST_ALIGNMENT__) {
    if constexpr (sizeof(a[0]) == 4) asm("vsqrtps %0, %0" : "+v"(a));
    else asm("vsqrtpd %0, %0" : "+v"(a));
    return a;
  }
#endif
  for (unsigned i = 0; i < sizeof(V) / sizeof(a[0]); ++i)
    a[i] = sizeof(a[0]) == 4 ? __builtin_sqrtf(a[i]) : __builtin_sqrt(a[i]);
  return a;
}

}  // namespace sd::op
