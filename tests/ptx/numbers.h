// PTX's types. A register is 64 raw bits, and each instruction says how to read them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>

using u64 = uint64_t;
using s64 = int64_t;

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Type {
  int bits = 0;
  bool is_signed = false;
  int mantissa = 0;  // bits, of a float
  int count = 1;     // of values packed into a register

  bool is_float() const { return mantissa > 0; }
  int bias() const { return (1 << (bits - mantissa - 2)) - 1; }
  u64 infinity() const { return u64(2 * bias() + 1) << mantissa; }
  u64 truncated(u64 raw) const { return raw << (64 - bits) >> (64 - bits); }
  u64 extended(u64 raw) const { return is_signed ? s64(raw << (64 - bits)) >> (64 - bits) : truncated(raw); }
  __int128 integer(u64 raw) const { return is_signed ? __int128(s64(extended(raw))) : truncated(raw); }

  double real(u64 raw) const {
    if (bits > 16) return bits == 64 ? bit_cast<double>(raw) : bit_cast<float>(uint32_t(raw));
    u64 size = raw & 0x7fff;
    int exponent = std::max<int>(size >> mantissa, 1);
    double x = std::ldexp(size - (u64(exponent - 1) << mantissa), exponent - bias() - mantissa);
    if (size >= infinity()) x = size == infinity() ? INFINITY : NAN;
    return raw & 0x8000 ? -x : x;
  }

  // Rounds in the current mode.
  u64 encoded(double x) const {
    if (bits == 64) return bit_cast<u64>(x);
    if (std::isnan(x)) return truncated(~0ull) >> 1;
    if (bits == 32) return bit_cast<uint32_t>(float(x));
    u64 sign = std::signbit(x) ? 0x8000 : 0;
    if (std::isinf(x)) return sign | infinity();
    int exponent = std::max(std::ilogb(x), 1 - bias());
    u64 steps = std::fabs(std::nearbyint(std::ldexp(x, mantissa - exponent)));
    return sign | std::min((u64(exponent + bias() - 1) << mantissa) + steps, infinity());
  }

  // What .ftz does.
  u64 flushed(u64 raw) const { return raw & infinity() ? raw : raw & 1ull << (bits - 1); }
};

inline const std::map<std::string, Type> TYPES = {
    {"pred", {1}},
    {"b8", {8}}, {"b16", {16}}, {"b32", {32}}, {"b64", {64}},
    {"u8", {8}}, {"u16", {16}}, {"u32", {32}}, {"u64", {64}},
    {"s8", {8, true}}, {"s16", {16, true}}, {"s32", {32, true}}, {"s64", {64, true}},
    {"f16", {16, false, 10}}, {"bf16", {16, false, 7}}, {"f32", {32, false, 23}}, {"f64", {64, false, 52}},
    {"f16x2", {16, false, 10, 2}}, {"bf16x2", {16, false, 7, 2}},
};
